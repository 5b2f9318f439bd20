"""Defines the commands that look at one run, here or through its handle."""

from typing import Any

import click

from launcher.store.run.handle import Handle


class RunCommand(click.Command):
    """Takes the argument `run`. If that is a handle, the same command is run where the run is."""

    def invoke(self, ctx: click.Context) -> Any:
        handle = Handle.around(ctx.params["run"])
        if handle is None:
            return super().invoke(ctx)
        from launcher.cli.elsewhere import look_through

        words = [str(self.name)]
        for option in self.params:
            value = ctx.params[str(option.name)]
            if isinstance(option, click.Option) and value is not None and value is not False:
                words.append(option.opts[0] if value is True else f"{option.opts[0]}={value}")
        return look_through(handle, words, as_json=bool(ctx.params.get("as_json")))
