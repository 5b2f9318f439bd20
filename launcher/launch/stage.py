"""Fills a run folder with all that `launch.sh` needs."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from launcher.backends.render import Rendered, backend_of
from launcher.data.dataset import check_lengths
from launcher.data.locate import identify
from launcher.data.streams import Stream
from launcher.job.problems import Refusal
from launcher.job.sources import saved_job
from launcher.job.spec import OPTIONS, Job
from launcher.launch.inputs import checkpoint_folder
from launcher.launch.preflight import Checked
from launcher.store import metrics
from launcher.store.checkpoint_folder import CheckpointFolder
from launcher.store.files import reason, write_json, write_whole
from launcher.store.run_folder import RENDERED_FILES, RunFolder

# What decides how fast a step is, and how much memory it takes.
_SPEED_SECTIONS = ("Layout", "Batch and length", "Model", "Backend and memory", "Speed")
_SPEED_OPTIONS = (
    *(name for name, option in OPTIONS.items() if option.section in _SPEED_SECTIONS and name != "steps"),
    *("optimizer", "device", "deepspeed_keys"),
)


@contextlib.contextmanager
def staged(checked: Checked, rendered: Rendered, *, launches: bool = True) -> Iterator[RunFolder]:
    """Holds the folder's lock throughout. If staging fails, a new folder is left as it was found."""
    folder = RunFolder(checked.job.out)
    existed = folder.path.exists()
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(folder.lock())
            if folder.slurm_job.exists():
                _refuse_if_queued(folder)
            # Another job may have come and gone since the check.
            if not checked.start.in_place and not folder.is_unused():
                raise Refusal(f"Another job has taken {folder.path}. Give another --out.")
            try:
                begins_now = checked.placement.mode != "sbatch"
                checkpoints = checkpoint_folder(checked.job, checked.start, begins_now=begins_now) if launches else None
                if checkpoints and (obstacle := checkpoints.obstacle(_is_active)):
                    raise Refusal(obstacle)
                _fill(folder, checked, rendered)
                if checkpoints:
                    checked.warnings += checkpoints.claim()
            except BaseException:
                if not checked.start.in_place:
                    _undo(folder, existed)
                raise
        except OSError as error:
            raise Refusal(
                f"Cannot write to {error.filename or folder.path}: {reason(error)}. Make room, or give another --out."
            ) from None
        yield folder


def _is_active(run: RunFolder) -> bool:
    from launcher.cluster.run_state import ACTIVE, current_status

    return current_status(run)["state"] in ACTIVE


def _undo(folder: RunFolder, existed: bool) -> None:
    """The folder itself stays if it was there: it may be a mount point, or someone's working folder."""
    with contextlib.suppress(OSError):
        folder.job_file.unlink(missing_ok=True)
        shutil.rmtree(folder.logs, ignore_errors=True)
        if folder.is_unused():
            folder.remove_unfinished_staging()
        shutil.rmtree(folder.control)
        if not existed:
            folder.path.rmdir()


def _keeps_edited_config(folder: RunFolder, name: str, new_id: str, warnings: list[str]) -> bool:
    """An edit by hand outlives a resume that would render the same file. Otherwise it is kept beside the new one."""
    path, old_id = folder.path / name, folder.read_job()["inputs"].get("config")
    if not path.exists():
        return False
    if new_id != old_id and identify(path.read_bytes()) != old_id:
        aside = path.rename(path.with_suffix(".edited.json"))
        warnings.append(f"This launch renders another {name}, so your edits no longer apply. They are in {aside}.")
    return bool(new_id == old_id)


def _refuse_if_queued(folder: RunFolder) -> None:
    from launcher.cluster import slurm

    job_id = slurm.job_id_of(folder)
    if job_id is None or job_id == os.environ.get("SLURM_JOB_ID"):
        return
    if folder.read_status().get("state") in ("queued", "running") and slurm.queue_state(job_id):
        raise Refusal(f"Slurm job {job_id} is queued or running for {folder.path}. End it with `gptlaunch stop` first.")
    folder.slurm_job.unlink()


def _fill(folder: RunFolder, checked: Checked, rendered: Rendered) -> None:
    job, start, dataset = checked.job, checked.start, checked.dataset
    if not start.in_place:
        folder.remove_unfinished_staging()
    if start.awaits_tokenizer and dataset and dataset.has_text and "tokenizer" in checked.derived:
        raise Refusal(f"Writing {folder.path} needs the tokenizer of {job.init_from}. Download it, or leave --out out.")
    if dataset:
        checked.streams = dataset.streams(job, "split" in checked.derived, folder.path)
    elif not job.script:
        raise Refusal(f"Writing {folder.path} needs the tokenizer {job.tokenizer}. Download it, or leave --out out.")
    if problems := list(check_lengths(job, checked.streams)):
        raise Refusal(*problems)
    if start.in_place and not job.script:
        _prepare_to_go_on(folder, checked)
    elif start.resumes and start.history:
        metrics.copy_through(start.history.metrics, folder.metrics, start.resumes.step)
    if dataset and dataset.tokenizer:
        write_whole(folder.tokenizer, dataset.tokenizer.to_bytes())
    for name in set(RENDERED_FILES) - set(rendered.files):
        (folder.path / name).unlink(missing_ok=True)
    config_name = backend_of(job).config_name
    config_id = identify(rendered.files[config_name])
    keeps_edit = start.in_place and _keeps_edited_config(folder, config_name, config_id, checked.warnings)
    for name, text in rendered.files.items():
        if name == config_name and keeps_edit:
            continue
        write_whole(folder.path / name, text.encode(errors="surrogateescape"))
    folder.launch_script.chmod(folder.launch_script.stat().st_mode | 0o110)
    inputs = {"data": [stream.to_json() for stream in checked.streams], "config": config_id, **start.inputs}
    inputs["own_speeds_after"] = _own_speeds_after(folder, checked)
    estimate = checked.estimate and checked.estimate.to_json()
    if estimate and not checked.target.has_own_speeds:
        # No measured MFU may be reckoned against it.
        estimate["peak_tflops"] = None
    write_json(folder.job_file, saved_job(job, checked.derived, inputs, estimate))
    folder.logs.mkdir(exist_ok=True)
    if start.in_place:
        # Otherwise launch.sh would take a finished run that is being extended for one to do again.
        folder.update_status(state="queued", saved_step=folder.last_saved_step())


def _prepare_to_go_on(folder: RunFolder, checked: Checked) -> None:
    if "GPTLAUNCH_BATCH" in os.environ:
        # Nobody would see a warning here.
        submitted = map(Stream.from_json, folder.read_job()["inputs"]["data"])
        for before, now in zip(submitted, checked.streams, strict=False):
            if not now.has_content_of(before):
                raise Refusal(
                    f"{now.label} has changed since the job was submitted. Put it back, "
                    f"or go on with the new data by `gptlaunch run --resume auto --out {folder.path}`."
                )
    status = folder.read_status()
    begins_at = checked.start.resumes.step if checked.start.resumes else 0
    if status.get("state") == "completed" and begins_at < status.get("step", 0) and not folder.read_job()["save"]:
        earlier = folder.new_earlier_folder()
        folder.set_aside_results(earlier)
        metrics.copy_through(earlier / folder.metrics.name, folder.metrics, begins_at)
        checked.warnings.append(f"The run had finished without saving. Its results are now in {earlier}.")


def _own_speeds_after(folder: RunFolder, checked: Checked) -> int:
    start = checked.start
    begins_at = start.resumes.step if start.resumes else 0
    if not (start.in_place and start.resumes and CheckpointFolder.of(folder).has_written(start.resumes)):
        return begins_at
    before = Job.from_json(folder.read_job())
    if any(getattr(before, name) != getattr(checked.job, name) for name in _SPEED_OPTIONS):
        return begins_at
    return min(begins_at, folder.own_speeds_after())
