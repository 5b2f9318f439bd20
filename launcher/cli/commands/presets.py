"""Implements `gptlaunch presets`."""

from typing import Any

import click

from launcher.cli.terminal import output
from launcher.job.settings import Settings
from launcher.job.sources import preset_names, preset_path, read_preset
from launcher.job.textfile import read_small_file
from launcher.problems import Refusal
from launcher.programs.templates import job_values
from launcher.rules.resolve import resolve

_COLUMNS = ("parameters", "active_parameters", "layers", "hidden", "heads", "seq", "global_batch")


@click.command()
@click.argument("name", required=False)
@output.json_option
def presets(name: str | None, as_json: bool) -> None:
    """List the presets, or show the one called NAME."""
    if name is not None:
        described = _describe(name)
        output.result(described)
        if not as_json:
            output.say(read_small_file(preset_path(name), "preset").rstrip())
            count = f"# {described['parameters']:,} parameters"
            if described["active_parameters"] < described["parameters"]:
                count += f", {described['active_parameters']:,} active"
            output.say(count)
        return
    listed = [_describe(name) for name in preset_names()]
    listed.sort(key=lambda preset: (preset["name"].partition("-")[0], preset["parameters"]))
    output.result({"presets": listed})
    if not as_json:
        output.table(("preset", *_COLUMNS), [[p["name"], *(f"{p[column]:,}" for column in _COLUMNS)] for p in listed])


def _describe(name: str) -> dict[str, Any]:
    settings = Settings([read_preset(name)])
    if settings.problems:
        raise Refusal(*settings.problems)
    job = job_values(resolve(settings).job)
    return {"name": name, **{column: job[column] for column in _COLUMNS}, "settings": settings.values}
