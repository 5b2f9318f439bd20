"""Writes a request as a commented job file."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from launcher.job.declaration import describe_default
from launcher.job.environment import withhold_secrets
from launcher.job.options import GROUPS, NOT_FROM_USERS, OPTIONS
from launcher.job.secrets import FREE_TEXT, secrets_in
from launcher.job.settings import ADD_UP, Settings, Source, option_name
from launcher.job.sources import read_job_file, read_preset
from launcher.preflight.request import Request
from launcher.problems import Refusal
from launcher.programs import program_of
from launcher.programs.script import SCRIPT_OPTIONS

# If nothing sets these options, the file has them commented out, each with a value to start from.
_OFFERED: dict[str, Any] = {
    "gpus": 8,
    "nodes": 2,
    "save_every": "30m",
    "out": "runs/first",
}
# A script has its own values for these, unless --script-args passes ours.
_OFFERED_IF_PASSED: dict[str, Any] = {
    "batch": 4,
    "global_batch": 256,
    "steps": 1000,
    "backend": "fsdp",
    "zero": 3,
    "lr": 3e-4,
}
_OFFERED_TO_THE_TRAINER: dict[str, Any] = {
    "mp": 2,
    "seq": 2048,
    "data": "data/corpus",
    "eval_every": 500,
    "keep": 3,
    "init_from": "HuggingFaceTB/SmolLM2-135M",
}
# A saved job holds what these files said, and a job file only names them.
_READ_ONCE = {"deepspeed_config", "accelerate_config", "templates"}
_WIDTH = 100


class Draft(NamedTuple):
    content: bytes
    values: dict[str, Any]
    warnings: list[str]
    holds_secret: bool


def draft_job_file(request: Request, command: str) -> Draft:
    """Draft the job file for a request. Its header names `command` as the way to start it."""
    if request.at_least_zero_1:
        raise Refusal("A job file has no -z. Give the stage, as in --zero 1.")
    files = [read_job_file(Path(name).expanduser()) for name in request.job_files]
    presets = [*(name for file in files for name in file.presets), *request.presets]
    beneath = Settings(read_preset(name) for name in presets)
    asked = [*(_as_typed(file.source) for file in files), Source("the command line", "flags", request.flags)]
    sources = []
    secrets: list[str] = []
    for source in asked:
        public, own = withhold_secrets(source.values)
        sources.append(source._replace(values=public))
        secrets += own
    settings = Settings(sources)
    if beneath.problems or settings.problems:
        raise Refusal(*beneath.problems, *settings.problems)
    values = _as_written(settings, sources)
    warnings = list(settings.warnings)
    if any(file.source.origin == "saved" for file in files):
        for name in sorted(_READ_ONCE.intersection(values).difference(request.flags)):
            warnings.append(f"The run has its own copy of {values[name]}. The new file needs the original, as it was.")
    if secrets:
        warnings.append(f"{', '.join(secrets)} may be secret, so the file only names it. Export it before a launch.")
    holds_secret = bool(secrets_in([values.get(name) for name in FREE_TEXT]))
    if holds_secret:
        warnings.append("The file holds a secret, so only you can read it. To keep that out of git, use --env NAME.")
    try:
        content = "\n".join(_lines(values, presets, beneath, command)).encode()
    except UnicodeEncodeError:
        raise Refusal("A job file is UTF-8 text, and one of these values is not. Rename what it names.") from None
    if presets:
        values = {"preset": presets, **values}
    return Draft(content, values, warnings, holds_secret)


def _as_typed(source: Source) -> Source:
    """Cut a saved job, which holds every option, down to those that someone chose. Leave other sources unchanged."""
    if source.origin != "saved":
        return source
    saved = Settings([source])
    if saved.problems:
        raise Refusal(*saved.problems)
    return source._replace(values={name: value for name, value in saved.values.items() if _is_needed(name, saved)})


def _is_needed(name: str, saved: Settings) -> bool:
    option = OPTIONS[name]
    if name in NOT_FROM_USERS or name in saved["left_to_script"]:
        return False
    # The vocabulary size is only assumed for a script whose model is not known.
    if name == "vocab" and not program_of(saved).knows_model:
        return False
    if saved[name] != option.default:
        return True
    # Without the key, a preset, a model or a script could set another value.
    may_differ = option.derived or saved["script"] or saved["deepspeed_config"] or option.group == "model"
    return bool(may_differ) and _takes_effect(name, saved)


def _takes_effect(name: str, saved: Settings) -> bool:
    if program_of(saved).takes_whole_job:
        return saved[name] not in ((), None)
    return name in SCRIPT_OPTIONS and bool(saved["left_to_script"])


def _as_written(settings: Settings, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the values as they were typed: a relative path stays relative, and 10B stays 10B."""
    typed: dict[str, Any] = {}
    for source in sources:
        for key, raw in source.values.items():
            name = option_name(key)
            if raw is None:
                continue
            if name in ADD_UP and name in typed:
                raw = [entry for entry in _listed(typed[name]) if entry not in _listed(raw)] + _listed(raw)
            typed[name] = raw
    values = {}
    for name, parsed in settings.values.items():
        raw = typed.get(name, parsed)
        is_number = isinstance(parsed, int | float) and re.fullmatch(r"[-+\d._eE]+", str(raw))
        if is_number or isinstance(parsed, bool) or name in ("betas", "rope_scaling"):
            raw = parsed
        values[name] = list(raw) if isinstance(raw, tuple) else raw
    return values


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _lines(values: Mapping[str, Any], presets: list[str], beneath: Settings, command: str) -> Iterator[str]:
    yield f"# Start this job with: {command}"
    yield "# Flags override what it says. `gptlaunch run --help all` lists the keys: --min-lr is min_lr."
    yield "# The [tables] are only headings. Relative paths start from the folder that you launch in."
    if presets:
        yield "\n# The keys below override the preset's. `gptlaunch presets NAME` shows those."
        yield _assignment("preset", presets[0] if len(presets) == 1 else presets)
    offered = _offered_beside(values)
    for group in GROUPS:
        names = [name for name, option in OPTIONS.items() if option.group == group and name in (*values, *offered)]
        if names:
            yield f"\n[{group}]"
        for name in names:
            if name in values:
                yield from _comment(OPTIONS[name].help)
                yield _assignment(name, values[name])
            else:
                yield from _comment(_describe_unset(name, beneath, is_script="script" in values))
                yield f"# {_assignment(name, offered[name])}"
    yield ""


def _offered_beside(values: Mapping[str, Any]) -> dict[str, Any]:
    offered = _OFFERED | _OFFERED_IF_PASSED
    if "script" not in values:
        offered |= _OFFERED_TO_THE_TRAINER
    elif "script_args" not in values:
        return _OFFERED | {"script_args": "hf"}
    if values.keys() & {"tokens", "epochs"}:
        del offered["steps"]
    return offered


def _describe_unset(name: str, presets: Settings, *, is_script: bool) -> str:
    option = OPTIONS[name]
    if name in presets:
        return f"{option.help} The preset has {presets[name]}."
    if is_script and name in _OFFERED_IF_PASSED:
        return option.help
    if default := describe_default(option):
        return f"{option.help} Default: {default}."
    return option.help


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _assignment(name: str, value: Any) -> str:
    return tomlkit.dumps({name: value}).rstrip("\n")
