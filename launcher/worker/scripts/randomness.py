"""Saves and restores a rank's random generators, in a form that `torch.load(weights_only=True)` accepts."""

import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def random_state(generators: Sequence[Any] = ()) -> dict[str, Any]:
    """Return the state of the global generators, and of `generators`, which are a data loader's own."""
    torch = sys.modules["torch"]
    state = {"python": random.getstate(), "cpu": torch.get_rng_state(), "own": [one.get_state() for one in generators]}
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any], generators: Sequence[Any] = ()) -> None:
    torch = sys.modules["torch"]
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"].cpu())
    for generator, own in zip(generators, state["own"], strict=False):
        generator.set_state(own.cpu())
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())
