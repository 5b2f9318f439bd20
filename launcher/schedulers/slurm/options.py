"""Reads the options of `sbatch` and `srun` in each of the spellings that those accept."""

import functools
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from launcher.templating import sbatch_word

_LONG_NAMES = {
    "A": "account",
    "a": "array",
    "c": "cpus-per-task",
    "C": "constraint",
    "e": "error",
    "G": "gpus",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "M": "clusters",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "r": "relative",
    "t": "time",
    "u": "unbuffered",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
# Slurm accepts any unambiguous prefix of an option's name. These are the names that we look for.
_KNOWN = (
    *_LONG_NAMES.values(),
    *("cpus-per-gpu", "exclusive", "export", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres", "mem"),
    *("mem-per-cpu", "mem-per-gpu", "no-requeue", "ntasks-per-gpu", "ntasks-per-node", "requeue", "reservation"),
    *("signal", "tasks-per-node", "wrap", "container", "container-image", "container-mounts", "pty"),
)


class SlurmOption(NamedTuple):
    # The full name, without its dashes.
    name: str
    value: str | None

    def __str__(self) -> str:
        dashes = "-" if len(self.name) == 1 else "--"
        if self.value is None:
            return dashes + self.name
        separator = " " if len(self.name) == 1 else "="
        return f"{dashes}{self.name}{separator}{sbatch_word(self.value)}"


def with_quoted_value(line: str) -> str:
    """Quote the value of a line like `--comment=my job`. A line with quotes or further options is left as it is."""
    option, has_value, value = line.partition("=")
    if not has_value or " " in option or re.search(r"[\"']| [-#]", value):
        return line
    return f"{option}={sbatch_word(value)}"


def options_in(lines: Iterable[str]) -> list[SlurmOption]:
    return [option for line in lines for option in _options_of_line(line)]


@functools.cache
def _options_of_line(line: str) -> tuple[SlurmOption, ...]:
    return tuple(_read_line(line))


def _read_line(line: str) -> Iterator[SlurmOption]:
    # People write a registry's image as host#name, and mean no comment by that.
    without_comment = re.sub(r"\s#[^\"']*$", "", with_quoted_value(line))
    try:
        words = shlex.split(without_comment)
    except ValueError:
        # Slurm will name the open quote.
        words = without_comment.split()
    for word, following in zip(words, [*words[1:], "-"], strict=True):
        if word.startswith("--"):
            written, _, attached = word[2:].partition("=")
            name = _in_full(written)
        elif word.startswith("-"):
            name, attached = _LONG_NAMES.get(word[1:2], word[1:2]), word[2:]
        else:
            continue
        if attached:
            yield SlurmOption(name, attached)
        elif following.startswith("-"):
            yield SlurmOption(name, None)
        else:
            yield SlurmOption(name, following)


def _in_full(written: str) -> str:
    matches = [name for name in _KNOWN if name.startswith(written)]
    if written in _KNOWN or len(matches) != 1:
        return written
    return matches[0]


def value_of(name: str, options: Iterable[SlurmOption]) -> str | None:
    """Return an option's value. If it is given more than once, the last one counts."""
    values = [option.value for option in options if option.name == name]
    return values[-1] if values else None
