"""Writes the help of the commands that take a job, a group of options at a time, since all would overflow a screen."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import click

from launcher.job.options import GROUPS
from launcher.problems import nearest

_NEEDED_BY = {"kubernetes": ("--image",)}


class JobFlag(click.Option):
    """Marks an option that belongs to the job, and not to one command."""

    section = ""
    group = ""


def flags_on(topic: str, flags: Sequence[JobFlag]) -> list[JobFlag]:
    """Return the flags on a topic: a group, "all", an option, or a word of a section's title, such as "slurm"."""
    name = topic.lower().replace("-", "_")
    if name == "all" or name in GROUPS:
        return [flag for flag in flags if name in ("all", flag.group)]
    wanted = {f"--{name.replace('_', '-')}", *_NEEDED_BY.get(name, ())}
    return [flag for flag in flags if name in _topics_in(flag.section) or wanted.intersection(flag.opts)]


def _topics_in(title: str) -> set[str]:
    return set(title.lower().replace(",", "").split()) - {"and", "or", "the", "a", "of"}


def describe_unknown_topic(topic: str) -> str:
    return f"There is no group of options {topic!r}{nearest(topic, GROUPS)}."


def write_sections(flags: Sequence[JobFlag], context: click.Context, formatter: click.HelpFormatter) -> None:
    for title, members in groupby(flags, lambda flag: flag.section):
        with formatter.section(title):
            formatter.write_dl([row for flag in members if (row := flag.get_help_record(context))], col_max=28)


def write_summary(common: Mapping[str, str], context: click.Context, formatter: click.HelpFormatter) -> None:
    """Write the short help. `common` maps a few of the job's flags to descriptions that fit one line."""
    own = [parameter for parameter in context.command.params if not isinstance(parameter, JobFlag)]
    rows = [*common.items()]
    rows += [row for option in own if isinstance(option, click.Option) and (row := option.get_help_record(context))]
    with formatter.section("Common options" if common else "Options"):
        formatter.write_dl(rows, col_max=24)
    with formatter.section("More options"):
        formatter.write_dl(
            [
                ("--help GROUP", f"Show a job's options on {', '.join(GROUPS[:-1])} or {GROUPS[-1]}."),
                ("--help all", "Show all of them, and --preset and --job."),
            ]
        )
