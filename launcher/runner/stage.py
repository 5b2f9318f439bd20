"""Writes a checked job where its scheduler needs it: into the run folder, or into a mirror of one that is elsewhere."""

from contextlib import AbstractContextManager

from launcher.preflight.check import CheckedJob
from launcher.render.files import Rendering
from launcher.runner.write_mirror import mirrored
from launcher.runner.write_run import written
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.kubernetes.scheduler import Kubernetes
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror


def folder_for(checked: CheckedJob) -> RunFolder:
    if isinstance(checked.scheduler, RemoteQueue) and checked.job.store:
        from launcher.store.bucket.views import usual_view

        return usual_view(checked.job.store)
    if isinstance(checked.scheduler, RemoteQueue):
        return Mirror(checked.job.out)
    return RunFolder(checked.job.out)


def staged(checked: CheckedJob, rendered: Rendering, *, launches: bool = True) -> AbstractContextManager[CheckedJob]:
    if isinstance(checked.scheduler, Kubernetes) and checked.job.store:
        from launcher.runner.luggage import sent_ahead

        return sent_ahead(checked, checked.scheduler, rendered)
    if isinstance(checked.scheduler, RemoteQueue):
        return mirrored(checked, checked.scheduler, rendered, launches=launches)
    return written(checked, rendered, launches=launches)


def command_by_hand(checked: CheckedJob) -> list[str]:
    """Return the command that starts a run that was only written."""
    folder = folder_for(checked)
    if checked.scheduler.queue:
        return checked.scheduler.queue.command_by_hand(folder)
    return ["bash", str(folder.launch_script)]
