"""Lets `torch.save` and `torch.load` leave out the contents of weights."""

import functools
import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..pretend_gpu.ledger import Contents
from ..pretend_gpu.values import is_hollow

# A stream cannot be sparse, so it gets only the path of a file that is, under this key.
_POINTER = "gptlaunch rehearsal"
_MOST_READ_BYTES = 2**24
_MOST_MOVED_BYTES = 2**18


def install(scratch: str) -> None:
    for name, adapted in {"save": _sparse(torch.save, scratch), "load": _mapped(torch.load)}.items():
        for module in (torch, torch.serialization):
            setattr(module, name, adapted)


def _sparse(save: Callable[..., None], scratch: str) -> Callable[..., None]:
    @functools.wraps(save)
    def save_without_weights(obj: Any, f: Any, *given: Any, **named: Any) -> None:
        if not _holds_weights(obj):
            return save(obj, f, *given, **named)
        path = f
        if not isinstance(f, str | os.PathLike):
            handle, path = tempfile.mkstemp(dir=scratch)
            os.close(handle)
            save({_POINTER: path}, f)
        with torch.serialization.skip_data():
            return save(obj, path, *given, **named | {"_use_new_zipfile_serialization": True})

    return save_without_weights


def _holds_weights(item: Any) -> bool:
    if isinstance(item, Tensor):
        local = getattr(item, "_local_tensor", item)
        return type(local) is not Tensor or local.is_cuda or is_hollow(local)
    if isinstance(item, Mapping):
        return any(map(_holds_weights, item.values()))
    if isinstance(item, list | tuple):
        return any(map(_holds_weights, item))
    return isinstance(item, torch.nn.Module)


def _mapped(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_without_weights(f: Any, map_location: Any = None, *given: Any, **named: Any) -> Any:
        path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
        is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
        if path and is_file and os.path.getsize(path) > _MOST_READ_BYTES and zipfile.is_zipfile(path):
            return load(path, _moving_hollow(map_location), *given, **named | {"mmap": True})
        loaded = load(f, map_location, *given, **named)
        if isinstance(loaded, dict) and _POINTER in loaded:
            return load_without_weights(loaded[_POINTER], map_location, *given, **named)
        return loaded

    return load_without_weights


def _moving_hollow(map_location: Any) -> Any:
    """Return a `map_location` that takes whatever large storage goes to the GPU for weights, and copies nothing."""
    if str(map_location) in ("cpu", "meta") or callable(map_location):
        return map_location

    def move(storage: Any, saved_on: str) -> Any:
        target = map_location.get(saved_on, saved_on) if isinstance(map_location, Mapping) else map_location or saved_on
        if torch.device(target).type == "cuda" and storage.nbytes() > _MOST_MOVED_BYTES:
            storage.contents = Contents(0, False)
            storage.contents.is_hollow = True
        return storage.to(device=torch.device(target))

    return move
