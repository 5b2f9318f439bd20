"""Notes a job that is about to be submitted to machines with other files than this one."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from launcher.preflight.check import CheckedJob
from launcher.problems import Failure, Refusal
from launcher.render.files import Rendering
from launcher.runner.write_run import refuse_if_in_queue
from launcher.schedulers import submission_of
from launcher.schedulers.base.remote import RemoteQueue
from launcher.store.files import reason, write_json, write_whole
from launcher.store.run.mirror import Mirror
from launcher.store.run.saved_job import RunInputs, SavedJob
from launcher.store.run.status import ACTIVE


@contextlib.contextmanager
def mirrored(
    checked: CheckedJob, queue: RemoteQueue, rendered: Rendering, *, launches: bool = True
) -> Iterator[CheckedJob]:
    """Write the job's mirror. The run folder itself is written where the job runs."""
    job = checked.job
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
        queue.queue_log(mirror).touch()
        write_whole(mirror.path / queue.file_name, rendered.files[queue.file_name].encode())
        write_json(mirror.job_file, SavedJob.of(job, checked.derived, RunInputs()).document)
        mirror.update_status(state="not started", error=None, signal=None, may_restart=False)
        expected = queue.expected_submission(mirror)
        expected.note.write_text(expected.noted)
    except OSError as error:
        fault = f"Cannot write to {error.filename or mirror.path}: {reason(error)}."
        raise Refusal(f"{fault} Set XDG_STATE_HOME to a folder for the notes of submitted jobs.") from None
    yield replace(checked, warnings=(*checked.warnings, *rendered.warnings))
