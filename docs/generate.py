"""Rewrites the parts of the docs that come from declarations in the code. `make docs` runs it, and a test checks it."""

import inspect
import re
from itertools import groupby
from pathlib import Path

import click

from launcher.backends import all_backends
from launcher.cli.main import COMMANDS, gptlaunch
from launcher.cli.options.job_help import JobFlag
from launcher.job.declaration import describe_default
from launcher.job.options import OPTIONS, WITHOUT_FLAG
from launcher.job.other_names import TABLE
from launcher.problems import as_flags, flag

_CLICKS_RANGE = re.compile(r" +\[\S*x[<>]=\d+\]$")


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def options() -> str:
    sections = []
    flagged = [(name, option) for name, option in OPTIONS.items() if name not in WITHOUT_FLAG]
    for title, members in groupby(flagged, lambda item: item[1].section):
        rows = [
            (
                f"`{' '.join([*option.aliases, flag(name), option.kind.metavar]).strip()}`",
                option.help,
                describe_default(option),
            )
            for name, option in members
        ]
        sections.append(f"### {title}\n\n{table(('option', 'meaning', 'default'), rows)}")
    return "\n\n".join(sections)


def limits() -> str:
    rows = [(backend.title, limit.combination, limit.reason) for backend in all_backends() for limit in backend.limits]
    return table(("backend", "cannot run", "because"), rows)


def commands() -> str:
    root = click.Context(gptlaunch, info_name="gptlaunch")
    parts = []
    for title, names in COMMANDS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += _describe_command(name, root)
    return "\n\n".join(parts)


def _describe_command(name: str, root: click.Context) -> list[str]:
    command = gptlaunch.get_command(root, name)
    assert command
    context = click.Context(command, info_name=name, parent=root)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"### `{context.command_path}`", f"```text\n{usage}\n```"]
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        # That is click's mark for lines that stay as they are.
        if paragraph.startswith("\b"):
            parts.append(f"```sh{paragraph[1:]}\n```")
        else:
            parts.append(paragraph)
    own = [option for option in command.params if isinstance(option, click.Option) and not isinstance(option, JobFlag)]
    records = [option.get_help_record(context) for option in own]
    if rows := [(f"`{record[0]}`", _CLICKS_RANGE.sub("", record[1])) for record in records if record]:
        parts.append(table(("option", "meaning"), rows))
    if any(isinstance(option, JobFlag) for option in command.params):
        parts.append("The options of a job are listed under [Options](options.md).")
    return parts


def names() -> str:
    rows = []
    for row in TABLE:
        if row.trainer or row.nanogpt or row.launchers or OPTIONS[row.option].group == "layout":
            theirs = (row.trainer, row.megatron, row.nanogpt, row.launchers)
            cells = [", ".join(f"`{word}`" for word in words.split()) for words in theirs]
            ours = flag(row.option) if row.value is None else as_flags({row.option: row.value})
            rows.append((f"`{ours}`", *cells))
    return table(("gptlaunch", "Trainer", "Megatron", "nanoGPT", "torchrun, deepspeed or accelerate"), rows)


def regenerated(text: str) -> str:
    parts = {"options": options, "limits": limits, "commands": commands, "names": names}
    marked = r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: f"{found[1]}{parts[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
