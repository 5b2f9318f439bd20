"""Notes a job that is about to be submitted to machines with other files than this one."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from launcher.preflight.check import Checked
from launcher.problems import Failure, Refusal
from launcher.render.files import Rendered
from launcher.runner.write_run import refuse_if_in_queue
from launcher.schedulers import submission_of
from launcher.schedulers.base import QueueLauncher
from launcher.store.files import reason, write_json, write_whole
from launcher.store.run.mirror import Mirror
from launcher.store.run.saved_job import RunInputs, SavedJob
from launcher.store.run.status import ACTIVE


@contextlib.contextmanager
def mirrored(checked: Checked, rendered: Rendered, *, launches: bool = True) -> Iterator[Checked]:
    """As `written`. The run folder itself is written where the job runs."""
    job, launcher = checked.job, checked.launcher
    assert isinstance(launcher, QueueLauncher)
    mirror = Mirror(job.out)
    earlier = submission_of(mirror)
    if earlier and launches:
        try:
            refuse_if_in_queue(mirror.real, earlier)
        except Failure as failure:
            raise Refusal(
                f"{earlier} was last seen at work on {job.out}, and cannot be asked: {failure} If its cluster is gone, "
                f"remove {mirror.path}."
            ) from None
    elif mirror.read_status().get("state") in ACTIVE:
        raise Refusal(f"{job.out} has been submitted. See `gptlaunch status`, or give another --out.")
    try:
        mirror.logs.mkdir(parents=True, exist_ok=True)
        mirror.control.mkdir(exist_ok=True)
        launcher.queue_log(mirror).touch()
        for name, text in launcher.files(job, port_is_fixed=checked.site.port_is_fixed).items():
            write_whole(mirror.path / name, text.encode())
        write_json(mirror.job_file, SavedJob.of(job, checked.derived, RunInputs()).document)
        mirror.update_status(state="not started", error=None, signal=None, may_restart=False)
        if expected := launcher.expected_submission(mirror):
            expected.note.write_text(expected.noted)
    except OSError as error:
        fault = f"Cannot write to {error.filename or mirror.path}: {reason(error)}."
        raise Refusal(f"{fault} Set XDG_STATE_HOME to a folder for the notes of submitted jobs.") from None
    yield replace(checked, warnings=(*checked.warnings, *rendered.warnings))
