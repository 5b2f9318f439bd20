"""Reads a user's YAML as plain data, within the limits of the other text files."""

from pathlib import Path
from typing import Any

import yaml

from launcher.job.sources import without_duplicates
from launcher.job.textfile import MAX_NESTING, read_text_file
from launcher.problems import Refusal


def read_yaml(path: Path, what: str) -> dict[str, Any]:
    text = read_text_file(path, what)

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            pairs = self.construct_pairs(node, deep=True)
            return without_duplicates([(str(key), value) for key, value in pairs], path)

    try:
        _check_structure(text, path)
        document = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(f"Line {line} of {path} is not plain YAML: {error.problem}. Fix that line.") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refusal(f"{path} is not plain YAML: {str(error).splitlines()[0][:200]}. Fix that value.") from None
    if not isinstance(document, dict) or not document:
        raise Refusal(f"{path} holds no settings. The {what} has one `key: value` on each line.")
    return document


def _check_structure(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        # A few lines of aliases can stand for gigabytes.
        if isinstance(event, yaml.AliasEvent):
            raise Refusal(f"Line {line} of {path} has the alias *{event.anchor}. Write its value out.")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise Refusal(f"Line {line} of {path} nests deeper than the limit of {MAX_NESTING} levels. Flatten it.")
