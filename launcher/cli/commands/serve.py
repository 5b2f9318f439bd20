"""Implements `gptlaunch serve`, which answers an ssh session of `--on` on its standard input and output."""

import click

from launcher.remote.far_end import serving


@click.command()
@click.pass_context
def serve(context: click.Context) -> None:
    serving.serve(context.obj)
