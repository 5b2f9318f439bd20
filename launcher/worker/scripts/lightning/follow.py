"""Follows Lightning's Trainer through a callback."""

import functools
import importlib
import inspect
from typing import Any

from ...imports import Adaptation
from ..link import Guard, Link
from .callback import TITLE, LightningCallback

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# These call `fit` only to try something out.
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")


def adaptations(link: Link) -> dict[str, Adaptation]:
    def adapt_safely(package: str, module: Any) -> None:
        with Guard(link, f"gptlaunch cannot follow {TITLE}")():
            _follow_trainings(package, module, link)

    return {f"{package}.trainer.trainer": functools.partial(adapt_safely, package) for package in _PACKAGES}


def _follow_trainings(package: str, module: Any, link: Link) -> None:
    fit = module.Trainer.fit
    base = importlib.import_module(f"{package}.callbacks.callback").Callback
    callback_type = type("GptlaunchCallback", (LightningCallback, base), {})
    signature = inspect.signature(fit)

    @functools.wraps(fit)
    def followed_fit(trainer: Any, *given: Any, **named: Any) -> Any:
        callback = None
        with Guard(link, f"gptlaunch cannot follow {TITLE}", guards_resume=True)():
            if _can_follow(trainer, link):
                loader = signature.bind(trainer, *given, **named).arguments.get("train_dataloaders")
                callback = callback_type(trainer, link, getattr(loader, "dataset", None))
                callback.attach()
        with link.following(callback):
            return fit(trainer, *given, **named)

    module.Trainer.fit = followed_fit


def _can_follow(trainer: Any, link: Link) -> bool:
    if type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
        link.warn(f'{TITLE} spawns processes of its own, which gptlaunch cannot follow. Use strategy="ddp".')
        return False
    return not any(type(one).__name__ in _TUNERS and one._early_exit for one in trainer.callbacks)
