"""Defines the type of the commands' own paths. The types of a job's options are in `job/values.py`."""

from typing import Any

import click

from launcher.job.values import require_local


class LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            require_local(str(value))
        except ValueError as wanted:
            self.fail(f"it must be {wanted}.", param, ctx)
        return super().convert(value, param, ctx)
