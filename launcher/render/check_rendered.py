"""Holds what a user's templates have rendered to the same rules as our own files."""

import difflib
import json
import os
import re
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launcher.backends import backend_of
from launcher.compat.deepspeed.config import read_keys
from launcher.compat.deepspeed.rules import check_deepspeed_keys
from launcher.compat.deepspeed.schema import leaves, put
from launcher.job.sources import without_duplicates
from launcher.job.spec import Job
from launcher.problems import Refusal, brief, flag, nearest

# These config keys define the job, so a template may pass them on but not change them.
_JOBS_OWN = re.compile(
    r"format|train_(micro_)?batch_size.*|gradient_(accumulation_steps|clipping)|optimizer\.(type|params\.(lr|betas|eps"
    r"|weight_decay))|(bf|fp)16\.enabled|data_types\..*|zero_optimization\.(stage|offload_.*\.device)|mesh\..*"
    r"|mixed_precision\..*|cpu_offload|reshard_after_forward|plugin|plugin_args\.(.*_size|.*stage|precision|cpu_offload)"
)


class _Fault(NamedTuple):
    text: str
    # The line number in the rendered file.
    line: int | None = None


def check_file(job: Job, name: str, text: str) -> None:
    """Refuse a rendered file that is not well formed for the format that its suffix names."""
    if fault := _fault_of_form(name, text):
        raise Refusal(_describe(job, name, text, fault))


def _fault_of_form(name: str, text: str) -> _Fault | None:
    if "\0" in text:
        return _Fault("it holds a NUL character", text[: text.index("\0")].count("\n") + 1)
    if name.endswith((".sh", ".sbatch")):
        return _fault_in_shell(text)
    try:
        if name.endswith(".json"):
            json.loads(text, object_pairs_hook=lambda pairs: without_duplicates(pairs, Path("it")))
        elif name.endswith(".toml"):
            tomllib.loads(text)
    except json.JSONDecodeError as error:
        return _Fault(f"it is not JSON: {error.msg}", error.lineno)
    except Refusal as refusal:
        return _Fault(str(refusal).partition(". Remove")[0])
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        return _Fault(f"it cannot be parsed: {error}", int(line[1]) if line else None)
    return None


def _fault_in_shell(text: str) -> _Fault | None:
    checked = subprocess.run(["bash", "-n"], input=text.encode(errors="surrogateescape"), capture_output=True)
    if checked.returncode == 0:
        return None
    found = re.search(r"line (\d+): (.*)", checked.stderr.decode(errors="replace"))
    return _Fault(f"bash rejects it: {found[2]}", int(found[1])) if found else _Fault("bash rejects it")


def check_manifest(job: Job, name: str, text: str, built_in: str) -> None:
    """Refuse a manifest that does not carry the job. The API server checks its form."""
    carried = re.search(r"name: GPTLAUNCH_ASKED\n *value: (.*)", built_in)
    assert carried
    if carried[1] not in text:
        fault = _Fault("it does not carry the job. Keep the built-in template's variable GPTLAUNCH_ASKED")
        raise Refusal(_describe(job, name, text, fault))
    rest, usual = text.replace(carried[1], ""), built_in.replace(carried[1], "")
    for option, values, signs in (
        ("service_account", "job.service_account", [job.service_account]),
        ("node_selector", "node_selector", [entry.partition("=")[0] for entry in job.node_selector]),
        ("toleration", "tolerations", [re.split("[=:]", entry)[0] for entry in job.toleration]),
        ("store", "source and scratch", re.findall(r"configMap: {name: (.*)}}", usual)),
    ):
        if not all(sign in rest for sign in filter(None, signs)):
            fault = _Fault(f"it leaves out {flag(option)}. Copy the built-in template's lines for {values}")
            raise Refusal(_describe(job, name, text, fault))


def check_start_script(job: Job, name: str, text: str, built_in: str) -> None:
    # A batch script may have any suffix.
    if fault := _fault_of_form("start.sh", text):
        raise Refusal(_describe(job, name, text, fault))
    if not text.startswith("#!"):
        raise Refusal(_describe(job, name, text, _Fault("it does not begin with a #! line", 1)))
    # Compare only what follows the program's name, since a template may put its own wrapper before that.
    arguments = built_in[built_in.rindex("\nexec ") :].split(" ", 2)[2].rstrip()
    if arguments not in text:
        fault = _Fault("it does not start the job. Keep the command of the built-in template's last line")
        raise Refusal(_describe(job, name, text, fault))


def check_config(job: Job, text: str, built_in: str) -> list[str]:
    """Refuse a config that departs from the job, and return any warnings.

    `text` and `built_in` are both as the templates render them, before the keys of -d are laid over.
    """
    backend = backend_of(job)
    name = backend.config_name
    check_file(job, name, text)
    config = json.loads(text)
    if not isinstance(config, dict):
        raise Refusal(_describe(job, name, text, _Fault("it is not one JSON object", 1)))
    theirs, ours = dict(leaves(config)), dict(leaves(json.loads(built_in)))
    faults = list(_departures(theirs, ours, is_format_ours=backend.config_keys is not None))
    warnings: list[str] = []
    if backend.config_keys is not None:
        faults += _unknown_keys(theirs, ours)
    elif not faults:
        faults, warnings = _judge_as_deepspeed_config(job, config, theirs, ours)
    if faults:
        raise Refusal(*(_describe(job, name, text, _Fault(fault, _line_of(fault, text))) for fault in faults))
    return [_describe(job, name, text, _Fault(warning, _line_of(warning, text))) for warning in warnings]


def _departures(theirs: dict[str, Any], ours: dict[str, Any], *, is_format_ours: bool) -> Iterator[str]:
    for path in dict.fromkeys([*ours, *theirs]):
        is_jobs = _JOBS_OWN.fullmatch(path)
        if path not in theirs:
            if is_jobs or is_format_ours:
                yield f"{path} is missing, and the job needs it as {json.dumps(ours[path])}"
        elif is_jobs and theirs[path] != ours.get(path):
            job_has = json.dumps(ours[path]) if path in ours else "none"
            yield f"{path} is {brief(theirs[path])}, and the job has {job_has}. Set it with the job's options"
        elif is_format_ours and path in ours and _kind(theirs[path]) != _kind(ours[path]):
            yield f"{path} is {brief(theirs[path])}, and must be a value such as {json.dumps(ours[path])}"


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def _unknown_keys(theirs: dict[str, Any], ours: dict[str, Any]) -> Iterator[str]:
    for path in theirs:
        # ColossalAI's plugin takes these as they are.
        if path not in ours and not path.startswith("plugin_args."):
            yield f"{path} is not a key that the trainer reads{nearest(path, ours)}"


def _judge_as_deepspeed_config(
    job: Job, config: dict[str, Any], theirs: dict[str, Any], ours: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the faults and warnings of the keys that the template added or changed, as if the file of -d held them."""
    changed = {path: value for path, value in theirs.items() if path not in ours or ours[path] != value}
    faults = [f'{path} is "auto", which only the file of -d may hold' for path in changed if changed[path] == "auto"]
    if "scheduler" in config:
        faults.append("scheduler is a key for the file of -d, where it sets the job's schedule")
    if faults:
        return faults, []
    keys, faults, warnings = read_keys(config)
    if faults:
        return faults, []
    own: dict[str, Any] = {}
    for path, value in leaves(keys):
        if path in changed:
            put(own, path, value)
    if "optimizer" in own:
        own["optimizer"] = keys["optimizer"]
    problems = check_deepspeed_keys(job.changed(deepspeed_keys=own, deepspeed_config="the config"))
    return [problem.message.removeprefix("In the config, ").rstrip(".") for problem in problems], warnings


def _line_of(fault: str, text: str) -> int | None:
    """Return the line number of the first key that the fault names."""
    for word in re.findall(r"[\w.]+", fault):
        *blocks, key = word.strip(".").split(".")
        start = 0
        for name in blocks:
            start = max(start, text.find(f'"{name}"', start))
        if (found := text.find(f'"{key}"', start)) >= 0:
            return text.count("\n", 0, found) + 1
    return None


def _describe(job: Job, name: str, text: str, fault: _Fault) -> str:
    """Describe a fault, and trace its rendered line to the most similar line of the user's templates."""
    template, place = f"{name}.j2", ""
    if name == "job.yaml" and template not in job.template_texts:
        template = "kubernetes.yaml.j2"
    rendered = text.split("\n")
    if fault.line:
        number = min(fault.line, len(text.rstrip("\n").split("\n")))
        line = rendered[number - 1]
        names = [template, *(other for other in job.template_texts if other.startswith(("_", "optimizer.j2")))]
        candidates = [
            (difflib.SequenceMatcher(None, line[:200], own[:200]).ratio(), -abs(at - number), source, at)
            for source in names
            for at, own in enumerate(job.template_texts.get(source, "").split("\n"), 1)
            if source in job.template_texts
        ]
        if candidates:
            _, _, template, at = max(candidates)
            place = f", near line {at}"
    return f"In the template {os.path.join(job.templates or '', template)}{place}, rendered as {name}: {fault.text}."
