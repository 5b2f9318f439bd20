"""Lets a changed rate or schedule take effect at a resume. A checkpoint would bring the old ones back."""

import copy
import inspect
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .marks import checksum
from .tensors import innermost

# The settings that the groups in a checkpoint of gptlaunch 0.3 still hold as the script gave them.
_UNTOUCHED = ("initial_lr", "betas", "eps", "weight_decay")
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


class Hyperparameters:
    """Holds the optimizer and schedule settings that the script gives. Create it before a checkpoint is loaded."""

    def __init__(self, optimizers: Iterable[Any], schedulers: Iterable[Any]) -> None:
        self._optimizers = list(optimizers)
        self._schedulers = [getattr(one, "scheduler", one) for one in schedulers if one is not None]
        self._given = [_settings_of(group) for group in self._groups()]
        self._states = [_state_of(scheduler) for scheduler in self._schedulers]
        schedules = [(type(one).__name__, _plain(vars(one))) for one in self._schedulers]
        # The round trip through JSON gives the form in which a seal holds them.
        self.summary = json.loads(json.dumps({"groups": self._given, "schedule": checksum(schedules)}))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in innermost(optimizer).param_groups]

    def as_settings(self, preferred: Mapping[str, Any]) -> dict[str, Any]:
        """Return one value for each setting. Where the groups differ, choose the preferred one if a group has it."""
        found = {name: [group[name] for group in self._given if name in group] for name in _UNTOUCHED[1:]}
        found["lr"] = [group.get("initial_lr", group.get("lr")) for group in self._given]
        for scheduler in self._schedulers:
            # DeepSpeed's schedules and the one-cycle schedule begin below their peak.
            found["lr"] = list(getattr(scheduler, "max_lrs", None) or getattr(scheduler, "org_lrs", found["lr"]))
        if peaks := [group["max_lr"] for group in self._given if "max_lr" in group]:
            found["lr"] = peaks
        settings = {}
        for name, values in found.items():
            if values := [tuple(value) if isinstance(value, list) else value for value in values if value is not None]:
                wanted = preferred.get(name)
                wanted = tuple(wanted) if isinstance(wanted, list) else wanted
                value = wanted if wanted in values else max(values)
                settings[name] = ",".join(map(str, value)) if isinstance(value, tuple) else value
        return settings

    def apply_changes(self, before: Mapping[str, Any] | None) -> None:
        """Apply the settings that the script has changed. Call this once the checkpoint is loaded.

        `before` is the summary that the checkpoint was saved with.
        """
        groups = self._groups()
        if before is None:
            loaded = json.loads(json.dumps([_settings_of(group) for group in groups]))
            before = {"groups": [{name: one[name] for name in _UNTOUCHED if name in one} for one in loaded]}
        has_new_rates = before.get("schedule", self.summary["schedule"]) != self.summary["schedule"]
        for group, given, now, then in zip(groups, self._given, self.summary["groups"], before["groups"], strict=False):
            for name in now.keys() & then.keys():
                if now[name] == then[name]:
                    continue
                has_new_rates |= name in _RATES
                # A schedule that follows the loss has lowered the rate by some factor, and that stays.
                is_scaled = name == "lr" and then[name] and not all(map(_follows_steps, self._schedulers))
                if is_scaled:
                    _set(group, name, float(group[name]) * now[name] / then[name])
                else:
                    _set(group, name, given[name])
        if has_new_rates:
            self._replay()
        if len(self._schedulers) == len(self._optimizers) == 1:
            scheduler = self._schedulers[0]
            # A LambdaLR's function is not in the checkpoint, and may have changed with the training's length.
            if type(scheduler).__name__ == "LambdaLR":
                for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False):
                    _set(group, "lr", base * factor(scheduler.last_epoch))

    def _replay(self) -> None:
        """Bring the schedules, as the script now gives them, to the step that they had reached."""
        if not all(map(_follows_steps, self._schedulers)):
            return
        for group, given in zip(self._groups(), self._given, strict=True):
            if self._schedulers:
                for name in given.keys() & set(_RATES):
                    _set(group, name, given[name])
        for scheduler, state in zip(self._schedulers, self._states, strict=True):
            if hasattr(scheduler, "last_batch_iteration"):
                scheduler.step(scheduler.last_batch_iteration)
                continue
            reached = scheduler.last_epoch
            scheduler.load_state_dict(copy.deepcopy(state))
            with warnings.catch_warnings(action="ignore"):
                for _ in range(reached - scheduler.last_epoch):
                    scheduler.step()


def _follows_steps(scheduler: Any) -> bool:
    has_count = hasattr(scheduler, "last_epoch") or hasattr(scheduler, "last_batch_iteration")
    return has_count and not {"metrics", "metric"} & inspect.signature(scheduler.step).parameters.keys()


def _state_of(scheduler: Any) -> Any:
    return copy.deepcopy(scheduler.state_dict()) if hasattr(scheduler, "last_epoch") else None


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if hasattr(group.get(name), "fill_"):
        group[name].fill_(float(value))
    else:
        group[name] = value


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: _plain(value) for name, value in group.items() if name not in ("params", "param_names")}
    return {name: value for name, value in settings.items() if value is not None and not isinstance(value, dict)}


def _plain(value: Any) -> Any:
    """Return the value with None for all that JSON cannot hold. A nested schedule becomes its attributes."""
    if isinstance(value, bool | int | float | str):
        return value
    if getattr(value, "ndim", None) == 0:
        return float(value)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return _plain(vars(value)) if hasattr(value, "last_epoch") else None
