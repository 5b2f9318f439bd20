"""What each backend supports. This one table drives the refusals, the docs and the test matrix."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from launcher.job.problems import Fix, Problem, as_flags
from launcher.job.spec import Job

BACKENDS = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "colossalai": "ColossalAI"}


class Feature(NamedTuple):
    label: str
    options: tuple[str, ...]
    is_used: Callable[[Job], bool]
    # Settings that do without it, best first.
    instead: Callable[[Job], list[Fix]]


def _zero(label: str, *stages: int) -> Feature:
    others = [stage for stage in (1, 2, 3, 0) if stage not in stages]
    return Feature(label, ("zero",), lambda job: job.zero in stages, lambda _: [{"zero": stage} for stage in others])


def _setting(label: str, name: str, is_used: Callable[[Job], bool], *instead: object) -> Feature:
    return Feature(label, (name,), is_used, lambda _: [{name: value} for value in instead])


ZERO_0 = _zero("ZeRO 0", 0)
ZERO_1_2 = _zero("ZeRO 1 or 2", 1, 2)
ZERO_2_3 = _zero("ZeRO 2 or 3", 2, 3)
ZERO_3 = _zero("ZeRO 3", 3)
BELOW_ZERO_3 = _zero("ZeRO below 3", 0, 1, 2)
TENSOR = _setting("tensor parallelism", "mp", lambda job: job.mp > 1, 1)
PIPELINE = _setting("a pipeline", "pp", lambda job: job.pp > 1, 1)
INTERLEAVING = _setting("interleaving", "interleave", lambda job: job.interleave > 1, 1)
FP32 = _setting("fp32", "precision", lambda job: job.precision == "fp32", "bf16")
FP16 = _setting("fp16", "precision", lambda job: job.precision == "fp16", "bf16")
OFFLOAD = _setting("offload", "offload", lambda job: job.offload != "none", "none")
OFFLOAD_ALL = _setting("parameter offload", "offload", lambda job: job.offload == "all", "optimizer", "none")
AUTO_PLACEMENT = _setting("automatic placement", "placement", lambda job: job.placement == "auto", "static")
EIGHT_BIT = _setting("8-bit AdamW", "optimizer", lambda job: job.optimizer == "adamw8bit", "adamw")
COMPILING = _setting("compiling", "compile", lambda job: job.compile and not job.script, False)
HSDP = Feature("HSDP", ("shard_size",), lambda job: job.shard_size < job.dp, lambda job: [{"shard_size": job.dp}])
WIDE_GRADIENTS = Feature(
    "fp32 gradients for 16-bit weights",
    ("grad_dtype", "precision"),
    lambda job: job.grad_dtype == "fp32" and job.precision != "fp32",
    lambda job: [{"grad_dtype": job.precision}],
)


class Limit(NamedTuple):
    """`backend` cannot run a job that uses all of `features`."""

    backend: str
    features: tuple[Feature, ...]
    reason: str

    @property
    def combination(self) -> str:
        return " with ".join(feature.label for feature in self.features)


LIMITS = (
    Limit("deepspeed", (ZERO_2_3, PIPELINE), "its pipeline engine keeps whole gradients"),
    Limit("deepspeed", (INTERLEAVING,), "its pipeline engine has one chunk per stage"),
    Limit("deepspeed", (HSDP,), "its ZeRO shards over all data-parallel ranks"),
    Limit("deepspeed", (OFFLOAD, ZERO_0), "offload is part of ZeRO"),
    Limit("deepspeed", (OFFLOAD_ALL, BELOW_ZERO_3), "only sharded parameters can be offloaded"),
    Limit("deepspeed", (AUTO_PLACEMENT,), "that is a feature of ColossalAI's Gemini"),
    Limit("deepspeed", (WIDE_GRADIENTS, ZERO_0), "without ZeRO, gradients have the type of the weights"),
    Limit("deepspeed", (COMPILING, ZERO_3), "it gathers weights inside each layer, which cuts the blocks to pieces"),
    Limit("fsdp", (HSDP, ZERO_0), "stage 0 shards nothing"),
    Limit("fsdp", (AUTO_PLACEMENT,), "that is a feature of ColossalAI's Gemini"),
    Limit("colossalai", (ZERO_2_3, PIPELINE), "its pipeline keeps whole gradients"),
    Limit("colossalai", (ZERO_3, TENSOR), "Gemini leaves the other tensor ranks out of the gradient norm"),
    Limit("colossalai", (ZERO_3, FP32), "Gemini holds 16-bit weights"),
    Limit("colossalai", (COMPILING, ZERO_3), "the compiler cannot trace Gemini's parameters"),
    Limit("colossalai", (EIGHT_BIT, ZERO_3), "Gemini places fp32 optimizer state itself"),
    Limit("colossalai", (ZERO_1_2, FP32, TENSOR), "the hybrid plugin's ZeRO needs 16-bit weights"),
    Limit("colossalai", (ZERO_1_2, FP32, PIPELINE), "the hybrid plugin's ZeRO needs 16-bit weights"),
    Limit("colossalai", (HSDP,), "its ZeRO shards over all data-parallel ranks"),
    Limit("colossalai", (OFFLOAD, ZERO_0), "offload is part of ZeRO"),
    Limit("colossalai", (OFFLOAD_ALL, BELOW_ZERO_3), "only Gemini offloads parameters"),
    Limit("colossalai", (AUTO_PLACEMENT, BELOW_ZERO_3), "only Gemini places parameters"),
    Limit("colossalai", (AUTO_PLACEMENT, OFFLOAD), "automatic placement decides for itself what to offload"),
    Limit("colossalai", (WIDE_GRADIENTS,), "its gradients have the type of the weights"),
)

# Backends whose 1F1B scheduler cannot run with fewer micro-batches than stages.
NEEDS_FULL_PIPELINE = ("fsdp", "colossalai")


def limits_hit(job: Job) -> list[Limit]:
    return [
        limit
        for limit in LIMITS
        if limit.backend == job.backend and all(feature.is_used(job) for feature in limit.features)
    ]


def accum_suits_pipeline(backend: str, pp: int, interleave: int, accum: int) -> bool:
    if interleave > 1:
        return accum % pp == 0
    return accum >= pp or backend not in NEEDS_FULL_PIPELINE


def check_support(job: Job) -> Iterator[Problem]:
    for limit in limits_hit(job):
        asked = as_flags({feature.options[0]: getattr(job, feature.options[0]) for feature in limit.features})
        fixes = [fix for feature in limit.features for fix in feature.instead(job)]
        fixes += [{"backend": other} for other in BACKENDS if other != job.backend]
        if AUTO_PLACEMENT in limit.features and job.backend != "colossalai":
            fixes.append({"backend": "colossalai", "zero": 3})
        yield Problem(
            f"{BACKENDS[job.backend]} cannot run {limit.combination} ({asked}): {limit.reason}.",
            tuple(fixes),
            rule=f"support: {limit.combination}",
            reads=("backend", *(name for feature in limit.features for name in feature.options)),
        )
