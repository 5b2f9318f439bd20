"""Describes what runs on the ranks: the built-in trainer, a user's script, or one of our probes."""

from launcher.job.settings import Settings
from launcher.job.spec import TASK, Job
from launcher.programs.base import Program
from launcher.programs.hugging_face import HuggingFaceScript
from launcher.programs.megatron import MegatronScript
from launcher.programs.probe import Probe
from launcher.programs.script import Script
from launcher.programs.task import Task
from launcher.programs.trainer import Trainer


def program_of(job: Job | Settings) -> Program:
    if isinstance(job, Settings):
        job = job.as_job()
    if not job.script:
        return Trainer()
    if job.script_args == "hf":
        return HuggingFaceScript(job.script, knows_model=bool(job.model))
    if job.script_args:
        return MegatronScript(job.script, job.script_args)
    if job.runs_users_script:
        return Script(job.script, knows_model=bool(job.model))
    return Task(job.args) if job.script == TASK else Probe(job.script)
