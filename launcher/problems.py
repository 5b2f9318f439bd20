"""Defines how to report what is wrong with a job, and what would fix it."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# Option names and the values that would clear a problem.
Fix = Mapping[str, Any]
# The least similarity between a word and a suggestion for it. Any lower, and p100 would get v100.
_LIKENESS = 0.8
_MOST_OFFERED = 3


class Problem(NamedTuple):
    message: str
    fixes: tuple[Fix, ...] = ()
    # Names the rule, so that a fix can be tried against it.
    rule: str = ""
    # The options that the rule read. If one of them could not be parsed, its verdict means nothing.
    reads: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.fixes:
            return self.message
        return f"{self.message} Use {', or '.join(map(as_flags, self.fixes))}."


class Diagnostics:
    """Holds the problems and warnings of one check. They add up, so that all that is wrong is reported together."""

    def __init__(self, problems: Iterable[Problem] = (), warnings: Iterable[str] = ()) -> None:
        self.problems = tuple(problems)
        self.warnings = tuple(warnings)

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(self.problems + other.problems, self.warnings + other.warnings)


class Refusal(Exception):
    """Refuses the command before anything starts."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = [Problem(problem) if isinstance(problem, str) else problem for problem in problems]
        super().__init__("\n".join(map(str, self.problems)))


class Failure(Exception):
    """Reports that work went wrong after it had started, in a way that the message fully explains."""


class PassingFailure(Failure):
    """Reports a failure that may not happen again, so that a restart is worth trying."""

    may_pass = True


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(settings: Fix) -> str:
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), shlex.quote(str(value))]
    return " ".join(words)


def near_words(word: str, known: Iterable[str], *, whole: bool = False, likeness: float = _LIKENESS) -> list[str]:
    """Return the few known words that `word` is a typo for or, unless `whole` is set, a part of.

    A similar word with another number in it names something else, and is not offered.
    """
    import difflib

    word = word[:100].lower()
    by_lower_case = {other.lower(): other for other in known}
    if word in by_lower_case:
        return [by_lower_case[word]]
    holding = [other for other in by_lower_case if _parts(word) and _parts(word) <= _parts(other)]
    swapped = [other for other in by_lower_case if _differ_by_a_swap(word, other)]
    if holding and not whole:
        found = holding if len(holding) <= _MOST_OFFERED else []
    elif swapped:
        found = swapped
    else:
        alike = [other for other in by_lower_case if _numbers(word) <= _numbers(other)]
        found = difflib.get_close_matches(word, alike, n=1, cutoff=likeness)
    return sorted(by_lower_case[other] for other in found)


def _differ_by_a_swap(word: str, other: str) -> bool:
    return any(word[:at] + word[at + 1] + word[at] + word[at + 2 :] == other for at in range(len(word) - 1))


def _parts(word: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", word))


def _numbers(word: str) -> set[str]:
    return set(re.findall(r"\d+", word))


def did_you_mean(words: Sequence[str]) -> str:
    return f" (did you mean {' or '.join(words)}?)" if words else ""


def nearest(word: str, known: Iterable[str], likeness: float = _LIKENESS) -> str:
    """Return a "did you mean" hint to append to a message, or "" if no known word is close."""
    return did_you_mean(near_words(word, known, likeness=likeness))


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
