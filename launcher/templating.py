"""Fills the templates, and keeps users' text as text in the shell scripts among them."""

import json
import re
import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2


class FromShell(str):
    """Stands for a word that `launch.sh` works out as it runs. As a string, it is the value where that is known."""

    expression: str

    def __new__(cls, value: str, expression: str) -> "FromShell":
        word = super().__new__(cls, value)
        word.expression = expression
        return word


def variable(name: str, known: object) -> FromShell:
    value = f"${name}" if known is None else str(known)
    return FromShell(value, f'"${{{name}:?set it on each node}}"')


def in_run_folder(out: str, name: str) -> FromShell:
    """Return a path that `launch.sh` resolves from its own folder, so a copied run never writes to the original."""
    return FromShell(f"{out}/{name}", f'"$run/{name}"')


def shell_word(word: object) -> str:
    return word.expression if isinstance(word, FromShell) else shlex.quote(str(word))


def sbatch_word(word: object) -> str:
    """Quote a word for an #SBATCH line, which no shell reads, and which has its own quotes and backslashes."""
    text = re.sub(r"[\x00-\x1f\x7f]", "_", str(word))
    if re.fullmatch(r"[\w./:,@%+=-]+", text):
        return text
    escaped = re.sub(r'(["\\])', r"\\\1", text)
    return f'"{escaped}"'


def built_in_folder() -> Path:
    import launcher.templates

    return Path(launcher.templates.__file__).parent


def built_in_names() -> list[str]:
    """Return the names of the built-in templates that a user's own can replace."""
    return sorted(path.name for path in built_in_folder().glob("*.j2") if not path.name.startswith("report"))


def fill(name: str, /, **values: Any) -> str:
    return _built_in().get_template(f"{name}.j2").render(values)


@cache
def _built_in() -> "jinja2.Environment":
    # The ranks import this module too, and their interpreter need not have Jinja.
    import jinja2

    return new_environment(jinja2.Environment, jinja2.FileSystemLoader(built_in_folder()))


def new_environment(kind: type["jinja2.Environment"], loader: "jinja2.BaseLoader") -> "jinja2.Environment":
    import jinja2

    templates = kind(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters.update(shell=shell_word, sbatch=sbatch_word, tojson=_as_json, yaml=_as_yaml)
    return templates


def _as_yaml(value: Any) -> str:
    """Return the value as JSON that is also valid YAML, which takes no surrogate pairs or bare control characters."""
    text = json.dumps(value, allow_nan=False, default=str, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text)


def _as_json(value: Any) -> str:
    # Only an undefined value is not JSON, and as text it raises the error that names it.
    return json.dumps(value, allow_nan=False, default=str)
