"""Decides what a Job that has a store takes along: gptlaunch itself, the project, and the job's other files.

The Pods find the last two at the paths that they have here.
"""

import base64
import io
import json
import os
import re
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.data.tokens.finding import find_token_files
from launcher.job.cluster_values import volume_holding
from launcher.job.portable import PortableJob
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.values import split_weight
from launcher.problems import Refusal, flag
from launcher.store.bucket.inputs import stored_inputs
from launcher.store.bucket.places import Places
from launcher.store.bucket.reading import url_to_read
from launcher.store.bucket.views import usual_view
from launcher.store.checkpoints.reader import stored_at
from launcher.store.checkpoints.search import best_checkpoint, checkpoints_under
from launcher.store.code import own_files
from launcher.store.code.named_inputs import files_read_by_script, with_companions
from launcher.store.code.project import find_project, is_named_as_secret
from launcher.store.code.saved import SavedCode
from launcher.store.run.folder import RunFolder

POD_HOME = "/var/tmp/gptlaunch"
POD_OUT, POD_SOURCE = f"{POD_HOME}/run", f"{POD_HOME}/source"
POD_START = f"{POD_SOURCE}/start.py"
# An empty volume would hide what the image needs there.
_IMAGES_OWN = re.compile(r"/(usr|etc|s?bin|lib\w*|opt/(conda|venv|nvidia))(/.*)?|/home/[^/]+|/var/(lib|log|tmp)|/[^/]*")
_MODELS_FILES = (".json", ".jinja", ".safetensors")


class Luggage(NamedTuple):
    # This names the folder of the store in which it waits.
    name: str
    # This is the project's folder, if the project is sent.
    root: str | None
    files: Sequence[str]
    # The Pods have to be able to write into these.
    folders: Sequence[str]
    # These options named a run, of which the Pods get only the checkpoint that is now named.
    renamed: Mapping[str, str]


def luggage_of(job: Job, asked: PortableJob, name: str) -> Luggage:
    """Return what travels. A run that is continued has its code and its inputs in the store already."""
    view, stated = usual_view(str(job.store)), Settings(asked.sources)
    continues = asked.needs_run and Path(job.out) == view.path
    saved, before = (SavedCode.of(view.path), view.read_job().job) if continues else (None, job)
    is_stored = saved and job.code != "current" and job.script == before.script
    root = None if is_stored else _project_to_send(job)

    def is_only_here(path: str | None) -> bool:
        return bool(path and path.startswith("/") and not volume_holding(path, job.volume))

    sources = [split_weight(source)[0] for source in (*job.data, *job.val_data)]
    files = [file for path in filter(is_only_here, sources) for file in _data_files(Path(path))]
    named = [job.tokenizer, job.requirements, job.deepspeed_config if job.accelerate_keys else None]
    files += [file for path in named if path and is_only_here(path) for file in _model_files(Path(path), (".json",))]
    renamed = {}
    for option in ("init_from", "load", *(() if asked.needs_run else ("resume",))):
        if is_only_here(stated[option]):
            renamed[option] = _weights_at(option, Path(stated[option]))
            files += _model_files(Path(renamed[option]), _MODELS_FILES)
    if job.script and not (is_stored and job.args == before.args):
        files += [file for file in files_read_by_script(job) if not (is_stored and saved and saved.holds(file))]
    files = [file for file in dict.fromkeys(files) if is_only_here(file) and not is_named_as_secret(file)]
    folders = [root or (saved.root if saved else None), job.checkpoint_dir, *map(os.path.dirname, files)]
    if root or saved:
        folders.append(job.workdir if root else before.workdir)
    if continues:
        folders += [str(Places(view.path).path(one.place).parent) for one in stored_inputs(view.path)]
    return Luggage(name, root, files, [*filter(None, folders)], renamed)


def _project_to_send(job: Job) -> str | None:
    script = job.script or ""
    is_module = not script.startswith("/")
    if not (job.runs_users_script and (os.path.isdir(job.workdir or "") if is_module else os.path.isfile(script))):
        return None
    root, top = find_project(job).root, script.partition(".")[0]
    is_images_own = is_module and not job.code_root and not any(Path(root).glob(f"**/{top}*"))
    return None if volume_holding(root, job.volume) or (is_images_own and not files_read_by_script(job)) else root


def _data_files(path: Path) -> list[str]:
    try:
        found = [path] if path.is_file() else find_token_files(path, "--data").files
    except Refusal:
        # The image may have it.
        return []
    return [file for one in found for file in with_companions(str(one)) if os.path.isfile(file)]


def _model_files(path: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return a file, or those at the top of a model's or a checkpoint's folder that are read from there."""
    found = [file for file in sorted(path.glob("[!.]*")) if file.suffix in suffixes] if path.is_dir() else [path]
    if path.name == "tokenizer.json":
        found.append(path.with_name("tokenizer_config.json"))
    return [str(file) for file in found if file.is_file()]


def _weights_at(option: str, path: Path) -> str:
    """Return the one folder or URL that the Pods need of what an option names."""
    if url := url_to_read(str(path)):
        return url
    run = RunFolder(path)
    if run.holds_run() and run.read_job().job.runs_users_script:
        fix = f"Write its model with `gptlaunch export {path} --merge`, and name that folder."
        raise Refusal(f"{flag(option)} {path} is a script's run, which the Pods cannot see. {fix}")
    if not checkpoints_under(path):
        return str(path)
    with best_checkpoint(path) as (checkpoint, _):
        return stored_at(checkpoint.path) or str(checkpoint.path)


def scratch_folders(job: Job, folders: Iterable[str]) -> list[str]:
    """Return the folders that get an empty volume, so that the Pods can write there as any user."""
    wanted = {Path(one) for one in (POD_HOME, *folders) if not _IMAGES_OWN.fullmatch(one)}
    wanted -= {*Path(job.python or "/").parents, *(one for one in wanted if volume_holding(str(one), job.volume))}
    return sorted(str(folder) for folder in wanted if wanted.isdisjoint(folder.parents))


def source_name() -> str:
    return f"gptlaunch-{own_files.own_digest()}"


def source_map() -> str:
    """Return the ConfigMap with this gptlaunch. It may hold 1 MiB, and all the Jobs of one version share it."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        for name, path in own_files.own_files():
            archive.add(os.path.realpath(path), name)
    needed = [line for line in own_files.needed_packages() if not line.startswith(own_files.FRAMEWORKS)]
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": source_name(), "labels": {"app.kubernetes.io/managed-by": "gptlaunch"}},
            "immutable": True,
            "data": {"start.py": Path(__file__).with_name("pod_start.py").read_text(), "needed.txt": "\n".join(needed)},
            "binaryData": {"gptlaunch.tar.xz": base64.b64encode(packed.getvalue()).decode()},
        }
    )
