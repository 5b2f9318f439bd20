"""Renders a user's template in Jinja's sandbox."""

import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.job.textfile import MAX_BYTES, MAX_NESTING
from launcher.problems import Refusal
from launcher.templating import built_in_folder, new_environment

_BLOCKS = ("if", "for", "macro", "call", "filter", "block", "with")


def _environment(texts: Mapping[str, str]) -> jinja2.Environment:
    def own(name: str) -> tuple[str, str, None] | None:
        # The name doubles as the file name, so that the template's frames can be found in a traceback.
        return (texts[name], name, None) if name in texts else None

    loader = jinja2.ChoiceLoader([jinja2.FunctionLoader(own), jinja2.FileSystemLoader(built_in_folder())])
    return new_environment(ImmutableSandboxedEnvironment, loader)


def faults_of_syntax(texts: Mapping[str, str], folder: str) -> Iterator[str]:
    """Yield the templates' syntax errors. Unlike compiling, parsing evaluates nothing, and so is safe here."""
    templates = _environment(texts)
    for name, text in texts.items():
        try:
            _check_nesting(templates, text)
            templates.parse(text)
        except jinja2.TemplateSyntaxError as error:
            yield _describe(folder, name, error.lineno, str(error.message))
        except (RecursionError, ValueError):
            yield _describe(folder, name, None, "an expression is too long")


def _check_nesting(templates: jinja2.Environment, text: str) -> None:
    depth, previous = 0, ""
    for line, kind, word in templates.lex(text):
        if kind == "whitespace":
            continue
        if kind == "operator":
            depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        elif previous == "block_begin":
            depth += (word in _BLOCKS) - (word.startswith("end") and word[3:] in _BLOCKS)
        if depth > MAX_NESTING:
            raise jinja2.TemplateSyntaxError(f"it nests deeper than the limit of {MAX_NESTING} levels", line)
        previous = kind


def _describe(folder: str, name: str, line: int | None, fault: str) -> str:
    place = f", line {line}" if line else ""
    return f"In the template {os.path.join(folder, name)}{place}: {fault.rstrip('.')}. Fix it there."


def fill_in_sandbox(name: str, texts: Mapping[str, str], folder: str, values: Mapping[str, Any]) -> str:
    pieces, size = [], 0
    try:
        for piece in _environment(texts).get_template(name).generate(values):
            pieces.append(piece)
            size += len(piece)
            if size > MAX_BYTES:
                raise ValueError(f"it renders more than the limit of {MAX_BYTES // 1024} KiB")
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in texts]
        place = (frames[-1].filename, frames[-1].lineno) if frames else (name, None)
        raise Refusal(_describe(folder, *place, _explain(error))) from None
    return "".join(pieces)


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "it needs more memory than there is"
    if isinstance(error, RecursionError):
        return "it includes or calls itself without end"
    if isinstance(error, jinja2.TemplateNotFound):
        return f"there is no template {error.name} in that folder"
    if isinstance(error, jinja2.UndefinedError):
        unknown = str(error).replace("'dict object' has no attribute", "there is no value")
        return f"{unknown} (the manual's page on templates lists the values)"
    return str(error)[:300]
