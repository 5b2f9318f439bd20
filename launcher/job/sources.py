"""Reads presets, job files and saved jobs as sources of settings. All are data; none is executed."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.job.declaration import Trait
from launcher.job.options import OPTIONS, options_with
from launcher.job.settings import Source
from launcher.job.spec import COMPUTED
from launcher.job.tables import flattened
from launcher.job.textfile import MAX_STORED_BYTES, read_small_file
from launcher.migrations import Format, has_old_default_of_save_every
from launcher.problems import Refusal, brief, nearest

_NEVER_REUSED = options_with(Trait.ONE_LAUNCH)


def presets_folder() -> Path:
    import launcher.presets

    return Path(launcher.presets.__file__).parent


def _preset_files() -> dict[str, Path]:
    return {path.stem: path for path in presets_folder().glob("*.toml")}


def preset_names() -> list[str]:
    return sorted(_preset_files())


def preset_path(name: str) -> Path:
    """Return the file of a built-in preset. A name that ends in `.toml` is the path of the user's own."""
    if name.endswith(".toml"):
        return Path(name).expanduser()
    files = _preset_files()
    if name.lower() not in files:
        raise Refusal(f"There is no preset {brief(name)}{nearest(name, files)}. `gptlaunch presets` lists them.")
    return files[name.lower()]


def read_preset(name: str) -> Source:
    path = preset_path(name)
    return Source(f"preset {name}", "preset", flattened(parse_toml(read_small_file(path, "preset"), path), path))


def is_built_in_preset(source: Source) -> bool:
    return source.label.lower().removeprefix("preset ") in _preset_files() and source.origin == "preset"


class JobFile(NamedTuple):
    source: Source
    # The file names these presets. Every job file overrides them.
    presets: tuple[str, ...] = ()


def read_job_file(path: Path) -> JobFile:
    if path.is_dir():
        path = path / "job.json"
    text = read_small_file(path, "job file", MAX_STORED_BYTES)
    is_json = text.lstrip().startswith("{")
    document = parse_json(text, path) if is_json else parse_toml(text, path)
    if is_json and "format" in document:
        return JobFile(saved_job_source(with_stand_ins(document), str(path)))
    values = flattened(document, path)
    presets = _preset_names_in(values.pop("preset", []), path)
    return JobFile(Source(str(path), "file", values), presets)


def _preset_names_in(value: Any, path: Path) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and "\0" not in name for name in names):
        raise Refusal(f'preset in {path} must be a name such as "gpt2-medium", or a list of them, not {brief(value)}.')
    return tuple(names)


def with_stand_ins(document: dict[str, Any]) -> dict[str, Any]:
    """Fill in the options that a script's `job.json` leaves open."""
    left, derived = document.get("left_to_script"), document.get("derived", {})
    if not (isinstance(left, dict) and isinstance(derived, dict)):
        return document
    stand_ins = {name: option.default for name, option in OPTIONS.items()} | derived | left
    return {name: stand_ins.get(name) if value is None else value for name, value in document.items()}


def saved_job_source(document: Mapping[str, Any], label: str, pinned: Iterable[str] = ()) -> Source:
    """Turn a saved job into a source. Derived values are left out to be derived again, unless `pinned` or edited."""
    Format.JOB.require(document.get("format"), label)
    derived = document.get("derived", {})
    if not isinstance(derived, dict):
        raise Refusal(f'"derived" in {label} must be an object. Restore it or remove it.')
    unedited = {name for name, value in derived.items() if document.get(name) == value}
    edited = derived.keys() - unedited
    dropped = {"format", "derived", "inputs", "estimate", *COMPUTED, *_NEVER_REUSED, *unedited} - {*pinned, *edited}
    if "accum" in edited and "global_batch" not in edited:
        dropped.add("global_batch")
    if "warmup_steps" not in dropped:
        dropped.add("warmup_steps" if "warmup_fraction" in edited else "warmup_fraction")
    if has_old_default_of_save_every(document) and "save_every" not in edited:
        dropped.add("save_every")
    if "steps" in edited:
        dropped |= {"tokens", "epochs"}
    values = {key: value for key, value in document.items() if key not in dropped}
    # A new launch asks for all the nodes again.
    if isinstance(before_loss := document.get("before_loss"), dict):
        values |= before_loss
    return Source(label, "saved", values)


def without_duplicates(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise Refusal(f"{path} sets {brief(key)} twice. Remove one of them.")
        found[key] = value
    return found


def parse_json(text: str, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: without_duplicates(pairs, path))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise Refusal(f"{path} must hold one JSON object.")
    return document


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        position = re.search(r"at line (\d+)", str(error))
        last_line = text.rstrip().rpartition("\n")[2]
        line = text.split("\n")[int(position[1]) - 1] if position else last_line
        raise Refusal(
            f"{path} is not valid TOML: {error}: {brief(line)}. "
            'Write one setting per line, such as gpus = 8 or backend = "fsdp".'
        ) from None
