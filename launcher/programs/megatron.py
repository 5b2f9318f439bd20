"""Describes a script that takes the job as Megatron's flags, in one of three styles of `--script-args`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.divisibility import divisors, multiples_around
from launcher.job.declaration import Reach
from launcher.job.options import options_reaching
from launcher.job.settings import Settings
from launcher.job.spec import Job
from launcher.job.values import split_weight
from launcher.problems import Fix, Problem, as_flags
from launcher.programs.megatron_flags import COUNTED_AS_LAYERS, has_flag, layers_to_split, megatron_arguments
from launcher.programs.script import Script


def _check_experts_and_context(job: Job) -> Iterator[Problem]:
    if job.cp > 1 and job.seq % (2 * job.cp):
        message = f"Megatron gives each rank of --cp {job.cp} two parts of a sequence, and --seq is {job.seq}."
        fixes = tuple({"seq": seq} for seq in multiples_around(job.seq, 2 * job.cp))
        yield Problem(message, fixes, "script context", ("cp", "seq"))
    if job.experts and not job.model_spec.megatron_flags().get("disable-bias-linear"):
        message = f"Megatron would give the experts of --arch {job.arch} biases, like its other layers. Ours have none."
        yield Problem(message, ({"arch": "llama"},), "script expert biases", ("arch", "experts"))
    if job.experts and job.mp > 1 and not job.sequence_parallel:
        message = f"Megatron trains experts with --mp {job.mp} only with --sequence-parallel."
        yield Problem(message, ({"sequence_parallel": True},), "script experts", ("mp", "sequence_parallel"))


class MegatronScript(Script):
    takes_whole_job = True

    def __init__(self, target: str, style: str) -> None:
        super().__init__(target, knows_model=True)
        self.style = style
        self.is_of_2020 = style == "megatron-2020"
        # Megatron-LM brings its own engine. The other two run on DeepSpeed.
        self.runs_on_backend = style != "megatron-lm"

    def defaults(self, settings: Settings) -> dict[str, Any]:
        defaults = super().defaults(settings)
        if self.is_of_2020:
            defaults["precision"] = "fp16"
        return defaults

    def derived(self, job: Job) -> dict[str, Any]:
        """Leave timed saves out, since Megatron saves only by steps."""
        return {"hang_timeout": 0.0}

    def options_left(self, job: Job, settings: Settings) -> dict[str, Any]:
        return {}

    def environment(self, job: Job) -> dict[str, str]:
        # This variable orders a GPU's communication ahead of its computation. Megatron's FSDP refuses to run with it.
        is_needed = job.sequence_parallel or (job.mp * job.cp > 1 and not self.runs_on_backend)
        if is_needed and not has_flag(job, "--use-torch-fsdp2", "--use-megatron-fsdp"):
            return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        return {}

    def check(self, job: Job) -> Iterator[Problem]:
        for fix in self._fixes_for_what_it_lacks(job):
            asked = as_flags({name: getattr(job, name) for name in fix})
            ways = [fix]
            if fix.keys() & {"cp", "experts"}:
                ways.append({"script_args": "megatron-lm"})
            message = f"--script-args {self.style} cannot express {asked}."
            yield Problem(message, tuple(ways), f"script {asked}", tuple(fix))
        if self.style not in job.model_spec.megatron_styles:
            message = f"--script-args {self.style} has no flags for --arch {job.arch}."
            yield Problem(message, ({"script_args": "megatron-lm"},), "script family", ("arch", "script_args"))
        yield from self._check_stages(job)
        if not self.runs_on_backend:
            yield from _check_experts_and_context(job)
        if job.warmup_fraction >= 1 and not self.is_of_2020:
            message = f"Megatron needs the warm-up of {job.warmup_steps} steps to end before step {job.decay_steps}."
            fixes = ({"warmup_steps": job.decay_steps // 10}, {"decay_steps": job.warmup_steps + 1})
            yield Problem(message, fixes, "warm-up", ("warmup_steps", "steps", "decay_steps"))
        if job.epochs:
            yield Problem("Megatron counts steps, and not --epochs. Give --tokens or --steps.", rule="script length")
        if isinstance(job.save_every, str):
            yield Problem("Megatron saves by steps, not by time.", ({"save_every": 1000},), "script saving")

    def _check_stages(self, job: Job) -> Iterator[Problem]:
        chunks = job.layout.chunks
        layers = job.layers if self.runs_on_backend else layers_to_split(job)
        if layers is None or layers % chunks == 0:
            return
        counted = f", which its flags make {layers}," if layers != job.layers else ""
        message = f"Megatron needs --layers {job.layers}{counted} to split evenly into the pipeline's {chunks} chunks."
        lacking = -job.layers % chunks
        if not self.runs_on_backend and 0 < lacking <= len(COUNTED_AS_LAYERS):
            message += f" They do with only {' '.join(COUNTED_AS_LAYERS[-lacking:])} after `--`."
        fixes: list[Fix] = [{"layers": job.layers + -layers % chunks}]
        fixes += [{"pp": pp} for pp in divisors(job.pp) if layers % (pp * job.interleave) == 0][-1:]
        yield Problem(message, tuple(fixes), "even stages", ("layers", "pp"))

    def _fixes_for_what_it_lacks(self, job: Job) -> Iterator[Fix]:
        if not self.runs_on_backend:
            yield from job.model_spec.fixes_for_megatron(job.mp)
            if job.experts and job.top_k == 1 and job.norm_top_k:
                yield {"norm_top_k": False}
            if job.zero > 1:
                yield {"zero": 1}
            if job.offload == "all":
                yield {"offload": "optimizer"}
            if job.offload != "none" and job.zero == 0:
                yield {"zero": 1}
        else:
            if job.backend != "deepspeed":
                yield {"backend": "deepspeed"}
            if job.cp > 1:
                yield {"cp": 1}
            if job.experts:
                yield {"experts": 0}
        if job.schedule == "wsd" and self.runs_on_backend:
            yield {"schedule": "linear"}
        if self.is_of_2020:
            if job.pp > 1:
                yield {"pp": 1}
            if job.sequence_parallel:
                yield {"sequence_parallel": False}
            if job.precision == "bf16":
                yield {"precision": "fp16"}
            if job.recompute == "selective":
                yield {"recompute": "full"}

    def paths_read(self, job: Job) -> list[str]:
        files = [split_weight(source)[0] for source in job.data]
        return [*super().paths_read(job), *(path for path in files if os.path.isfile(path))]

    def options_not_passed(self, job: Job) -> list[str]:
        names = list(options_reaching(Reach.TRAINER))
        if self.is_of_2020:
            return ["vocab", "betas", "eps", "min_lr", *names]
        return names

    def arguments(self, job: Job, versions: Mapping[str, str]) -> list[str]:
        # The user's arguments come last, so that they override ours.
        return [*megatron_arguments(job, self.style), *job.args]
