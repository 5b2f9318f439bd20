"""Decides whether a followed trainer can resume from a checkpoint on other ranks, and with which batch."""

from collections.abc import Mapping
from typing import Any

from ...units import counted
from .seals import Seal


def obstacle_to_loading(seal: Seal, now: Mapping[str, Any]) -> str | None:
    """Return why the trainer cannot load the checkpoint, or None if it can.

    `now` has the `ranks`, and the `engine`, `zero` and `global_batch` if they are known.
    """
    then = seal.facts
    now = {**then, **now}
    saved = f"Step {seal.step} was saved by {then['engine']}"
    if (then["engine"] == "DeepSpeed") != (now["engine"] == "DeepSpeed"):
        return f"{saved}, and {now['engine']} cannot load its optimizer."
    if then["engine"] == "DeepSpeed" and _zero_layout(then["zero"]) != _zero_layout(now["zero"]):
        return f"{saved} at ZeRO {then['zero']}, and ZeRO {now['zero']} cannot load its optimizer."
    if then["ranks"] == now["ranks"]:
        return None
    saved += f" on {counted(then['ranks'], 'rank')}"
    if then.get("is_tied_by"):
        return f"{saved}, and cannot go on with {now['ranks']}: {then['is_tied_by']}."
    replicas, remainder = divmod(now["ranks"] * then["replicas"], then["ranks"])
    if now["global_batch"] and (remainder or now["global_batch"] % replicas):
        return (
            f"{saved}, and {now['ranks']} cannot share its global batch of {now['global_batch']} equally. "
            "Keep to a number that can, or choose another --global-batch."
        )
    return None


def _zero_layout(stage: int) -> int:
    """Return the same number for ZeRO stages that store the same, as stages 1 and 2 do."""
    return 1 if stage == 2 else stage


def continued_batch(then: Mapping[str, Any], batch: int, accum: int, replicas: int) -> tuple[int, int]:
    """Return the micro-batch and accumulation to resume with, for a script that asks for `batch` and `accum`.

    The global batch stays, unless the script now asks for another accumulation.
    """
    total = then.get("global_batch")
    if not total or accum != then["asked_accum"] or total % replicas:
        return batch, accum
    share = total // replicas
    batch = next(size for size in range(min(batch, share), 0, -1) if share % size == 0)
    return batch, share // batch
