"""Recognises secrets in users' text, so that they stay out of reports, trackers and the status."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.job.problems import flag
from launcher.job.spec import Job

MASK = "***"
# The options that hold free text, which has to be stored for the job to run.
FREE_TEXT = ("args", "sbatch", "setup", "other_args", "env", "deepspeed_keys")

_SECRET_VARIABLE = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|PRIVATE|KEY|WEBHOOK|(^|_)(PAT|PWD)$", re.IGNORECASE
)
# Stricter, since the flags of a trainer are full of tokens, keys and passes that are no secret.
_SECRET_FIELD = re.compile(
    r"(^|[_.-])(pass(wd|word|phrase)?|pwd|pat|secret|credentials?|auth|authorization|cookie|webhook([_-]url)?"
    r"|sig|signature|(api|access|private|secret|license|wandb|account)[_-]?key|(access|auth|api)token|token)$",
    re.IGNORECASE,
)
_VOCABULARY_FIELD = re.compile(
    r"(eos|bos|pad|unk|sep|cls|mask|eot|eod|stop|special|per|append)[_-]token$", re.IGNORECASE
)
# MAX_TOKEN_LEN=512 and its like, and a reference to a variable in place of its value.
_PLAIN_SETTING = re.compile(r"\d{0,4}|true|false", re.IGNORECASE)
_REFERENCE = re.compile(r"\$[A-Za-z_{(].*|\*+")
_VALUE = r"""(?P<value>"[^"]+"|'[^']+'|[^\s"',;&]+)"""
_NAMED = (
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]{{1,80}})["']?(?:=|:\s*)(?:(?:Bearer|Basic|Token)\s+)?{_VALUE})"""),
    re.compile(rf"(?<![\w-])(?=--(?P<name>[\w.-]{{1,80}})\s+(?!-){_VALUE})"),
)
_BY_SHAPE = (
    re.compile(r"://(?P<value>[^/\s]+)@"),
    re.compile(r"\bBearer\s+(?P<value>[\w.~+/=-]+)"),
    re.compile(r"://(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<value>[\w/-]+)"),
    re.compile(
        r"(?<![\w/.-])(?P<value>(?:hf_|gh[opsu]_|AKIA)[A-Za-z0-9]{16,}|(?:github_pat_|glpat-|sk-|xox.-)[\w-]{16,})"
    ),
)
# A variable's whole value is given away by the prefix alone.
_TOKEN_PREFIX = re.compile(r"hf_|ghp_|github_pat_|glpat-|sk-|xox.-|AKIA")
_SHORTEST_ECHO = 6


def _is_plain(name: str, value: str) -> bool:
    return bool(_PLAIN_SETTING.fullmatch(value) and not re.search("PASS|PWD", name, re.IGNORECASE))


def _is_secret_field(name: str, value: str) -> bool:
    if _VOCABULARY_FIELD.search(name):
        return False
    is_named = _SECRET_FIELD.search(name) or (name.isupper() and _SECRET_VARIABLE.search(name))
    return bool(is_named and value and not _is_plain(name, value) and not _REFERENCE.fullmatch(value.strip("\"'")))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _NAMED:
        for found in pattern.finditer(text):
            if _is_secret_field(found["name"], found["value"]):
                yield found.span("value")
    for pattern in _BY_SHAPE:
        for found in pattern.finditer(text):
            yield found.span("value")


def is_secret(name: str, value: str) -> bool:
    """Of an environment variable."""
    if _SECRET_VARIABLE.search(name) and not _is_plain(name, value):
        return True
    return bool(_TOKEN_PREFIX.match(value) or any(_spans(value)))


def _masked_text(text: str, found: set[str]) -> str:
    pieces, shown_from = [], 0
    for start, stop in sorted(_spans(text)):
        found.add(text[start:stop].strip("\"'"))
        if start >= shown_from:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, stop)
    return "".join([*pieces, text[shown_from:]])


def _masked_words(words: Sequence[Any], found: set[str]) -> list[Any]:
    """A word of a command line is one value, whatever it holds."""
    shown = []
    for before, word in zip(("", *words), words, strict=False):
        option, is_joined, value = str(word).partition("=")
        if is_joined and option.startswith("--") and _is_secret_field(option, value):
            found.add(value)
            shown.append(f"{option}={MASK}")
        elif (
            re.fullmatch(r"-[\w.-]+", str(before))
            and not option.startswith("-")
            and _is_secret_field(before, str(word))
        ):
            found.add(str(word))
            shown.append(MASK)
        else:
            shown.append(_masked(word, found))
    return shown


def _masked(value: Any, found: set[str], name: str = "") -> Any:
    if isinstance(value, str) and _is_secret_field(name, value):
        found.add(value)
        return MASK
    if isinstance(value, str):
        return _masked_text(value, found)
    if isinstance(value, Mapping):
        return {key: _masked(inner, found, key) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_masked_words(value, found))
    return value


def masked(value: Any) -> Any:
    """Text, or lists and tables of it, with whatever looks like a secret replaced."""
    return _masked(value, set())


def secrets_in(value: Any) -> set[str]:
    found: set[str] = set()
    _masked(value, found)
    return found


def masked_for(job: Job, text: str, environment: Mapping[str, str]) -> str:
    """An error may repeat one of the job's secrets without the name that gives it away."""
    known = secrets_in([getattr(job, name) for name in FREE_TEXT])
    for name, value in environment.items():
        is_ours = name in job.env and is_secret(name, value)
        # The shell's own PWD, and variables that only say where a secret is kept, hold paths.
        if is_ours or (_SECRET_FIELD.search(name) and len(value) >= _SHORTEST_ECHO and not value.startswith("/")):
            known |= {value, *secrets_in(value)}
    for secret in sorted(known - {""}, key=len, reverse=True):
        # A short one would also match inside other words.
        pattern = re.escape(secret) if len(secret) >= _SHORTEST_ECHO else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, MASK, text)
    return str(masked(text))


def advise_on_secrets(job: Job) -> Iterator[str]:
    places = {"args": "the script's arguments", "deepspeed_keys": "the DeepSpeed config"}
    for name in FREE_TEXT:
        if secrets_in(getattr(job, name)):
            yield (
                f"There seems to be a secret in {places.get(name, flag(name))}, and it has to be stored in the run "
                "folder. Reports and trackers leave it out. To keep it off the disk, export it and give --env NAME."
            )
