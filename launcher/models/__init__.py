"""Describes each model family without torch: its tensors, its arithmetic, its rules and its names in other tools."""

from functools import lru_cache
from typing import Any

from launcher.models.base import ModelSpec
from launcher.models.gpt2 import Gpt2
from launcher.models.llama import Llama

FAMILIES: dict[str, type[ModelSpec]] = {family.family: family for family in (Gpt2, Llama)}


def options_of_other_families(family: str) -> dict[str, str]:
    """Map each option that this family lacks to a family that has it."""
    own = FAMILIES[family].options
    return {option: other.family for other in FAMILIES.values() for option in other.options if option not in own}


@lru_cache(maxsize=64)
def shared_spec(family: str, *shape: Any) -> ModelSpec:
    """Return the spec of this shape. Jobs of one shape share it, and with it all that it has worked out."""
    return FAMILIES[family](*shape)
