"""Has Python read the run's copy of any file of the project that was edited after the launch.

Every path stays the user's own, so `__file__`, editable installs and outputs are as they would be without gptlaunch.
"""

import builtins
import contextlib
import functools
import io
import os
import re
import subprocess
import sys
import time
import tokenize
from collections.abc import Callable
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...store.code.saved import SavedCode, Standing, is_source, stamp_of
from .children import with_our_site

if TYPE_CHECKING:
    from .link import Link

# This holds the run's folder, for the Python processes that the script starts.
VARIABLE = "GPTLAUNCH_CODE"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MOST_WARNINGS = 10
_NEVER_CODE = re.compile(r"\.pyc$|-packages/")
_RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    "runpy.run_path(os.path.abspath(sys.argv[0]), run_name='__main__')"
)
_real_open, _real_os_open, _real_stat, _real_listdir = open, os.open, os.stat, os.listdir


class _Cover:
    """Stands in for a built-in function. Like that, it does not become a method when a class holds it."""

    def __init__(self, function: Any, cover: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._call = functools.partial(cover, function)

    def __call__(self, *given: Any, **named: Any) -> Any:
        return self._call(*given, **named)

    def __reduce__(self) -> Any:
        function = vars(self)["__wrapped__"]
        return getattr, (_Module(function.__module__.lstrip("_").replace("posix", "os")), function.__name__)


class _Module(str):
    def __reduce__(self) -> Any:
        return __import__, (str(self),)


class FrozenProject:
    def __init__(self, code: SavedCode, warn: Callable[[str], None], *, was_checked: bool) -> None:
        """Take `was_checked`, which says that the launch has already named the files that were edited by then."""
        self._code, self._warn = code, warn
        self._prefix = code.root.rstrip("/") + "/"
        self._named_until_ns = time.time_ns() if was_checked else 0
        self._warned: set[str] = set()
        self._links = {os.path.basename(name) for name in code.document["links"]}
        # This has the entries of each folder that holds code, which is there for the run even if it is removed.
        self._folders: dict[str, set[str]] = {}
        for name in code.files:
            if is_source(name) and (not name.endswith(".json") or os.path.dirname(name) in self._folders):
                self._add_to_folders(name)
        self._base_names = {*map(os.path.basename, (*code.files, *self._folders)), *self._links}

    def _add_to_folders(self, name: str) -> None:
        while name:
            name, _, entry = name.rpartition("/")
            self._folders.setdefault(name, set()).add(entry)

    def install(self) -> None:
        self._code.note_beginning()
        opening = _Cover(_real_open, self._open)
        vars(builtins)["open"] = vars(io)["open"] = vars(tokenize)["_builtin_open"] = opening
        vars(io)["open_code"] = _Cover(io.open_code, self._read)
        covers: dict[str, Callable[..., Any]] = {"stat": self._stat, "listdir": self._list, "open": self._open_low}
        covers |= {"remove": self._remove, "unlink": self._remove, "rename": self._rename, "replace": self._rename}
        for name, cover in covers.items():
            function = getattr(os, name)
            setattr(os, name, _Cover(function, cover))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if function in able:
                    able.add(getattr(os, name))
        self._cover_imports()
        _reach_children_with_own_paths()

    def run_saved_script(self) -> None:
        """Start again with `runpy` if this process's script was edited, since Python reads that file in native code."""
        script = sys.argv[0]
        if script in ("-c", "-m", "") or not self._copy_of(script, is_read=False):
            return
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])

    def _name_of(self, path: Any, folder: int | None = None) -> str | None:
        """Return the name within the project of a path, which may be relative to an open folder."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        try:
            text = os.fsdecode(path)
            if folder is not None and not os.path.isabs(text):
                text = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), text)
            parent, base = os.path.split(os.path.join(os.getcwd(), text) if not os.path.isabs(text) else text)
            if base in self._links or base in ("", ".", ".."):
                real = os.path.realpath(os.path.join(parent, base))
            else:
                real = os.path.join(_real_folder(parent), base)
        except (OSError, ValueError, TypeError):
            return None
        return real[len(self._prefix) :] if f"{real}/".startswith(self._prefix) else None

    def _may_be_ours(self, path: Any) -> bool:
        """Return False for most paths outside the project, without a system call."""
        if isinstance(path, str):
            return path.rstrip("/").rpartition("/")[2] in self._base_names
        return isinstance(path, bytes | os.PathLike) and self._may_be_ours(os.fsdecode(path))

    def _copy_of(self, path: Any, *, is_read: bool = True) -> str | None:
        """Return the path of the file's copy, if the run has to read that."""
        name = self._name_of(path) if is_read or self._may_be_ours(path) else None
        if name is None:
            return None
        if name not in self._code.files:
            if is_read:
                self._warn_if_changed_outside(name)
            return None
        standing = self._code.standing(name, _real_stat)
        if is_read and standing is Standing.IN_DOUBT:
            self._warn_once(name, "has changed since the run began. The run may have written it, and reads it as it is")
        elif is_read and name.endswith(".json"):
            _touch(self._code.read_mark_of(name))
        if standing is not Standing.EDITED:
            return None
        if is_read and self._time_of(name) > self._named_until_ns:
            self._warn_once(name, "has changed since the launch. The run reads the copy that was made then")
        return f"{self._code.folder}/{name}"

    def _time_of(self, name: str) -> int:
        stamp = stamp_of(self._prefix + name, _real_stat)
        return stamp[1] if stamp else 1

    def _warn_if_changed_outside(self, name: str) -> None:
        if _NEVER_CODE.search(name):
            return
        changed_ns = self._time_of(name)
        # Anything but code that is newer than the run may be the run's own output.
        is_own = changed_ns >= self._code.began_ns and not name.endswith(".py")
        is_known = self._prefix + name in self._code.watched and changed_ns < self._named_until_ns
        if changed_ns <= self._code.document["copied_at_ns"] or is_own or is_known:
            return
        if not Path(self._prefix, name).is_relative_to(os.path.realpath(self._code.run)):
            self._warn_once(name, "has changed since the launch, and is not in the run's copy. It is read as it is now")

    def _warn_once(self, name: str, news: str) -> None:
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            self._warn(f"{self._prefix}{name} {news}.")

    def _note_writing(self, path: Any, folder: int | None = None, *, keeps_content: bool = False) -> None:
        name = self._name_of(path, folder) if self._may_be_ours(path) else None
        if name is None:
            return
        names = [name] if name in self._code.files else []
        if name in self._folders:
            names = [inner for inner in self._code.files if inner.startswith(f"{name}/")]
        for written in names:
            if keeps_content and self._code.standing(written, _real_stat) is Standing.EDITED:
                self._warn_once(written, "has changed since the launch, and the script alters or moves it as it is now")
            _touch(self._code.mark_of(written))

    def _open(self, function: Any, file: Any, mode: Any = "r", *given: Any, **named: Any) -> Any:
        if isinstance(mode, str) and not set(mode).isdisjoint("wax+"):
            self._note_writing(file, keeps_content="w" not in mode)
        elif len(given) < 6 and not named.get("opener") and (copy := self._copy_of(file)):
            # With an opener, the file object keeps the name that was asked for.
            named["opener"] = lambda _, flags: _real_os_open(copy, flags)
        return function(file, mode, *given, **named)

    def _open_low(self, function: Any, path: Any, flags: int, *given: Any, **named: Any) -> Any:
        if flags & _WRITING:
            self._note_writing(path, named.get("dir_fd"), keeps_content=not flags & os.O_TRUNC)
        elif named.get("dir_fd") is None and self._may_be_ours(path):
            path = self._copy_of(path) or path
        return function(path, flags, *given, **named)

    def _read(self, function: Any, path: Any) -> Any:
        return function(self._copy_of(path) or path)

    def _remove(self, function: Any, path: Any, *, dir_fd: int | None = None) -> None:
        was_there_for_us = dir_fd is None and self._copy_of(path, is_read=False)
        self._note_writing(path, dir_fd)
        with contextlib.suppress(FileNotFoundError) if was_there_for_us else contextlib.nullcontext():
            function(path, dir_fd=dir_fd)

    def _rename(self, function: Any, src: Any, dst: Any, **folders: Any) -> None:
        self._note_writing(src, folders.get("src_dir_fd"), keeps_content=True)
        self._note_writing(dst, folders.get("dst_dir_fd"))
        function(src, dst, **folders)

    def _stat(self, function: Any, path: Any, **named: Any) -> Any:
        if named.get("dir_fd") is not None or not self._may_be_ours(path):
            return function(path, **named)
        try:
            return function(self._copy_of(path, is_read=False) or path, **named)
        except FileNotFoundError:
            if self._removed_entries(name := self._name_of(path)):
                return function(f"{self._code.folder}/{name}")
            raise

    def _list(self, function: Any, path: Any = None) -> Any:
        if isinstance(path, int | bytes):
            return function(path)
        removed = self._removed_entries(self._name_of("." if path is None else path))
        try:
            return list(dict.fromkeys([*function(path), *removed]))
        except FileNotFoundError:
            if removed:
                return removed
            raise

    def _removed_entries(self, folder: str | None) -> list[str]:
        """Return what the folder had of the code when it was copied, and what someone has removed since."""
        if folder not in self._folders:
            return []
        try:
            gone = self._folders[folder].difference(_real_listdir(self._prefix + folder))
        except OSError:
            gone = self._folders[folder]
        return sorted(entry for entry in gone if self._is_served(os.path.join(folder, entry)))

    def _is_served(self, name: str) -> bool:
        if name in self._folders:
            return bool(self._removed_entries(name))
        return self._code.standing(name, _real_stat) is Standing.EDITED

    def _cover_imports(self) -> None:
        get_data, path_stats, find_spec = SourceFileLoader.get_data, SourceFileLoader.path_stats, FileFinder.find_spec

        def get_saved_data(loader: Any, path: str) -> bytes:
            return get_data(loader, self._copy_of(path) or path)

        def stats_unless_edited(loader: Any, path: str) -> Any:
            # Without them, Python neither reads nor writes bytecode, which would be that of the edited file.
            if self._copy_of(path):
                raise FileNotFoundError(path)
            return path_stats(loader, path)

        def find_saved_spec(finder: Any, name: str, target: Any = None) -> ModuleSpec | None:
            found = find_spec(finder, name, target)
            last = name.rpartition(".")[2]
            if self._base_names.isdisjoint((last, f"{last}.py")):
                return found
            return self._saved_spec(finder.path, name, found) or found

        def finder_for_removed(folder: str) -> FileFinder:
            if not self._removed_entries(self._name_of(folder)):
                raise ImportError(folder)
            return FileFinder(folder, (SourceFileLoader, SOURCE_SUFFIXES))

        sys.path_hooks.append(finder_for_removed)
        for owner, name, cover in (
            (SourceFileLoader, "get_data", get_saved_data),
            (SourceFileLoader, "path_stats", stats_unless_edited),
            (FileFinder, "find_spec", find_saved_spec),
        ):
            setattr(owner, name, cover)

    def _saved_spec(self, folder: str, module: str, found: ModuleSpec | None) -> ModuleSpec | None:
        """Return the spec of a module that was copied, which may since have been removed or shadowed."""
        base = os.path.join(os.path.abspath(folder), module.rpartition(".")[2])
        if found and found.origin and not found.origin.endswith(".py"):
            return None
        for path in (f"{base}/__init__.py", f"{base}.py"):
            name = self._name_of(path)
            if name in self._code.files and self._code.standing(name, _real_stat) is not Standing.WRITTEN:
                return spec_from_file_location(module, path)
        if found is None and self._removed_entries(self._name_of(base)):
            namespace = ModuleSpec(module, None)
            namespace.submodule_search_locations = [base]
            return namespace
        return None


def _touch(mark: Path) -> None:
    with contextlib.suppress(OSError):
        os.close(_real_os_open(mark, os.O_WRONLY | os.O_CREAT, 0o666))


def _reach_children_with_own_paths() -> None:
    """Keep our `sitecustomize` on the path of a child to which the script gives a PYTHONPATH of its own."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_site(process: Any, *given: Any, **named: Any) -> None:
        environment = named.get("env")
        if isinstance(environment, dict) and VARIABLE in environment:
            named["env"] = environment | {"PYTHONPATH": with_our_site(str(environment.get("PYTHONPATH", "")))}
        start(process, *given, **named)

    setattr(subprocess.Popen, "__init__", start_with_site)  # noqa: B010


@functools.lru_cache(maxsize=4096)
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def _print_on_first_rank(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"gptlaunch: {text}", file=sys.stderr)


def freeze_project(link: "Link") -> bool:
    """Serve the run's copy in a rank's process, and return whether there is one."""
    code, is_supervised = SavedCode.of(link.folder), "GPTLAUNCH_SUPERVISED" in os.environ
    if code is None:
        os.environ.pop(VARIABLE, None)
        return False
    warn = link.warn if is_supervised and link.is_first_rank else _print_on_first_rank
    FrozenProject(code, warn, was_checked=is_supervised).install()
    os.environ[VARIABLE] = str(link.folder)
    return True


def freeze_in_child() -> None:
    if code := SavedCode.of(Path(os.environ[VARIABLE])):
        project = FrozenProject(code, _print_on_first_rank, was_checked=True)
        project.install()
        project.run_saved_script()
