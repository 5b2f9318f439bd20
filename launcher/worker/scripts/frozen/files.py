"""Covers Python's calls that open, list, remove and rename files."""

import builtins
import contextlib
import functools
import io
import os
import tokenize
from collections.abc import Callable
from typing import Any

from .view import ProjectView, real_os_open

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class _Cover:
    """Stands in for a built-in function. Like that, it does not become a method when a class holds it."""

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self._call = function

    def take(self, cover: Callable[..., Any]) -> None:
        self._call = functools.partial(cover, self._call)

    def __call__(self, *given: Any, **named: Any) -> Any:
        return self._call(*given, **named)

    def __reduce__(self) -> Any:
        function = vars(self)["__wrapped__"]
        return getattr, (_Module(function.__module__.lstrip("_").replace("posix", "os")), function.__name__)


class _Module(str):
    def __reduce__(self) -> Any:
        return __import__, (str(self),)


@functools.cache
def reserve_covers() -> dict[str, _Cover]:
    """Put the stand-ins in place, still without effect. A library that is imported next may keep hold of them."""
    covers = {"io.open": _Cover(open), "open_code": _Cover(io.open_code)}
    vars(builtins)["open"] = vars(io)["open"] = vars(tokenize)["_builtin_open"] = covers["io.open"]
    vars(io)["open_code"] = covers["open_code"]
    for name in ("stat", "listdir", "open", "remove", "unlink", "rename", "replace"):
        function = getattr(os, name)
        covers[name] = vars(os)[name] = _Cover(function)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(covers[name])
    return covers


class FileCovers:
    def __init__(self, view: ProjectView) -> None:
        self._view = view

    def install(self) -> None:
        covers: dict[str, Callable[..., Any]] = {"io.open": self._open, "open_code": self._read, "open": self._open_low}
        covers |= {"stat": self._stat, "listdir": self._list, "remove": self._remove, "unlink": self._remove}
        for name, cover in (covers | {"rename": self._rename, "replace": self._rename}).items():
            reserve_covers()[name].take(cover)

    def _open(self, function: Any, file: Any, mode: Any = "r", *given: Any, **named: Any) -> Any:
        if isinstance(mode, str) and not set(mode).isdisjoint("wax+"):
            self._view.note_writing(file, keeps_content="w" not in mode)
        elif len(given) < 6 and not named.get("opener") and (copy := self._view.copy_of(file)):
            # With an opener, the file object keeps the name that was asked for.
            named["opener"] = lambda _, flags: real_os_open(copy, flags)
        return function(file, mode, *given, **named)

    def _open_low(self, function: Any, path: Any, flags: int, *given: Any, **named: Any) -> Any:
        if flags & _WRITING:
            self._view.note_writing(path, named.get("dir_fd"), keeps_content=not flags & os.O_TRUNC)
        elif named.get("dir_fd") is None and self._view.may_be_ours(path):
            path = self._view.copy_of(path) or path
        return function(path, flags, *given, **named)

    def _read(self, function: Any, path: Any) -> Any:
        return function(self._view.copy_of(path) or path)

    def _remove(self, function: Any, path: Any, *, dir_fd: int | None = None) -> None:
        was_there_for_us = dir_fd is None and self._view.copy_of(path, is_read=False)
        self._view.note_writing(path, dir_fd)
        with contextlib.suppress(FileNotFoundError) if was_there_for_us else contextlib.nullcontext():
            function(path, dir_fd=dir_fd)

    def _rename(self, function: Any, src: Any, dst: Any, **folders: Any) -> None:
        self._view.note_writing(src, folders.get("src_dir_fd"), keeps_content=True)
        self._view.note_writing(dst, folders.get("dst_dir_fd"))
        function(src, dst, **folders)

    def _stat(self, function: Any, path: Any, **named: Any) -> Any:
        if named.get("dir_fd") is not None or not self._view.may_be_ours(path):
            return function(path, **named)
        try:
            return function(self._view.copy_of(path, is_read=False) or path, **named)
        except FileNotFoundError:
            if self._view.removed_entries(name := self._view.name_of(path)):
                return function(f"{self._view.code.folder}/{name}")
            raise

    def _list(self, function: Any, path: Any = None) -> Any:
        if isinstance(path, int | bytes):
            return function(path)
        removed = self._view.removed_entries(self._view.name_of("." if path is None else path))
        try:
            return list(dict.fromkeys([*function(path), *removed]))
        except FileNotFoundError:
            if removed:
                return removed
            raise
