"""Defines the Job: the values of all options, and what follows from them."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from launcher.job.declaration import Trait
from launcher.job.options import LAYOUT_OPTIONS, MODEL_OPTIONS, OPTIONS, JobOptions, options_with
from launcher.job.values import is_store_url, split_weight
from launcher.layout import Layout, shared_layout
from launcher.models import FAMILIES, options_of_other_families, shared_spec
from launcher.models.base import ModelSpec

# These modules of ours are launched as a --script is. Run folders store their names.
PROXY = "launcher.worker.proxy"
CALIBRATION = "launcher.worker.calibrate"
TASK = "launcher.worker.task"


class Job(JobOptions):
    def __init__(self, **values: Any) -> None:
        _require_options(values)
        vars(self).update({name: copy.copy(option.default) for name, option in OPTIONS.items()}, **values)

    @cached_property
    def model_spec(self) -> ModelSpec:
        shape = [getattr(self, name) for name in FAMILIES[self.arch].options]
        return shared_spec(self.arch, *shape)

    @cached_property
    def layout(self) -> Layout:
        sizes = self.nodes, self.gpus, self.mp, self.pp, self.interleave, self.shard_size
        return shared_layout(*sizes, self.sequence_parallel, self.cp, self.ep)

    @property
    def runs_users_script(self) -> bool:
        return self.script not in (None, PROXY, CALIBRATION, TASK)

    @property
    def world_size(self) -> int:
        return self.layout.world_size

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def micro_batch_tokens(self) -> int:
        """Return how many tokens of a micro-batch one context rank holds."""
        return self.batch * self.seq // self.cp

    @property
    def saves_checkpoints(self) -> bool:
        return self.save and not self.script

    @property
    def urls(self) -> list[str]:
        """Return the places in object storage that the job writes or reads."""
        sources = [split_weight(source)[0] for source in (*self.data, *self.val_data)]
        words = () if self.runs_users_script else self.args
        return [str(one) for one in (self.store, self.resume, self.init_from, *sources, *words) if is_store_url(one)]

    @property
    def starts_warm(self) -> bool:
        # A trial changes its libraries before they are imported.
        return self.warm_start and not self.is_trial

    @property
    def is_trial(self) -> bool:
        """Return whether the job is a script's trial under `smoke`."""
        return "GPTLAUNCH_SMOKE=1" in self.env

    @property
    def has_own_python(self) -> bool:
        """Return whether the ranks run another interpreter, with other packages and perhaps another syntax."""
        return bool(self.python or self.image)

    @property
    def widens_gradients(self) -> bool:
        return self.grad_dtype == "fp32" and self.precision != "fp32"

    @property
    def uses_tf32(self) -> bool:
        return self.tf32 and self.precision == "fp32" and self.device == "cuda"

    @property
    def logit_padding(self) -> int:
        """Return how many columns are added to the logits of an unsharded token table.

        A GPU falls back to slow kernels for a width such as GPT-2's 50,257.
        """
        if self.device == "cuda" and self.model_spec.vocab_rows(self.mp) % 8:
            return -self.model_spec.vocab % 64
        return 0

    @property
    def last_steady_step(self) -> int:
        """Return the last step before the cool-down of --schedule wsd."""
        return self.decay_steps - (self.cooldown_steps or 0)

    @property
    def flops_per_step(self) -> int:
        return self.global_batch * self.seq * self.model_spec.flops_per_token(self.seq)

    def changed(self, **changes: Any) -> "Job":
        """Return a copy with these changes. It is quick, since a search tries thousands of layouts."""
        _require_options(changes)
        changed = object.__new__(Job)
        values = vars(changed)
        values.update(vars(self), **changes)
        for cached, read in _CACHED_FROM.items():
            if not read.isdisjoint(changes):
                values.pop(cached, None)
        return changed

    def to_json(self) -> dict[str, Any]:
        left_out = options_of_other_families(self.arch)
        options = {name: getattr(self, name) for name in OPTIONS if name not in left_out}
        for name in _STORED_ONLY_IF_SET:
            if options[name] == OPTIONS[name].default:
                del options[name]
        if self.experts:
            options |= {"router_loss": self.router_loss, "norm_top_k": self.norm_top_k}
            options["active_parameters"] = self.model_spec.active_parameters
        return options | {"dp": self.dp, "world_size": self.world_size, "parameters": self.model_spec.parameters}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Job":
        """Restore a job that was already resolved. Options added since it was saved take their defaults."""
        known: dict[str, Any] = {name: saved[name] for name in OPTIONS if name in saved}
        known.update({name: tuple(value) for name, value in known.items() if isinstance(value, list)})
        return cls(**known)


def _require_options(values: Mapping[str, Any]) -> None:
    if not values.keys() <= OPTIONS.keys():
        raise TypeError(f"A job has no option {', '.join(values.keys() - OPTIONS.keys())}.")


# A job works these out once, and again only if one of their options changes.
_CACHED_FROM = {"model_spec": frozenset(MODEL_OPTIONS), "layout": frozenset(LAYOUT_OPTIONS)}
_STORED_ONLY_IF_SET = options_with(Trait.SPARSE)
# `to_json` adds these to the options.
COMPUTED = ("dp", "world_size", "parameters", "active_parameters")
