"""Fills a variant's values into its script's arguments, and gives it folders of its own there."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from launcher.job.settings import option_name

# Hydra's ${name} is not ours.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")
_OUTPUT = re.compile(r"(--)?((.*\.)?(output|out|save|log|logging|default_root)[-_]?(dir|folder|path)|hydra\.run\.dir)")
# These may be read as well as written.
_MAYBE_OUTPUT = re.compile(
    r"(--)?(.*\.)?(output|out|save|(output|out|log)[-_]file|(checkpoint|ckpt|results?|work|run)[-_]?dir)"
)
_OVERRIDE = re.compile(r"[+~]*[A-Za-z_][\w.]*=")


def names_in(arguments: Sequence[str]) -> set[str]:
    return {option_name(name) for word in arguments for name in _PLACEHOLDER.findall(word)}


def filled(arguments: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each {NAME} that has a value. All other braces stay."""
    return [_PLACEHOLDER.sub(lambda found: values.get(option_name(found[1]), found[0]), word) for word in arguments]


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets, so that a value may be a list such as [q,v]."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "[{(") - (letter in "]})")
        if letter == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values]


def short_values(values: Sequence[str]) -> dict[str, str]:
    """Return what to call each value. Paths and hub names go by their last part, if that tells them apart."""
    short = {value: os.path.basename(value.rstrip("/")) for value in values}
    return short if all(short.values()) and len(set(short.values())) == len(short) else {one: one for one in values}


def _settings_in(arguments: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the place, the name and the value of each `--name VALUE`, `--name=VALUE` and `name=VALUE`."""
    for place, (before, word) in enumerate(itertools.pairwise(("", *arguments))):
        if before.startswith("--") and "=" not in before and not (word.startswith("--") or _OVERRIDE.match(word)):
            yield place, before, word
        elif "=" in word:
            name, _, value = word.partition("=")
            yield place, name, value


def differing_names(all_arguments: Sequence[Sequence[str]]) -> set[str]:
    """Return the names of the arguments whose values are not the same in all of these."""
    tables = [{name: value for _, name, value in _settings_in(arguments)} for arguments in all_arguments]
    return {name for table in tables for name in table if any(table[name] != other.get(name) for other in tables)}


def output_folders(arguments: Sequence[str]) -> dict[int, str]:
    """Return the folders that the arguments have the script write into, by their places."""
    found = _settings_in(arguments)
    return {place: value for place, name, value in found if _OUTPUT.fullmatch(name) and "{out}" not in value}


def without_outputs(arguments: Sequence[str]) -> list[str]:
    places = output_folders(arguments)
    return [word for place, word in enumerate(arguments) if place not in places]


def with_subfolder(arguments: Sequence[str], places: Sequence[int], name: str) -> list[str]:
    """Put a folder of this name below each of these folders, or the name into that of a file."""

    def own(word: str) -> str:
        file = re.fullmatch(r"(.*[^/=.])(\.[A-Za-z]\w*)", word)
        return f"{file[1]}-{name}{file[2]}" if file else f"{word.rstrip('/')}/{name}"

    return [own(word) if place in places else word for place, word in enumerate(arguments)]


def doubtful_outputs(arguments: Sequence[str]) -> list[str]:
    """Return the names of the arguments that sound as if the script wrote there, and that all variants share."""
    found = _settings_in(arguments)
    return [name for _, name, value in found if _MAYBE_OUTPUT.fullmatch(name) and not names_in([value])]


def with_hydra_folder(arguments: Sequence[str], script: str) -> list[str]:
    """Name a folder for a script of Hydra's, which would call it by the second in which the script starts."""
    if any(word.startswith("hydra.run.dir=") for word in arguments) or not os.path.isfile(script):
        return list(arguments)
    with open(script, "rb") as file:
        uses_hydra = b"@hydra.main" in file.read(2**20)
    # Hydra takes its overrides only in one stretch, so ours goes beside the others.
    place = next((place for place, word in enumerate(arguments) if "=" in word and word[0] != "-"), len(arguments))
    return [*arguments[:place], *["hydra.run.dir='{out}/hydra'"] * uses_hydra, *arguments[place:]]
