"""Decides which files a corpus is made of, and which files beside them are no part of it."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from launcher.data.names import is_pattern, is_prepared, listing, matches, part_named, parts_named, require_clear_parts
from launcher.data.numbering import describe_gaps, require_all_shards
from launcher.problems import Refusal
from launcher.units import counted

STANDARD_INPUT = Path("-")
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json", ".jsonlines"}
DELIMITED_SUFFIXES = {".csv", ".tsv"}
COLUMNAR_SUFFIXES = {".parquet", ".pq", ".arrow", ".feather"}
_RECORD_SUFFIXES = JSON_SUFFIXES | DELIMITED_SUFFIXES | COLUMNAR_SUFFIXES
_DATA_SUFFIXES = _RECORD_SUFFIXES | {".txt"}
_METADATA = re.compile(
    r"(readme|licen[cs]e|citation|notice)(\.(md|txt|rst|cff))?|(dataset_infos?|dataset_dict|state|metadata)\.json"
    r"|_success|_(common_)?metadata|(md5|sha256)sums(\.txt)?|.*\.(lock|crc|md5|sha256)",
    re.IGNORECASE,
)
_HELD_OUT = ("validation", "test")


def plain_suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|gzip|zst|zstd|xz|bz2)$", "", path.name.lower())).suffix


class CorpusFiles:
    def __init__(self, inputs: Sequence[Path]) -> None:
        self.paths: list[Path] = []
        self._hidden: list[Path] = []
        self._metadata: list[Path] = []
        self._held_out: list[Path] = []
        self._prepared: list[Path] = []
        if list(inputs).count(STANDARD_INPUT) > 1:
            raise Refusal("Standard input can be read only once. Give - once.")
        for path in (path for named in inputs for path in _expanded(named)):
            if path != STANDARD_INPUT and path.is_dir():
                self.paths += self._in_folder(path)
            else:
                self.paths += self._without_prepared([path])
        if self._prepared and not self.paths:
            raise Refusal(f"{self._prepared[0]} is what `prepare` writes. Give it to --data, or name the text.")
        if not self.paths:
            raise Refusal(f"There are no files with text in {', '.join(map(str, inputs))}. Name some.")

    def _without_prepared(self, files: Iterable[Path]) -> list[Path]:
        """Leave out the files that `prepare` wrote. They may lie beside their text, where a folder or * finds them."""
        kept = []
        for file in files:
            if is_prepared(file):
                self._prepared.append(file)
            else:
                kept.append(file)
        return kept

    def _in_folder(self, folder: Path) -> list[Path]:
        files = self._without_prepared(self._walk(folder, set()))
        suffixes = {plain_suffix(file) for file in files if not _METADATA.fullmatch(file.name)}
        if suffixes.isdisjoint(_RECORD_SUFFIXES):
            return files
        # It is a dataset's folder. Beside Parquet or Arrow, other kinds of file are its card's figures and scripts.
        is_columnar = not suffixes.isdisjoint(COLUMNAR_SUFFIXES)
        parts = {}
        for file in files:
            if _METADATA.fullmatch(file.name) or (is_columnar and plain_suffix(file) not in _DATA_SUFFIXES):
                self._metadata.append(file)
            else:
                parts[file] = part_named(str(file.relative_to(folder)))
        kept = list(parts)
        if "training" in parts.values():
            require_clear_parts(parts, "Name the files to read, and not their folder")
            self._held_out += [file for file, part in parts.items() if part in _HELD_OUT]
            kept = [file for file, part in parts.items() if part not in _HELD_OUT]
        _require_one_config(folder, {file: parts[file] for file in kept})
        require_all_shards(kept)
        return kept

    def _walk(self, path: Path, ancestors: set[Path]) -> Iterator[Path]:
        if not path.exists():
            raise Refusal(f"{path} is a broken link. Fix or remove it.")
        if not path.is_dir():
            yield path
        elif saved := _saved_to_disk(path):
            yield from saved
            self._metadata += sorted(set(path.iterdir()) - set(saved))
        elif path.resolve() not in ancestors:
            for name in sorted(os.listdir(path)):
                if name.startswith("."):
                    self._hidden.append(path / name)
                else:
                    yield from self._walk(path / name, ancestors | {path.resolve()})

    def warnings(self) -> Iterator[str]:
        if self._hidden:
            yield f"Left out {counted(len(self._hidden), 'hidden file')}, such as {self._hidden[0]}."
        if self._prepared:
            yield f"Left out {counted(len(self._prepared), 'file')} that `prepare` wrote, such as {self._prepared[0]}."
        if self._metadata:
            names = sorted({file.name for file in self._metadata})
            yield f"Left out what only comes with the dataset: {listing(names)}. Name such a file to have it read."
        if self._held_out:
            yield (
                f"Left out {counted(len(self._held_out), 'file')} of validation or test data, such as "
                f"{shlex.quote(str(self._held_out[0]))}. Prepare those by themselves, for --val-data."
            )
        yield from describe_gaps(self.paths)
        has_records = any(plain_suffix(path) in _RECORD_SUFFIXES for path in self.paths)
        strays = [path for path in self.paths if _METADATA.fullmatch(path.name) or path.suffix in (".md", ".py")]
        parts = parts_named(self.paths)
        if strays and (has_records or "training" in parts):
            yield f"{strays[0]} is read as text to train on. To leave it out, name only the data."
        if repeated := [path for path, times in Counter(map(os.path.abspath, self.paths)).items() if times > 1]:
            yield f"The inputs name {counted(len(repeated), 'file')} twice, such as {repeated[0]}. Both count."
        held_out = [path for path, part in zip(self.paths, parts, strict=True) if part in _HELD_OUT]
        # Among plain text, such as source code, a name with "test" says little by itself.
        is_named_only_so = any(path.stem.isalpha() and part_named(path.stem) for path in held_out)
        is_telling = has_records or "training" in parts or is_named_only_so
        if 0 < len(held_out) < len(self.paths) and is_telling:
            yield (
                f"Validation or test data is mixed with the rest: {listing(list(map(str, held_out)))}. "
                "To keep it out of training, name only the other files."
            )


def _require_one_config(folder: Path, parts: Mapping[Path, str | None]) -> None:
    """Refuse a download that holds one text in several languages or versions, each in a folder with its own splits."""
    card = folder / "README.md"
    has_configs = card.is_file() and len(set(re.findall(rb"config_name: *(\S+)", card.read_bytes()))) > 1
    homes = set()
    for file, part in parts.items():
        if has_configs or part == "training":
            names = file.relative_to(folder).parent.parts
            # Neither a split's own folder nor a partition, such as year=2020, makes a configuration.
            homes.add("/".join(takewhile(lambda name: not part_named(name) and "=" not in name, names)) or ".")
    if len(homes) > 1:
        raise Refusal(
            f"{folder} holds several configurations of a dataset: {listing(sorted(homes))}. Name the folder of the one "
            "that you want, or of each."
        )


def _expanded(path: Path) -> list[Path]:
    if path == STANDARD_INPUT or path.exists():
        return [path]
    if not is_pattern(path):
        raise Refusal(f"{path.absolute()} does not exist. Check the path, or download the dataset first.")
    found = matches(path)
    if "**" in path.parts:
        # Such a pattern matches the files in each folder too.
        found = [match for match in found if not match.is_dir()]
    if not found:
        raise Refusal(f"No file matches {path.absolute()}. Check the pattern.")
    return found


def _saved_to_disk(folder: Path) -> list[Path]:
    """Return the data files that `save_to_disk` listed, if any. Those of `map` and `filter` may lie beside them."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return []
    try:
        files = [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise Refusal(f"{state} is not as save_to_disk writes it. Copy it again, or name the Arrow files.") from None
    for file in files:
        if not file.is_file():
            raise Refusal(f"{file} is missing, and {state.name} lists it. Copy the dataset again.")
    return files
