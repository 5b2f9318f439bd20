"""Fills a run folder with all that `launch.sh` needs."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from launcher.backends.render import Rendered, backend_of
from launcher.data.dataset import check_lengths
from launcher.data.locate import identify
from launcher.job.problems import Refusal
from launcher.job.sources import saved_job
from launcher.launch.preflight import Checked
from launcher.store.files import write_json, write_whole
from launcher.store.run_folder import RunFolder

_RENDERED = ("ds_config.json", "fsdp.json", "colossalai.json", "hostfile", "job.sbatch")


@contextlib.contextmanager
def staged(checked: Checked, rendered: Rendered) -> Iterator[RunFolder]:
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
                _fill(folder, checked, rendered)
            except BaseException:
                if not checked.start.in_place:
                    shutil.rmtree(folder.path, ignore_errors=True)
                    if existed:
                        folder.path.mkdir(exist_ok=True)
                raise
        except OSError as error:
            raise Refusal(
                f"Cannot write to {folder.path}: {error.strerror}. Make room, or give another --out."
            ) from None
        yield folder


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
    if dataset:
        checked.streams = dataset.streams(job, "split" in checked.derived, folder.path)
    elif not job.script:
        raise Refusal(f"Writing {folder.path} needs the tokenizer {job.tokenizer}. Download it, or leave --out out.")
    if problems := list(check_lengths(job, checked.streams)):
        raise Refusal(*problems)
    if dataset and dataset.tokenizer:
        write_whole(folder.tokenizer, dataset.tokenizer.to_bytes())
    if start.resumes and start.history and not start.in_place and start.history.metrics.exists():
        with start.history.metrics.open("rb") as earlier:
            write_whole(folder.metrics, earlier.read(start.history.metrics_size_through(start.resumes.step)))
    for name in set(_RENDERED) - set(rendered.files):
        (folder.path / name).unlink(missing_ok=True)
    config_name = backend_of(job).config_name
    config_id = identify(rendered.files[config_name])
    keeps_edit = start.in_place and _keeps_edited_config(folder, config_name, config_id, checked.warnings)
    for name, text in rendered.files.items():
        if name == config_name and keeps_edit:
            continue
        write_whole(folder.path / name, text.encode(errors="surrogateescape"))
    folder.launch_script.chmod(folder.launch_script.stat().st_mode | 0o110)
    inputs = {"data": [stream._asdict() for stream in checked.streams], "config": config_id, **start.inputs}
    estimate = checked.estimate and checked.estimate.to_json()
    if estimate and not checked.target.has_own_speeds:
        # No measured MFU may be reckoned against it.
        estimate["peak_tflops"] = None
    write_json(folder.job_file, saved_job(job, checked.derived, inputs, estimate))
    folder.logs.mkdir(exist_ok=True)
    if start.in_place:
        # Otherwise launch.sh would take a finished run that is being extended for one to do again.
        folder.update_status(state="queued")
