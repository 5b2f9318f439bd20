"""Picks the failure that started it all from the ranks' exit records, and names its likely cause."""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from launcher.store.run_folder import RunFolder

# What a rank says when another one has died.
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket closed|DistNetworkError|DistStoreError|ncclRemoteError"
    r"|remote process exit|Failed to recv|Read error|gloo/transport|SIGTERM",
)
_LESS_MEMORY = "Lower --batch, or add --recompute full, a higher --zero or more ranks."
_CAUSES = (
    (r"SIGKILL", f"the system ran out of host memory and ended it, unless someone else did. {_LESS_MEMORY}"),
    (r"SIGBUS", "/dev/shm is full (in Docker, add --shm-size=8g), or a mapped file shrank."),
    (r"SIGSEGV|SIGILL|SIGABRT|SIGFPE", "a crash in native code. Check that torch suits this CPU and GPU driver."),
    (r"out of memory|OutOfMemory|can't allocate memory|MemoryError", f"the job does not fit. {_LESS_MEMORY}"),
    (r"address already in use|EADDRINUSE", "another program took the port. Leave --port out to get a free one."),
    (r"No space left|quota exceeded|File too large", "the disk is full. Make room, and resume."),
    (r"ModuleNotFoundError|ImportError", "the workers' Python lacks a package, or has a broken one."),
    (r"loss scale already at minimum", "fp16 gradients overflow at any scale. Lower --lr, or use --precision bf16."),
    (r"ValidationError", "DeepSpeed rejects a value in ds_config.json."),
    (r"NCCL|Timed out", "the ranks cannot reach one another. NCCL_DEBUG=INFO puts details in the logs."),
)


class Breakdown(NamedTuple):
    error: str
    cause: str | None = None
    log: Path | None = None
    # False if running again would only fail in the same way.
    may_pass: bool = True

    @property
    def is_echo(self) -> bool:
        return _ECHO.search(self.error) is not None

    def __str__(self) -> str:
        lines = (self.error, self.cause and f"Likely cause: {self.cause}", f"Log: {self.log}" if self.log else None)
        return "\n".join(filter(None, lines))


def first_failure(records: list[dict[str, Any]], folder: RunFolder, place_of: Callable[[int], str]) -> Breakdown:
    def says(record: dict[str, Any]) -> str:
        if record["code"] < 0:
            return f"was ended by {signal_name(-record['code'])}."
        return f"failed: {record['error']}" if "error" in record else f"exited with code {record['code']}."

    # A killed rank is recorded only after the others have noticed, so time alone would pick an echo.
    first = min(records, key=lambda record: (_ECHO.search(says(record)) is not None, record["time"]))
    error, log = f"Rank {first['rank']}{place_of(int(first['rank']))} {says(first)}", folder.rank_log(first["rank"])
    if first.get("explained"):
        return Breakdown(error, None, log, may_pass=False)
    if "error" not in first:
        error = with_last_words(error, log)
    return Breakdown(error, likely_cause(error), log)


def launcher_failure(name: str, code: int, log: Path) -> Breakdown:
    ending = f"was ended by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    error = with_last_words(f"{name} {ending} before its ranks had finished.", log)
    return Breakdown(error, likely_cause(error), log)


def likely_cause(error: str) -> str | None:
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, error, re.IGNORECASE)), None)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def with_last_words(error: str, log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2000))
            lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    except OSError:
        lines = []
    # The trainer's own progress lines explain nothing.
    last = [f"  {line}" for line in lines[-3:] if not line.startswith('{"')]
    return "\n".join([f"{error} Its log ends:", *last]) if last else error
