"""Recognises secrets in users' text, so that they stay out of all that is shown or passed on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.job.declaration import Trait
from launcher.job.options import options_with
from launcher.job.spec import Job
from launcher.problems import flag
from launcher.withheld import MASK, without

# These options hold free text, which has to be stored for the job to run.
FREE_TEXT = options_with(Trait.FREE_TEXT)

_SECRET_VARIABLE = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|PRIVATE|KEY|WEBHOOK|(^|_)(PAT|PWD)$", re.IGNORECASE
)
# The flags of a trainer are full of tokens, keys and passes that are no secret, so a field is judged by its last words.
_SECRET_FIELD = re.compile(
    r"(passw(or)?d|passphrase|secret|token|authorization|cookie|webhook(_url)?"
    r"|(api|access|private|secret|license|wandb|account)_?key)$"
)
_VOCABULARY_FIELD = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|eot|eod|start|stop|special|per|append)_token$")
# These fields count as secret only if the value looks generated.
_DOUBTFUL_FIELD = re.compile(r"(^|_)(key|pass|pwd|pat|sig|signature|auth|credentials?)$")
_GENERATED = re.compile(r"(?=.*\d)\S{8,}|\S{20,}")
# These are no secret: a number, a switch, a path, a vocabulary token, a shell variable, or our own mask.
_HARMLESS = re.compile(r"[\d.e+-]+|(?i:true|false|none)|[.~]{0,2}/.*|<.*>|\[.*]|\$(\{?[A-Z_][A-Z0-9_]*}?|\(.*)|\*+")
# In a manifest, a key is the name of a label, such as topology.kubernetes.io/zone.
_LABEL = re.compile(r"[a-z0-9.-]+\.(io|com|sh)/[a-z._-]+[]}]*")
# These values keep a variable such as MAX_TOKEN_LEN=512 from counting as a secret.
_PLAIN_VARIABLE = re.compile(r"\d{0,4}|true|false", re.IGNORECASE)
# In a variable, less evidence is enough: a user in a URL, or the prefix of a well-known kind of token.
_SECRET_VALUE = re.compile(r"://[^/\s]*@|^(hf_|ghp_|github_pat_|glpat-|sk-|xox.-|AKIA)")

_NAMES = (
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,80})["']? ?[=:] ?(?:(?:bearer|basic|token) )?""", re.IGNORECASE),
    re.compile(r"(?<![\w-])--(?P<name>[\w.-]{1,80})\s+(?!-)"),
)
_VALUE = re.compile(r""" "[^"]{1,4096}" | '[^']{1,4096}' | [^\s"',;&]{1,4096} """, re.VERBOSE)
_BY_SHAPE = (
    re.compile(r"://[^/\s:]{0,200}:(?P<value>[^/\s]{1,4096})@"),
    re.compile(r"://(?P<value>[^/\s:]{16,200})[:@][^/\s]{0,200}(?<=@)"),
    re.compile(r"\b(?:Bearer|wandb login)\s+(?P<value>\w[\w.~+/=-]*)"),
    re.compile(r"\b(?:login\b[^;&|\n]{0,200}? -p|aws_secret_access_key|aws_session_token) +(?P<value>[^\s$\"'=]\S*)"),
    re.compile(r"://(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<value>[\w/-]+)"),
    re.compile(
        r"(?<![\w/.-])(?P<value>(?:hf_|gh[opsu]_|AKIA)[A-Za-z0-9]{16,}|(?:github_pat_|glpat-|sk-|xox.-)[\w-]{16,})"
    ),
)
# A shorter value may appear in an error by chance.
_SHORTEST_ECHO = 4


def _is_secret_field(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    value = value.strip("\"'")
    if "passw" in words and _SECRET_FIELD.search(words) and value.isdecimal():
        return True
    if not value or _HARMLESS.fullmatch(value) or _VOCABULARY_FIELD.search(words):
        return False
    if _SECRET_FIELD.search(words) or (name.isupper() and _SECRET_VARIABLE.search(name)):
        return True
    return bool(_DOUBTFUL_FIELD.search(words) and _GENERATED.fullmatch(value) and not _LABEL.fullmatch(value))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _NAMES:
        for named in pattern.finditer(text):
            # The name is judged first, so that a long list of harmless pairs is not read once for each of them.
            if not _may_be_secret(named["name"]):
                continue
            value = _VALUE.match(text, named.end())
            if value and _is_secret_field(named["name"], value[0]):
                yield value.span()
    for pattern in _BY_SHAPE:
        for found in pattern.finditer(text):
            yield found.span("value")


def _may_be_secret(name: str) -> bool:
    return _is_secret_field(name, "g3n3rat3d-value")


def is_secret(name: str, value: str) -> bool:
    """Return whether an environment variable looks like a secret, by its name or its value."""
    is_plain = _PLAIN_VARIABLE.fullmatch(value) and not re.search("PASS|PWD", name, re.IGNORECASE)
    if _SECRET_VARIABLE.search(name) and not is_plain:
        return True
    return bool(_SECRET_VALUE.search(value) or any(_spans(value)))


def _masked_text(text: str, found: set[str]) -> str:
    pieces, shown_from = [], 0
    for start, stop in sorted(_spans(text)):
        found.add(text[start:stop].strip("\"'"))
        if start >= shown_from:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, stop)
    return "".join([*pieces, text[shown_from:]])


def _masked_words(words: Sequence[Any], found: set[str]) -> list[Any]:
    """Mask the secrets in a command line. Each word is one value, whatever it holds."""
    shown = []
    for before, word in zip(("", *words), words, strict=False):
        option, is_joined, value = str(word).partition("=")
        if is_joined and re.fullmatch(r"[\w.+-]+", option) and _is_secret_field(option, value):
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
    """Return the text, or the lists and tables of text, with whatever looks like a secret masked."""
    return _masked(value, set())


def secrets_in(value: Any) -> set[str]:
    found: set[str] = set()
    _masked(value, found)
    return found


def known_secrets(job: Job, environment: Mapping[str, str]) -> set[str]:
    known = secrets_in([getattr(job, name) for name in FREE_TEXT])
    for name, value in environment.items():
        is_ours = name in job.env and is_secret(name, value)
        if is_ours or (_SECRET_FIELD.search(name.lower()) and _is_secret_field(name, value)):
            known |= {value, *secrets_in(value)}
    return {secret for secret in known if len(secret) >= _SHORTEST_ECHO}


def masked_for(job: Job, text: str, environment: Mapping[str, str]) -> str:
    """Mask the secrets in `text`. An error may repeat one of the job's without the name that gives it away."""
    return str(masked(without(known_secrets(job, environment), text)))


def masked_settings(job: Job, settings: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """Mask the secrets in the settings that a script reports. It may report one of the job's under any name."""
    known = known_secrets(job, environment)
    return {
        name: without(known, value) if isinstance(value, str) else value for name, value in masked(settings).items()
    }


def masked_job(job: Job) -> Job:
    return job.changed(**{name: masked(getattr(job, name)) for name in FREE_TEXT})


def options_with_secrets(job: Job) -> list[str]:
    """Return the options that hold a secret, named as a message would name them."""
    places = {"args": "the script's arguments", "deepspeed_keys": "the DeepSpeed config"}
    return [places.get(name, flag(name)) for name in FREE_TEXT if secrets_in(getattr(job, name))]
