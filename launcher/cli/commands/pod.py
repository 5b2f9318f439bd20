"""Implements `gptlaunch pod`, which each Pod of a Kubernetes Job runs."""

import click

from launcher.cli.terminal.display import Terminal
from launcher.runner.pod import run_pod


@click.command(hidden=True)
def pod() -> int:
    """Run one node of the job that a Kubernetes manifest carries."""
    from launcher.results.summary import summary_of

    return run_pod(Terminal(), summary_of)
