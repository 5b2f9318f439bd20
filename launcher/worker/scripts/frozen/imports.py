"""Covers Python's finder and loader of source files."""

import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any

from ....store.code.saved import Standing
from .view import ProjectView


def cover_imports(view: ProjectView) -> None:
    get_data, path_stats, find_spec = SourceFileLoader.get_data, SourceFileLoader.path_stats, FileFinder.find_spec

    def get_saved_data(loader: Any, path: str) -> bytes:
        return get_data(loader, view.copy_of(path) or path)

    def stats_unless_edited(loader: Any, path: str) -> Any:
        # Without them, Python neither reads nor writes bytecode, which would be that of the edited file.
        if view.copy_of(path):
            raise FileNotFoundError(path)
        return path_stats(loader, path)

    def find_saved_spec(finder: Any, name: str, target: Any = None) -> ModuleSpec | None:
        found = find_spec(finder, name, target)
        last = name.rpartition(".")[2]
        if view.base_names.isdisjoint((last, f"{last}.py")):
            return found
        return _saved_spec(view, finder.path, name, found) or found

    def finder_for_removed(folder: str) -> FileFinder:
        if not view.removed_entries(view.name_of(folder)):
            raise ImportError(folder)
        return FileFinder(folder, (SourceFileLoader, SOURCE_SUFFIXES))

    sys.path_hooks.append(finder_for_removed)
    for owner, name, cover in (
        (SourceFileLoader, "get_data", get_saved_data),
        (SourceFileLoader, "path_stats", stats_unless_edited),
        (FileFinder, "find_spec", find_saved_spec),
    ):
        setattr(owner, name, cover)


def _saved_spec(view: ProjectView, folder: str, module: str, found: ModuleSpec | None) -> ModuleSpec | None:
    """Return the spec of a module that was copied, which may since have been removed or shadowed."""
    base = os.path.join(os.path.abspath(folder), module.rpartition(".")[2])
    if found and found.origin and not found.origin.endswith(".py"):
        return None
    for path in (f"{base}/__init__.py", f"{base}.py"):
        name = view.name_of(path)
        if name in view.code.files and view.code.standing(name) is not Standing.WRITTEN:
            return spec_from_file_location(module, path)
    if found is None and view.removed_entries(view.name_of(base)):
        namespace = ModuleSpec(module, None)
        namespace.submodule_search_locations = [base]
        return namespace
    return None
