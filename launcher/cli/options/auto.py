"""Checks a job, and first rehearses its script if `--auto` needs that."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher.preflight.check import CheckedJob
    from launcher.preflight.request import Purpose, Request


def check_with_auto(request: "Request", purpose: "Purpose") -> "CheckedJob":
    from launcher.preflight.check import check_job
    from launcher.preflight.resources.fit import NeedsRehearsal

    try:
        return check_job(request, purpose)
    except NeedsRehearsal:
        from launcher.cli.terminal.display import Terminal
        from launcher.rehearsal.session import with_best_settings

    return check_job(with_best_settings(request, Terminal()), purpose)
