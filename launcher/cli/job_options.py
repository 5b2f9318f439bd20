"""The job's options as command-line flags, generated from their declarations."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from launcher.data.names import TOKEN_SUFFIXES
from launcher.job.spec import OPTIONS, WITHOUT_FLAG, Option
from launcher.job.values import SWITCH
from launcher.problems import flag

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from launcher.launch.request import Request

_SOURCES = "Where settings come from (later ones win, and flags win over all)"


class _JobFlag(click.Option):
    def __init__(self, section: str, *declarations: str, **settings: Any) -> None:
        super().__init__(declarations, **settings)
        self.section = section

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        if words := [word for word in self._known_values() if word.startswith(incomplete)]:
            return [*map(CompletionItem, words)]
        if self.name == "presets" or any(word in (self.metavar or "") for word in ("PATH", "FILE")):
            return [CompletionItem(incomplete, type="file")]
        return []

    def _known_values(self) -> Sequence[str]:
        from launcher.job.sources import preset_names
        from launcher.plan.hardware import hardware_names

        if self.name in ("presets", "hardware"):
            return preset_names() if self.name == "presets" else hardware_names()
        return OPTIONS[self.name].kind.choices if self.name in OPTIONS else ()


def describe_default(option: Option) -> str:
    if option.derived:
        return option.derived
    if isinstance(option.default, bool):
        return "on" if option.default else "off"
    values = option.default if isinstance(option.default, tuple) else [option.default]
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values if value is not None)


def _flag(name: str, option: Option) -> _JobFlag:
    default = describe_default(option)
    described = f"{option.help} [{default}]" if default else option.help
    if option.kind is SWITCH:
        return _JobFlag(option.section, f"{flag(name)}/{flag(f'no_{name}')}", name, default=None, help=described)
    # Values stay text here, so that every bad one is reported together with the job's other problems.
    settings = {"metavar": option.kind.metavar, "multiple": option.kind.repeats, "help": described}
    return _JobFlag(option.section, flag(name), *option.aliases, name, **settings)


def _all_flags() -> list[click.Parameter]:
    flags: list[click.Parameter] = [
        _JobFlag(_SOURCES, "--preset", "presets", multiple=True, metavar="NAME", help="A preset, or a .toml path."),
        _JobFlag(_SOURCES, "--job", "job_files", multiple=True, metavar="FILE", help="A TOML file or a job.json."),
    ]
    for name, option in OPTIONS.items():
        if name not in WITHOUT_FLAG:
            flags.append(_flag(name, option))
        if name == "zero":
            flags.append(_JobFlag(option.section, "-z", "at_least_zero_1", is_flag=True, help="At least --zero 1."))
    return [*flags, click.Argument(["args"], nargs=-1, metavar="[-- ARGS]")]


class JobCommand(click.Command):
    """Takes every job option, and hands its callback one `request` in their place."""

    def __init__(self, name: str, callback: Callable[..., Any], params: list[click.Parameter], **settings: Any) -> None:
        def with_request(**values: Any) -> Any:
            return callback(_take_request(values), **values)

        super().__init__(name, callback=with_request, params=[*params, *_all_flags()], **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = len(args) - args.index("--") - 1 if "--" in args else 0
        rest = super().parse_args(ctx, args)
        if len(words := list(ctx.params.get("args") or ())) > after_dashes and not ctx.resilient_parsing:
            if str(ctx.params.get("hidden")).startswith("-"):
                raise click.BadOptionUsage("-h", "", ctx)
            hint = "an option"
            if words[0].endswith(TOKEN_SUFFIXES):
                hint = "--data with a pattern in quotes"
            elif words[0].endswith(".py"):
                hint = f"--script {words[0]}"
            elif "." in words[0]:
                hint = "--job"
            ctx.fail(f"Unexpected argument {words[0]!r}. Did you mean {hint}? A script's arguments follow --.")
        return rest

    def request_from(self, arguments: list[str]) -> "Request":
        with self.make_context(self.name, list(arguments)) as context:
            return _take_request(dict(context.params))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        def section(parameter: click.Parameter) -> str:
            return getattr(parameter, "section", "Options")

        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        ordered = sorted(options, key=lambda option: isinstance(option, _JobFlag))
        for title, parameters in groupby(ordered, section):
            with formatter.section(title):
                formatter.write_dl([row for p in parameters if (row := p.get_help_record(ctx))], col_max=34)


def _take_request(values: dict[str, Any]) -> "Request":
    from launcher.launch.request import Request

    flags = {name: value for name in OPTIONS if (value := values.pop(name, None)) not in (None, ())}
    return Request(flags, values.pop("presets"), values.pop("job_files"), values.pop("at_least_zero_1"))
