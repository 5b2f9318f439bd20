"""Reads a `--requirements` file, and has uv build the environment that it describes."""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launcher.hosts.built_once import Build, BuildError, build_once
from launcher.job.sources import parse_toml
from launcher.job.textfile import read_small_file, read_text_file
from launcher.problems import Refusal
from launcher.store.homes import data_home

MOST_BYTES = 16 * 2**20
MOST_FILES = 100
_LOWEST_PYTHON = ">=3.11"
_INCLUDED = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]?\s*(\S+)")
_EDITABLE = re.compile(r"(?:-e|--editable)[ =]?\s*(?:file:(?://)?)?([^\s\[#]+)")
_LOCAL = re.compile(r"(?:[\w.\[\],-]+\s*@\s*)?(?:file:(?://)?)?([^-#\s\[;][^\s\[;#]*)")
_LIST_NAME = re.compile(r"\w[\w./-]*\.(?:txt|in)\b")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[ =]?\s*[^/\s][^:]*$")


class Environment(NamedTuple):
    file: Path
    # uv runs here.
    root: Path
    folder: Path
    # These are the files that describe it, with `file` first.
    read: tuple[Path, ...]
    python_request: str
    # These are uv's arguments.
    install: tuple[str, ...]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def build(self, say: Callable[[str], None]) -> None:
        def fill(build: Build) -> None:
            from uv import find_uv_bin

            say(f"Building the environment of {self.file} with uv. That is done once.")
            uv, place = find_uv_bin(), str(build.folder)
            env = {"VIRTUAL_ENV": place, "UV_PROJECT_ENVIRONMENT": place, "UV_PYTHON": f"{place}/bin/python"}
            build.run([uv, "venv", "--quiet", "--no-project", "--python", self.python_request, place], {}, self.root)
            build.run([uv, *self.install, "--compile-bytecode"], env, self.root)

        try:
            build_once(self.folder, fill, say)
        except BuildError as error:
            raise Refusal(f"uv could not build the environment of {self.file}. It says:\n{error}") from None
        except OSError as error:
            raise Refusal(
                f"Cannot build an environment in {self.folder.parent}: {error.strerror}. Set GPTLAUNCH_HOME to a "
                "folder with room, which all nodes share."
            ) from None


class _Reader:
    """Collects all that decides what an environment holds."""

    def __init__(self) -> None:
        self.texts: dict[Path, str] = {}
        self.facts: list[object] = [platform.machine()]

    def text(self, file: Path) -> str:
        if len(self.texts) >= MOST_FILES:
            raise Refusal(f"--requirements reads more than {MOST_FILES} files, such as {file}. Join some of them.")
        read = read_small_file if file.suffix == ".toml" else read_text_file
        self.texts[file] = read(file, "requirements file", MOST_BYTES)
        return self.texts[file]

    def note_local(self, path: Path, file: Path, *, is_editable: bool, remedy: str) -> None:
        if path.is_file():
            with path.open("rb") as archive:
                self.facts.append(hashlib.file_digest(archive, "sha256").hexdigest())
            self.texts.setdefault(path, "")
        elif path.is_dir() and not is_editable:
            raise Refusal(f"{file} installs a copy of the folder {path}, which would miss your later edits. {remedy}")
        elif path.is_dir():
            self.note_editable(path)

    def note_editable(self, folder: Path) -> None:
        self.facts.append(os.path.realpath(folder))
        files = filter(Path.is_file, (folder / name for name in ("pyproject.toml", "setup.py", "setup.cfg")))
        text = "".join(self.texts.get(file) or self.text(file) for file in files)
        # A build may read its dependencies from lists.
        lists = {folder / name for name in _LIST_NAME.findall(text)}
        if "requirements" in text:
            lists |= {*folder.glob("*requirements*.txt"), *folder.glob("requirements/*.txt")}
        for file in sorted(filter(os.path.isfile, lists - self.texts.keys())):
            self.note_local(file, file, is_editable=False, remedy="")

    def read_list(self, file: Path, root: Path) -> None:
        for line in map(str.strip, self.text(file).splitlines()):
            if found := _INCLUDED.match(line):
                inner = Path(os.path.normpath(file.parent / found[1]))
                if "://" not in found[1] and inner not in self.texts:
                    self.read_list(inner, root)
            elif found := _EDITABLE.match(line):
                self.note_local(root / found[1], file, is_editable=True, remedy="")
            elif _FIND_LINKS.match(line):
                self.facts.append(str(root))
            elif (found := _LOCAL.match(line)) and re.search(r"^\.|/|\.(whl|zip|gz)$", found[1]):
                self.note_local(root / found[1], file, is_editable=False, remedy="Write -e before it.")

    def read_project(self, file: Path) -> dict[str, Any]:
        document = parse_toml(self.text(file), file)
        if not isinstance(document.get("project"), dict):
            raise Refusal(f"{file} has no [project] table for uv to read. Export a requirements.txt, and name that.")
        for source in _tables_in(document.get("tool", {})):
            if isinstance(source.get("path"), str) and source.keys() <= {"path", "editable", "marker", "package"}:
                remedy = "Give it editable = true."
                self.note_local(
                    file.parent / source["path"], file, is_editable=bool(source.get("editable")), remedy=remedy
                )
        return document


def _tables_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _tables_in(inner)


def read_environment(file: Path, workdir: Path) -> Environment:
    reader, root, required = _Reader(), file.parent, ""
    install: tuple[str, ...]
    if file.name in ("uv.lock", "pyproject.toml"):
        has_editables = "editable = " in reader.text(file)
        project = reader.read_project(root / "pyproject.toml")
        required = str(project["project"].get("requires-python", ""))
        is_package = "build-system" in project
        if is_package or has_editables:
            reader.note_editable(root)
        install = (
            ("pip", "install", "--editable", ".") if is_package else ("pip", "install", "--requirements", file.name)
        )
        if file.name == "uv.lock":
            install = ("sync", "--frozen")
    elif file.suffix in (".txt", ".in"):
        # As for pip, a list's own paths count from the working folder, except those of other lists.
        root = workdir
        reader.read_list(file, root)
        install = ("pip", "install", "--requirements", str(file))
    else:
        raise Refusal(f"--requirements takes a requirements.txt, a pyproject.toml or a uv.lock, and not {file.name}.")
    if (root / "uv.toml").is_file():
        reader.text(root / "uv.toml")
    request = _python_request(reader, file.parent if (file.parent / ".python-version").is_file() else root, required)
    key = hashlib.sha256(json.dumps([*reader.texts.values(), reader.facts, install[0]]).encode()).hexdigest()[:16]
    return Environment(file, root, data_home() / "environments" / key, tuple(reader.texts), request, install)


def _python_request(reader: _Reader, root: Path, required: str) -> str:
    """Return the Python that the project pins, or else gptlaunch's own if that suits it, since the nodes have that."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    if (root / ".python-version").is_file():
        lines = map(str.strip, reader.text(root / ".python-version").splitlines())
        if pinned := next((line for line in lines if line and line[0] != "#"), None):
            return pinned
    try:
        suitable = SpecifierSet(f"{_LOWEST_PYTHON},{required}")
    except InvalidSpecifier:
        raise Refusal(f'requires-python in {root / "pyproject.toml"} must be a range such as ">=3.11".') from None
    return os.path.realpath(sys.executable) if platform.python_version() in suitable else str(suitable)
