"""Defines the type of the commands' own paths. The types of a job's options are in `job/values.py`."""

from typing import Any

import click

from launcher.job.values import is_url, require_local, store_url


class LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            require_local(str(value))
        except ValueError as wanted:
            self.fail(f"it must be {wanted}.", param, ctx)
        return super().convert(value, param, ctx)


class PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return store_url(value) if is_url(str(value)) else super().convert(value, param, ctx)
        except ValueError as wanted:
            self.fail(f"it must be a path, or {wanted}.", param, ctx)
