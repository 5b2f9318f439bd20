"""Gives `prepare`, `eval` and `export` a queue's options and `--after`."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from launcher.cli.options.job_options import job_flag
from launcher.cli.options.paths import LocalPath
from launcher.cli.options.placing import WORDS, place_command
from launcher.cli.terminal import output
from launcher.job.options import OPTIONS
from launcher.problems import flag

if TYPE_CHECKING:
    from launcher.preflight.request import Request
    from launcher.runner.task import TaskFiles

_IN_SLURM = ("partition", "account", "time", "sbatch", "name", "cpus", "memory", "wait", "setup", "env", "launcher")
_IN_KUBERNETES = ("image", *(name for name, option in OPTIONS.items() if option.section == "Kubernetes"), "python")
_NAMES = ("after", "detach", *_IN_SLURM, *_IN_KUBERNETES)
# These parameters of the three commands name what they read.
_READ = ("inputs", "tokenizer", "source", "data")
_EPILOG = (
    f"With --after RUN, a --preset, or any of {', '.join(map(flag, _NAMES[1:]))}, it becomes a job with a run folder. "
    "--on HOST does it on another machine. Those options are as in `gptlaunch run`."
)


class QueuedCommand(click.Command):
    """Runs at once, or as a job if it is given one of a job's options."""

    def __init__(self, name: str, files: Callable[..., "TaskFiles"], **settings: Any) -> None:
        """Take `files`, which gets the command's own parameters, checks what it can, and names its files."""
        super().__init__(name, **settings)
        self.epilog = _EPILOG
        self._files, self._own = files, list(self.params)
        flags = [job_flag(name, OPTIONS[name]) for name in (*_NAMES, "on")]
        for option in (*flags, click.Option(["--preset", "presets"], multiple=True, type=LocalPath())):
            option.hidden = True
            self.params.append(option)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[WORDS] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        from launcher.preflight.request import Request

        flags = {name: value for name in (*_NAMES, "on") if (value := ctx.params.pop(name)) not in (None, ())}
        request = Request(flags, ctx.params.pop("presets"))
        if not (flags or request.presets):
            return super().invoke(ctx)
        is_job = bool(flags.keys() - {"on"} or request.presets)
        here = partial(self._launch, request, ctx) if is_job else partial(super().invoke, ctx)
        given = [ctx.params.get(name) or () for name in _READ]
        reads = [str(path) for paths in given for path in (paths if isinstance(paths, tuple) else [paths])]
        return place_command(request, here, reads, is_job=is_job)

    def _launch(self, request: "Request", ctx: click.Context) -> int:
        from launcher.cli.terminal.display import Terminal
        from launcher.programs.task import TASK_RESULT
        from launcher.runner.launch import launch
        from launcher.runner.task import check_task
        from launcher.store.run.writers import note_writer

        files = self._files(**ctx.params)
        with check_task(request, [str(self.name), *self._words(ctx)], files) as checked:
            if files.writes and checked.job.launcher != "kubernetes":
                note_writer(files.writes, checked.job.out)
            launched = launch(checked, Terminal())
        result = launched.to_json()
        with contextlib.suppress(OSError):
            result["result"] = json.loads((launched.folder.path / TASK_RESULT).read_bytes())
        output.result(result)
        return launched.outcome.exit_code

    def _words(self, ctx: click.Context) -> Iterator[str]:
        """Yield the command's own options and arguments, as they were given."""
        arguments: list[str] = []
        for parameter in self._own:
            name = str(parameter.name)
            if name == "as_json" or ctx.get_parameter_source(name) is ParameterSource.DEFAULT:
                continue
            values = ctx.params[name] if isinstance(ctx.params[name], tuple) else (ctx.params[name],)
            if isinstance(parameter, click.Argument):
                arguments += map(str, values)
            else:
                yield from (parameter.opts[0] if value is True else f"{parameter.opts[0]}={value}" for value in values)
        yield from ("--", *arguments) if any(word.startswith("-") for word in arguments) else arguments
