"""Implements `gptlaunch setup`."""

import click

from launcher.cli.terminal import output
from launcher.hosts import side_packages


@click.command()
@click.argument("backend", type=click.Choice(["colossalai"]))
@output.json_option
def setup(backend: str, as_json: bool) -> None:
    """Install ColossalAI into a side folder that only its own workers see.

    Your torch, DeepSpeed and transformers stay as they are. The folder is inside this environment unless
    GPTLAUNCH_COLOSSALAI_DIR names another. It is safe to interrupt and to repeat.
    """
    folder = side_packages.side_folder()
    if not side_packages.is_installed():
        output.say(f"Installing {side_packages.COLOSSALAI} into {folder}")
        side_packages.install(_show_progress)
    output.say(f"{side_packages.COLOSSALAI} is ready in {folder}")
    output.result({"backend": backend, "requirement": side_packages.COLOSSALAI, "folder": str(folder)})


def _show_progress(line: str) -> None:
    if line.lstrip().startswith(("Collecting", "Processing", "Downloading", "Building wheel ", "Install")):
        output.say(f"  {line.strip()[:110]}")
