"""Defines the kinds of value that options take. Each parses a flag's text and a file's typed value alike."""

import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from launcher.problems import Refusal, brief, nearest

# Each unit stands for this power of ten.
_COUNT_UNITS = {"K": 3, "M": 6, "B": 9, "T": 12}
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")
STORE_SCHEMES = ("s3://", "gs://", "az://", "file://")
# A large model's trace takes tens of megabytes for each step.
_MOST_PROFILED_STEPS = 20
_SET_BY_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")


class Kind(NamedTuple):
    metavar: str
    # Raises ValueError with the words that complete "it must be ...".
    parse: Callable[[Any], Any]
    repeats: bool = False
    choices: tuple[str, ...] = ()

    def parse_flag(self, flag: str, text: str) -> Any:
        """Parse the value of a command's own flag, or refuse it."""
        try:
            return self.parse(text)
        except ValueError as wanted:
            raise Refusal(f"{flag} must be {wanted}, not {brief(text)}.") from None


def whole(low: int, high: int = 2**31 - 1) -> Kind:
    def parse(raw: Any) -> int:
        number = _as_number(raw)
        if not low <= number <= high or number != int(number):
            raise ValueError(f"a whole number from {low} to {high:,}")
        return int(number)

    return Kind("N", parse)


def count(low: int, high: int = 2**31 - 1, *, any_case: bool = False) -> Kind:
    """Return the kind of a count such as 10k or 1.5B.

    Unless `any_case` is set, 5m is refused: for a number of steps it may be meant as minutes.
    """

    def parse(raw: Any) -> int:
        text = str(raw).strip()
        unit = text[-1:].upper() if any_case or text[-1:] == "k" else text[-1:]
        try:
            if unit in _COUNT_UNITS:
                return int(whole(low, high).parse(f"{text[:-1].strip()}e{_COUNT_UNITS[unit]}"))
            return int(whole(low, high).parse(raw))
        except ValueError as wanted:
            raise ValueError(f"{wanted}, such as 500, 10k or 1.5M") from None

    return Kind("N", parse)


def length(low: int) -> Kind:
    """Return the kind of a sequence's length. Here 128k means 131,072, as it does on every model card."""

    def parse(raw: Any) -> int:
        text = str(raw).strip()
        if unit := {"k": 2**10, "m": 2**20}.get(text[-1:].lower()):
            raw = _as_number(text[:-1]) * unit
        return int(whole(low, 2**24).parse(raw))

    return Kind("N", parse)


def real(wanted: str, accepts: Callable[[float], bool]) -> Kind:
    def parse(raw: Any) -> float:
        number = _as_number(raw)
        if not math.isfinite(number) or not accepts(number):
            raise ValueError(wanted)
        return number

    return Kind("X", parse)


def choice(*names: str) -> Kind:
    def parse(raw: Any) -> str:
        name = str(raw).strip().lower()
        if name not in names:
            raise ValueError(f"one of {', '.join(names)}{nearest(name, names)}")
        return name

    return Kind("|".join(names), parse, choices=names)


def _as_number(raw: Any) -> float:
    """Return the number, or NaN for anything else, since NaN fails every range check."""
    try:
        return math.nan if isinstance(raw, bool) else float(raw)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _numbers(raw: Any) -> tuple[float, ...]:
    parts = re.split(r"[,/\s]+", raw.strip("[]() ")) if isinstance(raw, str) else raw
    return tuple(map(_as_number, parts)) if isinstance(parts, list | tuple) else ()


def _switch(raw: Any) -> bool:
    word = str(raw).strip().lower()
    if word not in ("true", "false"):
        raise ValueError("true or false")
    return word == "true"


def _text(raw: Any) -> str:
    if not isinstance(raw, str) or not raw or "\0" in raw or len(raw) > 4096:
        raise ValueError("text of 1 to 4,096 characters, without NUL")
    return raw


def is_url(text: str) -> bool:
    return re.match(r"\s*[A-Za-z][A-Za-z0-9+.:-]+:/", text) is not None


def require_local(text: str) -> str:
    """Return the text, but refuse a URL: taken as a path, it would make a local folder such as `s3:`."""
    if is_url(text):
        raise ValueError("a path on this machine (--store keeps a run at a URL; other files have to be copied here)")
    return text


def is_store_url(text: object) -> bool:
    return str(text).startswith(STORE_SCHEMES)


def store_url(raw: Any) -> str:
    """Parse the URL of a prefix or an object. It has no query and no user, since those would be credentials."""
    scheme, _, rest = _line(raw).strip().partition("://")
    bucket, *parts = rest.split("/")
    parts = [part for part in parts if part]
    is_bucket_valid = not bucket and parts if scheme.lower() == "file" else re.fullmatch(r"[\w.-]+", bucket)
    if not (is_store_url(f"{scheme.lower()}://") and is_bucket_valid) or re.search(r"\?.*=", rest):
        raise ValueError("a URL such as s3://bucket/a, gs://, az:// or file:///absolute/path, without keys or a query")
    if {".", ".."}.intersection(parts):
        raise ValueError("a URL without . or .. in its path")
    return "/".join([f"{scheme.lower()}://{bucket}", *parts])


def _or_url(parse: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda raw: store_url(raw) if is_url(_text(raw)) else parse(raw)


def _path(raw: Any) -> str:
    return os.path.abspath(os.path.expanduser(require_local(_text(raw))))


def _path_or_name(raw: Any) -> str:
    """Parse a path if it exists or is spelt as one, and otherwise a name on the Hugging Face hub."""
    text = require_local(_text(raw))
    is_path = text != "bytes" and (text.startswith(("/", ".", "~")) or os.path.exists(text))
    return _path(text) if is_path else text


def _program(raw: Any) -> str:
    import shutil

    return _path(shutil.which(_text(raw)) or raw)


def _betas(raw: Any) -> tuple[float, ...]:
    betas = _numbers(raw)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError("two numbers from 0 to below 1, such as 0.9,0.95")
    return betas


def _split(raw: Any) -> str:
    shares = _numbers(raw)
    if not 2 <= len(shares) <= 3 or not all(0 <= share < 1e15 for share in shares) or shares[0] == 0:
        raise ValueError("the training, validation and test shares, such as 949,50,1")
    return ",".join(f"{share:.15g}" for share in (*shares, 0)[:3])


def step_range(text: str) -> range:
    """Return the steps of FIRST:LAST, with both ends included."""
    first, last = map(int, text.split(":"))
    return range(first, last + 1)


def _profiled_steps(raw: Any) -> str:
    found = re.fullmatch(r"([1-9][0-9]{0,9})(?:\s*:\s*([1-9][0-9]{0,9}))?", str(raw).strip())
    if found:
        text = f"{found[1]}:{found[2] or found[1]}"
        if 1 <= len(step_range(text)) <= _MOST_PROFILED_STEPS:
            return text
    raise ValueError(f"a first and a last step, such as 10:12, of at most {_MOST_PROFILED_STEPS} steps")


def _seconds(raw: Any) -> float:
    text = str(raw).strip().lower()
    unit = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    seconds = _as_number(text[:-1]) * unit if unit else _as_number(raw)
    if not 0 <= seconds < 1e9:
        raise ValueError("a time such as 90s, 30m or 2h")
    return seconds


def _steps_or_time(raw: Any) -> int | str:
    try:
        if str(raw).strip().lower().endswith(("s", "m", "h")):
            return f"{_seconds(raw):.15g}s"
        return int(count(0).parse(raw))
    except ValueError:
        raise ValueError("a number of steps such as 500 or 2k, or a time such as 30m") from None


def split_weight(source: str) -> tuple[str, float | None]:
    """Split `PATH:WEIGHT` in two. A file whose own name ends in a colon and a number keeps that name."""
    path, colon, tail = source.rpartition(":")
    weight = _as_number(tail)
    if not colon or math.isnan(weight) or os.path.exists(source):
        return source, None
    return path, weight


def _sources(raw: Any) -> tuple[str, ...]:
    sources = []
    items = raw if isinstance(raw, list | tuple) else [raw]
    for item in items:
        path, weight = split_weight(_text(item))
        if weight is not None and not 0 < weight < math.inf:
            raise ValueError("PATH, or PATH:WEIGHT with a weight above 0")
        if path != "synthetic":
            path = _or_url(_path)(path)
        sources.append(path if weight is None else f"{path}:{weight:.15g}")
    return tuple(sources)


def _script(raw: Any) -> str:
    """Parse a path, or the dotted name of a module."""
    text = _text(raw)
    is_module = all(map(str.isidentifier, text.split("."))) and not text.endswith(".py") and not os.path.isfile(text)
    return text if is_module else _path(text)


def _words(raw: Any) -> tuple[str, ...]:
    if not isinstance(raw, list | tuple) or not all(
        isinstance(w, str | int | float) and "\0" not in str(w) for w in raw
    ):
        raise ValueError('a list of words, such as ["--epochs", "3"]')
    return tuple(map(str, raw))


def _table(raw: Any) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise ValueError("an object")
    return raw


def _line(raw: Any) -> str:
    text = _text(str(raw) if isinstance(raw, int) else raw)
    if not text.isprintable():
        raise ValueError("one line of printable text")
    return text


class BadItem(ValueError):
    """Says which of a repeated option's values is at fault."""

    def __init__(self, wanted: str, item: Any) -> None:
        super().__init__(wanted)
        self.item = item


def repeated(metavar: str, parse_one: Callable[[Any], str]) -> Kind:
    def parse(raw: Any) -> tuple[str, ...]:
        parsed = []
        items = raw if isinstance(raw, list | tuple) else [raw]
        for item in items:
            try:
                parsed.append(parse_one(item))
            except ValueError as wanted:
                raise BadItem(str(wanted), item) from None
        return tuple(parsed)

    return Kind(metavar, parse, repeats=True)


def _variable(raw: Any) -> str:
    if not re.match(r"[A-Za-z_][A-Za-z0-9_]*(=|\Z)", _text(raw)):
        raise ValueError("NAME or NAME=VALUE")
    if raw.partition("=")[0] in _SET_BY_LAUNCHER:
        raise ValueError("a variable that the launcher does not set for each rank")
    return str(raw)


def _address(raw: Any) -> str:
    from launcher.job.hosts import is_host_name

    if not is_host_name(_text(raw)):
        raise ValueError("a host name or an IP address")
    return str(raw)


def _wandb_project(raw: Any) -> str:
    if not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", _line(raw)):
        raise ValueError("PROJECT or ENTITY/PROJECT, of at most 128 characters and without \\ # ? % or :")
    return str(raw)


def _rope_scaling(raw: Any) -> str:
    from launcher.models.rope import RopeScaling

    return str(RopeScaling.parse(raw))


PROFILED_STEPS = Kind("FIRST:LAST", _profiled_steps)
LINE = Kind("TEXT", _line)
ADDRESS = Kind("HOST", _address)
WANDB_PROJECT = Kind("[ENTITY/]PROJECT", _wandb_project)
COMMAND = Kind("COMMAND", _text)
COMMANDS = repeated("COMMAND", _text)
VARIABLES = repeated("NAME[=VALUE]", _variable)
SCRIPT = Kind("FILE|MODULE", _script)
WORDS = Kind("ARGS", _words)
TABLE = Kind("", _table)
FLAG_STRING = Kind('"FLAGS"', lambda raw: raw if raw == "" else _text(raw))
SWITCH = Kind("", _switch)
POSITIVE = real("a number above 0", lambda number: number > 0)
ABOVE_ONE = real("a number above 1", lambda number: number > 1)
NOT_NEGATIVE = real("a number of 0 or more", lambda number: number >= 0)
FRACTION = real("a number from 0 to below 1", lambda number: 0 <= number < 1)
PATH = Kind("PATH", _path)
PATH_OR_NAME = Kind("NAME|PATH", _path_or_name)
RUN = Kind("RUN", _or_url(_path))
PATH_OR_AUTO = Kind("PATH|URL|auto", lambda raw: raw if raw == "auto" else _or_url(_path)(raw))
WEIGHTS = Kind("NAME|PATH|URL", _or_url(_path_or_name))
STORE_URL = Kind("URL", store_url)
PROGRAM = Kind("PATH", _program)
ROPE_SCALING = Kind("KIND:FACTOR", _rope_scaling)
BETAS = Kind("B1,B2", _betas)
SPLIT = Kind("A,B,C", _split)
SECONDS = Kind("TIME", _seconds)
STEPS_OR_TIME = Kind("N|TIME", _steps_or_time)
SOURCES = Kind("PATH[:WEIGHT]", _sources, repeats=True)
