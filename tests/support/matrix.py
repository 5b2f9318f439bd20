"""The combinations that the support table allows, and a small subset of them that holds every pair of settings."""

import itertools
import random
from functools import cache

from launcher.backends import BACKEND_NAMES, backend_named, backend_of
from launcher.job.spec import Job
from launcher.problems import as_flags
from launcher.rules.support import is_supported

AXES = [
    [{"backend": name} for name in BACKEND_NAMES],
    [{"zero": stage} for stage in range(4)],
    [{"precision": name} for name in ("bf16", "fp16", "fp32")],
    [{}, {"mp": 2}],
    [{}, {"pp": 2}, {"pp": 2, "interleave": 2}],
    # The frameworks take other paths for an axis of size 1.
    [{"dp": 1}, {"dp": 2}, {"dp": 4, "shard_size": 2}],
    [{"offload": name} for name in ("none", "optimizer", "all")],
    [{}, {"placement": "auto"}],
    [{"optimizer": name} for name in ("adamw", "adamw8bit")],
]
# No row of the table depends on these, so they are not multiplied out: each case draws a value,
# and the pairs hold each of them with every value of every other setting.
FREE_AXES = [
    [{}, {"recompute": "selective"}, {"ckpt_layers": 1}, {"ckpt_layers": 2}],
    [{}, {"sequence_parallel": True}],
    [{}, {"attention": "plain"}],
    [{}, {"grad_dtype": "narrow"}],
]
SPREADS = [{}, {"ep": 2}, {"cp": 2}, {"ep": 2, "cp": 2}]
FREE_CHOICES = list(itertools.product(*FREE_AXES))
# Eight of them that hold every pair of values of the free axes.
_COVERING = [
    (recompute, *(axis[bit ^ flip] for axis, bit in zip(FREE_AXES[1:], bits, strict=True)))
    for recompute, bits in zip(FREE_AXES[0], [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)], strict=True)
    for flip in (0, 1)
]


def settings_of(choices):
    values = {name: value for choice in choices for name, value in choice.items()}
    values["gpus"] = values.pop("dp") * values.get("mp", 1) * values.get("pp", 1) * values.get("cp", 1)
    if "mp" not in values:
        values.pop("sequence_parallel", None)
    if "grad_dtype" in values:
        values["grad_dtype"] = values["precision"]
    return values


def _is_allowed(values):
    dp = values["gpus"] // (values.get("mp", 1) * values.get("pp", 1))
    job = Job(**{"shard_size": dp, "grad_dtype": values["precision"], **values})
    # What replaces a setting has its own cases.
    return job.dp % job.ep == 0 and is_supported(job) and not backend_of(job).replacement(job)


@cache
def _allowed():
    return [choices for choices in itertools.product(*AXES) if _is_allowed(settings_of(choices))]


def every_case():
    turns = random.Random(0)
    return [as_flags(settings_of(choices + turns.choice(FREE_CHOICES))) for choices in _allowed()]


def _pairs(choices):
    values = settings_of(choices)
    labels = [(axis, str(choice)) for axis, choice in enumerate(choices) if set(choice) - {"dp"} <= set(values)]
    return frozenset(itertools.combinations(labels, 2))


def _covering(cases, pairs_of):
    """Greedy, backend by backend, so that each backend meets every pair that it allows. Fewer ranks are preferred."""
    chosen = []
    for backend in AXES[0]:
        candidates = [(choices, pairs_of(choices)) for choices in cases if choices[0] == backend]
        candidates.sort(key=lambda candidate: settings_of(candidate[0])["gpus"])
        missing = set().union(*(pairs for _, pairs in candidates))
        while missing:
            best, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
            chosen.append(as_flags(settings_of(best)))
            missing -= pairs
    return chosen


@cache
def pair_cases():
    return _covering([choices + free for choices in _allowed() for free in _COVERING], _pairs)


@cache
def _allowed_with_spreads():
    """Each with free choices of its own. Eight ranks are enough for every pair."""
    turns = random.Random(0)
    cases = [(*choices, *turns.choice(FREE_CHOICES), spread) for choices in _allowed() for spread in SPREADS]
    return [choices for choices in cases if settings_of(choices)["gpus"] <= 8 and _is_allowed(settings_of(choices))]


def _pairs_with_spread(choices):
    values = settings_of(choices)
    labels = [(axis, str(choice)) for axis, choice in enumerate(choices[:-1]) if set(choice) - {"dp"} <= set(values)]
    # Experts that every rank holds take other paths than those that are spread.
    spreads = [("ep", values.get("ep", 1)), *([("cp", values["cp"])] if "cp" in values else [])]
    return frozenset([*itertools.product(spreads, labels), tuple(spreads)])


@cache
def expert_and_context_pairs():
    """For a mixture of experts: --cp, and experts with and without --ep, each with every value of every setting."""
    return _covering(_allowed_with_spreads(), _pairs_with_spread)


def expert_and_context_sample():
    return [as_flags(settings_of(choices)) for choices in random.Random(0).sample(_allowed_with_spreads(), 120)]


def odd_cases():
    """Sizes that divide nothing evenly, and axes of size 1 that `AXES` leaves out, at each stage that allows them."""
    layouts = [
        {"dp": 3, "accum": 1},
        {"dp": 1, "mp": 3, "accum": 3, "sequence_parallel": True},
        {"dp": 1, "pp": 3, "accum": 3},
        {"dp": 1, "pp": 2, "accum": 1},
        {"dp": 1, "pp": 2, "interleave": 3, "accum": 6},
        {"dp": 3, "pp": 2, "accum": 2},
        {"dp": 3, "mp": 2, "accum": 3},
        {"dp": 2, "shard_size": 1, "accum": 9},
        {"dp": 6, "shard_size": 3, "accum": 3},
        {"dp": 1, "accum": 18},
    ]
    cases = []
    for backend, zero, layout in itertools.product(BACKEND_NAMES, range(4), layouts):
        values = settings_of([{"backend": backend, "zero": zero, "precision": "bf16"}, layout])
        fills_pipeline = backend_named(backend).accum_suits_pipeline(
            values.get("pp", 1), values.get("interleave", 1), values["accum"]
        )
        if _is_allowed(values) and fills_pipeline:
            cases.append(as_flags(values))
    return cases


def short(options):
    """For a test's id."""
    return "-".join(word.lstrip("-")[:5] for word in options.split() if word != "--backend")
