"""Generates the command-line flags from the declarations of the job's options."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.options import job_help
from launcher.cli.options.paths import LocalPath
from launcher.cli.options.placing import WORDS, place_command
from launcher.cli.terminal import output
from launcher.data.names import TOKEN_SUFFIXES
from launcher.job.declaration import Option, describe_default
from launcher.job.options import OPTIONS, WITHOUT_FLAG
from launcher.job.values import SWITCH
from launcher.problems import flag

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from launcher.preflight.request import Request

_SOURCES = "Where settings come from (later ones win, and flags win over all)"
# Here these flags take a number, so a word after one of them was meant for another tool.
_LETTERS_ELSEWHERE = {
    "-p": "-p is the rendezvous port. For Slurm's partition, use --partition.",
    "-m": "-m is the tensor-parallel size. To run a Python module, give its name to --script.",
}


class _JobFlag(job_help.JobFlag):
    def __init__(self, beside: Option | None, *declarations: str, **settings: Any) -> None:
        super().__init__(declarations, **settings)
        self.section = beside.section if beside else _SOURCES
        self.group = beside.group if beside else ""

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

        if self.name == "presets":
            return preset_names()
        if self.name == "hardware":
            return hardware_names()
        return OPTIONS[self.name].kind.choices if self.name in OPTIONS else ()


def job_flag(name: str, option: Option) -> _JobFlag:
    default = describe_default(option)
    described = f"{option.help} [{default}]" if default else option.help
    if option.kind is SWITCH:
        return _JobFlag(option, f"{flag(name)}/{flag(f'no_{name}')}", name, default=None, help=described)
    # Values stay text here, so that every bad one is reported together with the job's other problems.
    settings = {"metavar": option.kind.metavar, "multiple": option.kind.repeats, "help": described}
    return _JobFlag(option, flag(name), *option.aliases, name, **settings)


def _all_flags() -> list[click.Parameter]:
    files = {"multiple": True, "type": LocalPath()}
    flags: list[click.Parameter] = [
        _JobFlag(None, "--preset", "presets", metavar="NAME", help="A preset, or a .toml path.", **files),
        _JobFlag(None, "--job", "job_files", metavar="FILE", help="A TOML file or a job.json.", **files),
    ]
    for name, option in OPTIONS.items():
        if name not in WITHOUT_FLAG:
            flags.append(job_flag(name, option))
        if name == "zero":
            flags.append(_JobFlag(option, "-z", "at_least_zero_1", is_flag=True, help="At least --zero 1."))
    return [*flags, click.Argument(["args"], nargs=-1, metavar="[-- ARGS]")]


class JobCommand(click.Command):
    """Takes every job option, and hands its callback one `request` in their place."""

    def __init__(
        self,
        name: str,
        callback: Callable[..., Any],
        params: list[click.Parameter],
        common: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> None:
        """Add the job's flags to `params`. `common` maps those that the short help shows to their descriptions."""

        def with_request(**values: Any) -> Any:
            request = _take_request(values)
            return place_command(request, lambda: callback(request, **values))

        super().__init__(name, callback=with_request, params=[*params, *_all_flags()], **settings)
        self.common = common or {}
        self._help_option = click.Option(
            ["--help"], is_flag=False, flag_value="", is_eager=True, expose_value=False, callback=self._show_help
        )

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        return self._help_option if self.add_help_option else None

    def _show_help(self, context: click.Context, _: click.Parameter, topic: str | None) -> None:
        if topic is None or context.resilient_parsing:
            return
        flags = job_help.flags_on(topic, [flag for flag in self.params if isinstance(flag, _JobFlag)])
        if flags:
            formatter = context.make_formatter()
            if topic == "all":
                self.format_help(context, formatter)
            job_help.write_sections(flags, context, formatter)
            output.say(formatter.getvalue().strip("\n"))
        else:
            output.say(context.get_help())
            if topic:
                output.warn(job_help.describe_unknown_topic(topic))
        context.exit()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta.setdefault(WORDS, list(args))
        after_dashes = len(args) - args.index("--") - 1 if "--" in args else 0
        own = args[: len(args) - after_dashes]
        rest = super().parse_args(ctx, args)
        words = list(ctx.params.get("args") or ())
        if len(words) > after_dashes and not ctx.resilient_parsing:
            if str(ctx.params.get("hidden")).startswith("-"):
                raise click.BadOptionUsage("-h", "", ctx)
            hint = "an option"
            if words[0].endswith(TOKEN_SUFFIXES):
                hint = "--data with a pattern in quotes"
            elif "--data" in own and not words[0].endswith((".py", ".toml")) and "." in words[0]:
                hint = "to repeat --data, or to join the files with `gptlaunch prepare`"
            elif words[0].endswith(".py"):
                hint = f"--script {words[0]}"
            elif "." in words[0]:
                hint = "--job"
            ctx.fail(f"Unexpected argument {words[0]!r}. Did you mean {hint}? A script's arguments follow --.")
        for letter, value in pairwise(own):
            if letter in _LETTERS_ELSEWHERE and value[:1].isalpha() and not ctx.resilient_parsing:
                ctx.fail(_LETTERS_ELSEWHERE[letter])
        return rest

    def request_from(self, arguments: list[str]) -> "Request":
        with self.make_context(self.name, list(arguments)) as context:
            return _take_request(dict(context.params))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        job_help.write_summary(self.common, ctx, formatter)


def _take_request(values: dict[str, Any]) -> "Request":
    from launcher.preflight.request import Request

    flags = {name: value for name in OPTIONS if (value := values.pop(name, None)) not in (None, ())}
    return Request(flags, values.pop("presets"), values.pop("job_files"), values.pop("at_least_zero_1"))
