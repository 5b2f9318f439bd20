"""Groups the ranks' Python stacks, and says in a sentence which rank the others are waiting for."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from launcher.job.hosts import name_some

_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
# These frames are hidden: those between the interpreter and the program, and the thread that took the stack.
_OUR_START = re.compile(r"launcher/worker/(boot|control_watcher|scripts/running)\.py$|^<frozen runpy>$|/runpy\.py$")
_LIBRARY = re.compile(r"/(site|dist)-packages/(?!launcher/)|/lib(64)?/python3[.\d]*t?/(?!site-|dist-)|^<frozen ")
_COLLECTIVES = re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives|rendezvous)\.py$")
_STATES = {"T": "stopped by a signal", "t": "stopped by a debugger", "D": "stuck in the kernel, as on a disk or a GPU"}
_MOST_NAMED_RANKS = 4
_MOST_CLAUSES = 5


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function}, {os.path.basename(self.file)}:{self.line}"


# The innermost call comes first.
Stack = tuple[Frame, ...]


class RankStack(NamedTuple):
    rank: int
    host: str | None
    # `text` is the stack as `faulthandler` writes it. If it is empty, `absence` says what has become of the rank.
    text: str = ""
    absence: str = ""

    @classmethod
    def from_answer(cls, rank: int, host: str | None, answer: dict[str, Any]) -> "RankStack":
        absence = "" if answer["text"] else _STATES.get(answer["state"], "alive, with no stack to give")
        return cls(rank, host or answer["host"], answer["text"], absence)


class Group(NamedTuple):
    members: Sequence[RankStack]
    main: Stack
    absence: str

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(member.host for member in self.members if member.host))

    @property
    def collective(self) -> str | None:
        """Return the collective that the group waits in, by the name that the program called."""
        inside = list(itertools.takewhile(lambda frame: _COLLECTIVES.search(frame.file), self.main))
        return inside[-1].function if inside else None

    @property
    def caller(self) -> Frame | None:
        """Return the innermost frame that is not in a library."""
        return next((frame for frame in self.main if not _LIBRARY.search(frame.file)), None)

    def to_json(self) -> dict[str, Any]:
        frames = [frame._asdict() for frame in self.main]
        return {"ranks": self.ranks, "hosts": self.hosts, "frames": frames, "absence": self.absence or None}


def _threads(text: str) -> list[str]:
    """Split a `faulthandler` dump into its threads. The main thread is the oldest, and so comes last."""
    return [thread.partition("\n")[2] for thread in text.strip().split("\n\n")]


def _parse(thread: str) -> Stack:
    frames = (
        Frame(_unescaped(file), int(line) if line.isdecimal() else 0, _unescaped(function))
        for file, line, function in _FRAME.findall(thread)
    )
    return tuple(frame for frame in frames if not _OUR_START.search(frame.file))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(x[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4})", lambda found: chr(int(found[1][1:], 16)), text)


def grouped(stacks: Iterable[RankStack]) -> list[Group]:
    """Group the ranks by their main thread's stack. Groups that wait for others come first, and then larger ones."""
    alike: dict[tuple[str, str], list[RankStack]] = {}
    for stack in stacks:
        alike.setdefault((_threads(stack.text)[-1], stack.absence), []).append(stack)
    groups = [Group(members, _parse(main), absence) for (main, absence), members in alike.items()]
    return sorted(groups, key=lambda group: (not group.collective, -len(group.members), group.ranks[0]))


def summary(groups: Sequence[Group]) -> str:
    places: dict[tuple[Any, ...], Group] = {}
    for group in groups:
        # Ranks that reached the same place through different calls are reported together.
        place = (group.collective or group.main[:1], group.caller, group.absence)
        earlier = places.get(place, group._replace(members=()))
        places[place] = earlier._replace(members=sorted([*earlier.members, *group.members]))
    has_rival_collectives = sum(bool(group.collective) for group in places.values()) > 1
    clauses = [_clause(group, has_rival_collectives) for group in places.values()]
    if len(clauses) > _MOST_CLAUSES:
        # The unusual groups sort last, so cut from the middle.
        between = len(clauses) - _MOST_CLAUSES + 1
        clauses[2 : 2 + between] = [f"{between} more groups are elsewhere"]
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _clause(group: Group, has_rival_collectives: bool) -> str:
    is_one = len(group.members) == 1
    subject = f"{len(group.members):,} ranks"
    if len(group.members) <= _MOST_NAMED_RANKS:
        noun = "rank" if is_one else "ranks"
        subject = f"{noun} {', '.join(map(str, group.ranks))}"
    is_majority_waiting = group.collective and not has_rival_collectives
    if group.hosts and not is_majority_waiting and len(group.hosts) <= _MOST_NAMED_RANKS:
        subject += f" on {', '.join(group.hosts)}"
    if group.collective:
        caller = f", called from {group.caller}" if has_rival_collectives and group.caller else ""
        return f"{subject} {'waits' if is_one else 'wait'} in {group.collective}{caller}"
    verb = "is" if is_one else "are"
    if not group.main:
        return f"{subject} {verb} {group.absence or 'starting or exiting'}"
    caller = f", called from {group.caller}" if group.caller not in (None, group.main[0]) else ""
    return f"{subject} {verb} in {group.main[0]}{caller}"


def in_full(groups: Sequence[Group]) -> str:
    lines = [summary(groups)]
    for group in groups:
        hosts = f" on {name_some(group.hosts)}" if group.hosts else ""
        noun = "Ranks" if len(group.members) > 1 else "Rank"
        lines += ["", f"{noun} {', '.join(_runs(group.ranks))}{hosts}:"]
        if group.main:
            lines += _frame_lines(group.main)
        else:
            lines.append(f"  {group.absence or 'starting or exiting'}")
    return "\n".join(lines)


def other_threads(groups: Sequence[Group]) -> str:
    """Return the other threads' stacks for each group's first rank. On a GPU, the backward pass runs in one of them."""
    lines = []
    for first in (group.members[0] for group in groups):
        for stack in filter(None, map(_parse, _threads(first.text)[:-1])):
            lines += ["", f"Another thread of rank {first.rank}:", *_frame_lines(stack)]
    return "\n".join(lines)


def _frame_lines(stack: Stack) -> list[str]:
    return [f"  {frame.function}  {frame.file}:{frame.line}" for frame in stack]


def _runs(ranks: Sequence[int]) -> Iterator[str]:
    for _, run in itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)
