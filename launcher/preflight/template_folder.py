"""Reads the folder of `--templates`."""

import json
from collections.abc import Iterator
from pathlib import Path

from launcher.job.sandbox import faults_of_syntax
from launcher.job.textfile import read_text_file
from launcher.problems import Refusal
from launcher.store.run.folder import OWN_NAMES, rendered_files
from launcher.templating import built_in_names

# The templates are stored in job.json, which has a size limit of its own.
MOST_BYTES = 96 * 1024
MOST_FILES = 32


def read_template_folder(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Return the templates' texts by file name, and warnings about the files that were skipped."""
    try:
        # Editors and archivers leave hidden copies.
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "#")))
    except OSError as error:
        raise Refusal(f"Cannot read the folder of --templates, {folder}: {error.strerror}. Check the path.") from None
    paths = [path for path in entries if path.suffix == ".j2"]
    if not 0 < len(paths) <= MOST_FILES:
        raise Refusal(
            f"{folder} holds {len(paths)} files that end in .j2, and --templates takes 1 to {MOST_FILES}. "
            "`gptlaunch templates --out FOLDER` writes some to start from."
        )
    if faults := list(_faults_of_names(paths)):
        raise Refusal(*faults)
    texts = {path.name: read_text_file(path, "template", MOST_BYTES) for path in paths}
    if len(json.dumps(texts)) > MOST_BYTES:
        raise Refusal(f"The templates in {folder} exceed the limit of {MOST_BYTES // 1024} KiB in all. Remove some.")
    if faults := list(faults_of_syntax(texts, str(folder))):
        raise Refusal(*faults)
    return texts, list(_passed_over(entries))


def _faults_of_names(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        if not path.is_file():
            yield f"The template {path} is not a file. Remove it."
        elif path.name == "report.html.j2":
            yield f"{path} would not change `gptlaunch report`, which has its own page. Remove or rename it."
        elif path.name not in built_in_names() and (
            path.stem.lower() in (*OWN_NAMES, *rendered_files()) or not path.name.isprintable()
        ):
            yield f"{path} would be rendered as {path.stem}, a name that a run folder cannot spare. Rename it."


def _passed_over(entries: list[Path]) -> Iterator[str]:
    for path in entries:
        if path.is_dir() and any(path.glob("*.j2")):
            yield f"The templates in {path} are not used: --templates reads no subfolders."
        elif path.suffix != ".j2" and path.name.lower().startswith(rendered_files()):
            yield f"{path} is not used: a template's name ends in .j2."
