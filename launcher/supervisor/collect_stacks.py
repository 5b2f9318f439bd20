"""Asks a live run's ranks for their Python stacks. `worker/control_watcher.py` answers, through the run folder."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.job.spec import Job
from launcher.store.files import parse_json_line, write_whole
from launcher.store.run.folder import RunFolder
from launcher.supervisor.stacks import Group, RankStack, grouped, in_full, other_threads

# A rank whose node's first rank has ended checks for requests only every 10 seconds.
_PATIENCE_S = 20
_POLL_S = 0.1


def take_stacks(job: Job, folder: RunFolder, meanwhile: Callable[[], object] = lambda: None) -> list[Group]:
    request = folder.messages.folder / "stacks"
    tokens = {os.urandom(8).hex()}
    write_whole(request, next(iter(tokens)).encode(), durably=False)
    answers: dict[int, dict[str, Any]] = {}
    codes: dict[int, int] = {}
    deadline = time.monotonic() + _PATIENCE_S
    while len(answers.keys() | codes.keys()) < job.world_size and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        meanwhile()
        # Someone else's later request may replace ours, so answers to it count too.
        with contextlib.suppress(OSError):
            tokens.add(request.read_text())
        answers |= _new_answers(folder, tokens, answers)
        codes = {int(record.rank): record.code for record in folder.messages.exit_records()}
    hosts = folder.read_status().get("hosts")
    stacks = []
    for rank in range(job.world_size):
        host = hosts[job.layout.node_of(rank)] if hosts and len(hosts) == job.nodes else None
        if rank in answers:
            stacks.append(RankStack.from_answer(rank, host, answers[rank]))
        elif rank in codes:
            stacks.append(RankStack(rank, host, absence=f"gone, with exit code {codes[rank]}"))
        else:
            stacks.append(RankStack(rank, host, absence="silent: not started yet, or on a node that is frozen"))
    return grouped(stacks)


def _new_answers(folder: RunFolder, tokens: set[str], known: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    found = {}
    for path in folder.messages.folder.glob("stack-*.json"):
        with contextlib.suppress(OSError, ValueError):
            rank = int(path.stem.removeprefix("stack-"))
            answer = None if rank in known else parse_json_line(path.read_bytes())
            if answer and answer.get("token") in tokens:
                found[rank] = answer
    return found


def keep_stacks(folder: RunFolder, groups: list[Group]) -> Path:
    path = folder.logs / f"stacks-{time.strftime('%Y%m%d-%H%M%S')}.txt"
    write_whole(path, f"{in_full(groups)}\n{other_threads(groups)}\n".encode(errors="replace"), durably=False)
    return path
