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
    """A word that `launch.sh` works out as it runs. It reads as its value where that is known in advance."""

    expression: str

    def __new__(cls, value: str, expression: str) -> "FromShell":
        word = super().__new__(cls, value)
        word.expression = expression
        return word


def variable(name: str, known: object) -> FromShell:
    value = f"${name}" if known is None else str(known)
    return FromShell(value, f'"${{{name}:?set it on each node}}"')


def in_run_folder(out: str, name: str) -> FromShell:
    """Follows the script, so that a copied run folder never writes to the original."""
    return FromShell(f"{out}/{name}", f'"$run/{name}"')


def shell_word(word: str) -> str:
    return word.expression if isinstance(word, FromShell) else shlex.quote(word)


def sbatch_word(text: str) -> str:
    """#SBATCH lines are not read by a shell, but have quotes and backslashes of their own."""
    text = re.sub(r"[\x00-\x1f\x7f]", "_", text)
    if re.fullmatch(r"[\w./:,@%+=-]+", text):
        return text
    escaped = re.sub(r'(["\\])', r"\\\1", text)
    return f'"{escaped}"'


def fill(name: str, /, **values: Any) -> str:
    return _templates().get_template(f"{name}.j2").render(values)


@cache
def _templates() -> "jinja2.Environment":
    # The ranks import this module too, and their interpreter need not have Jinja.
    import jinja2

    import launcher.templates

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(launcher.templates.__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        shell=shell_word, sbatch=sbatch_word, tojson=lambda value: json.dumps(value, allow_nan=False)
    )
    return templates
