"""`--launcher background` is a whole batch queue, written as docs/extending.md says. Its jobs are processes here."""

import os
import signal
import subprocess

import psutil

from launcher.schedulers.base.batch import BatchQueue
from launcher.schedulers.base.submission import BatchJob, QueueState
from launcher.schedulers.local import Local


class BackgroundJob(BatchJob):
    name = "background"
    title = "Background"
    id_variable = "BACKGROUND_JOB"

    def queue_state(self):
        try:
            if psutil.Process(int(self.job_id)).status() != psutil.STATUS_ZOMBIE:
                return QueueState("RUNNING", is_waiting=False)
        except psutil.NoSuchProcess:
            pass
        return None

    def cancel(self):
        os.kill(int(self.job_id), signal.SIGTERM)


class Background(BatchQueue):
    title = BackgroundJob.title
    command = "bash"
    job_class = BackgroundJob
    file_name = "job.background"
    submission_options = ("wait",)

    @classmethod
    def place_in_allocation(cls, settings, environment):
        return Local.place(settings, environment)

    def submit(self, folder):
        command = ["bash", "-c", 'BACKGROUND_JOB=$$ exec bash "$0"', folder.path / self.file_name]
        return BackgroundJob(folder, str(subprocess.Popen(command, env=self.environment).pid))


SCHEDULER = Background
