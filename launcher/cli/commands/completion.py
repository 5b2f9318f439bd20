"""Implements `gptlaunch completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish")))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and their values in a shell.

    \b
    bash, in ~/.bashrc:            eval "$(gptlaunch completion bash)"
    zsh, in ~/.zshrc:              eval "$(gptlaunch completion zsh)"
    fish, in its config.fish:      gptlaunch completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "gptlaunch", "_GPTLAUNCH_COMPLETE").source())
