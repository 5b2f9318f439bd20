"""What is known of each model family without torch: its tensors, its arithmetic, its rules and its foreign names."""

from functools import lru_cache

from launcher.models.base import ModelSpec
from launcher.models.gpt2 import Gpt2

FAMILIES: dict[str, type[ModelSpec]] = {family.family: family for family in (Gpt2,)}


@lru_cache(maxsize=64)
def shared_spec(family: str, *shape: int) -> ModelSpec:
    """Jobs of one shape share a spec, and with it all that the spec has worked out."""
    return FAMILIES[family](*shape)
