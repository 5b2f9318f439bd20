"""Settles global_batch = batch x accum x dp from whichever of the three were set."""

from typing import NamedTuple

from launcher.backends import backend_named
from launcher.divisibility import divisors, multiples_around
from launcher.job.settings import Settings
from launcher.problems import Fix, Problem

_READS = ("batch", "accum", "global_batch", "gpus", "nodes", "mp", "pp", "cp")


class Batch(NamedTuple):
    batch: int
    accum: int
    global_batch: int
    problem: Problem | None = None
    warning: str | None = None


def settle_batch(settings: Settings, dp: int) -> Batch:
    batch, accum, total = settings["batch"], settings["accum"], settings["global_batch"]
    # A preset's or a saved job's micro-batch suited its own layout; it gives way like a default.
    batch_is_fixed = settings.origin("batch") in ("file", "config", "flags")
    if settings.origin("batch") == "flags" and settings.origin("global_batch") == "config" and batch * dp > total:
        # The callers of ds_gpt2_test.sh rely on this: its trainer took -b and never checked the config's figure.
        warning = (
            f"--batch {batch} x dp {dp} exceeds the train_batch_size of {total} in "
            f"{settings.setters['global_batch'].label}. --batch wins, and the global batch is {batch * accum * dp}."
        )
        return Batch(batch, accum, batch * accum * dp, warning=warning)
    if "global_batch" not in settings:
        if "accum" in settings or _suits(settings, accum):
            return Batch(batch, accum, batch * accum * dp)
        return _fill_pipeline(settings, dp, batch_is_fixed)
    if "accum" not in settings:
        return _find_accum(settings, dp, batch_is_fixed)
    if not batch_is_fixed:
        if total % (accum * dp):
            return _uneven(settings, f"--accum {accum} x dp {dp}", accum * dp, [])
        return Batch(total // (accum * dp), accum, total)
    product = batch * accum * dp
    if product == total:
        return Batch(batch, accum, total)
    if settings.origin("global_batch") in ("preset", "saved"):
        label = settings.setters["global_batch"].label
        warning = (
            f"--batch {batch} x --accum {accum} x dp {dp} makes the global batch {product}, not {label}'s {total}."
        )
        return Batch(batch, accum, product, warning=warning)
    fixes: list[Fix] = [{"global_batch": product}]
    if total % (batch * dp) == 0:
        fixes.append({"accum": total // (batch * dp)})
    message = (
        f"--batch {batch} x --accum {accum} x dp {dp} = {product}, but --global-batch is {total}{_whence(settings)}."
    )
    return Batch(batch, accum, total, Problem(message, tuple(fixes), "batch", _READS))


def _whence(settings: Settings) -> str:
    if settings.origin("global_batch") == "flags":
        return ""
    return f" (from {settings.setters['global_batch'].label})"


def _suits(settings: Settings, accum: int) -> bool:
    if settings["script"]:
        return True
    return backend_named(settings["backend"]).accum_suits_pipeline(settings["pp"], settings["interleave"], accum)


def _fill_pipeline(settings: Settings, dp: int, batch_is_fixed: bool) -> Batch:
    batch, stages = settings["batch"], settings["pp"]
    if not batch_is_fixed and batch % stages == 0:
        # Splitting the default batch keeps the global batch, and so the losses, the same on every backend.
        return Batch(batch // stages, stages, batch * dp)
    total = batch * stages * dp
    warning = f"This pipeline needs a micro-batch per stage, so --accum is {stages} and the global batch is {total}."
    return Batch(batch, stages, total, warning=warning)


def _find_accum(settings: Settings, dp: int, batch_is_fixed: bool) -> Batch:
    batch, total = settings["batch"], settings["global_batch"]
    sizes: list[int] = []
    if total % dp == 0:
        sizes = [size for size in reversed(divisors(total // dp)) if size <= batch]
    if batch_is_fixed and total % (batch * dp):
        return _uneven(settings, f"--batch {batch} x dp {dp}", batch * dp, [{"batch": size} for size in sizes[:1]])
    if not sizes:
        return _uneven(settings, f"dp {dp}", dp, [])
    if not batch_is_fixed:
        batch = next((size for size in sizes if _suits(settings, total // dp // size)), sizes[0])
    return Batch(batch, total // (batch * dp), total)


def _uneven(settings: Settings, factors: str, unit: int, other_fixes: list[Fix]) -> Batch:
    total = settings["global_batch"]
    product = f" = {unit}" if " x " in factors else ""
    message = (
        f"--global-batch {total}{_whence(settings)} is not a multiple of {factors}{product}: "
        f"it is {total / unit:.2f} x {unit}."
    )
    fixes = [*({"global_batch": multiple} for multiple in multiples_around(total, unit)), *other_fixes]
    return Batch(settings["batch"], settings["accum"], total, Problem(message, tuple(fixes), "batch", _READS))
