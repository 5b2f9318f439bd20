"""Acts on `--on` and `--detach`, which decide where a command runs before it looks at anything else."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.terminal import output
from launcher.problems import Refusal

if TYPE_CHECKING:
    from launcher.job.settings import Settings
    from launcher.preflight.request import Request
    from launcher.remote.errand import Errand
    from launcher.store.run.handle import Handle

WORDS = "gptlaunch.words"
_LEAVE_A_RUN = ("run", "compare", "prepare", "eval", "export")
# These are about this machine unless the flag itself is given, whatever a job file says.
_USUALLY_HERE = ("plan", "rehearse", "smoke")
# A dry run cannot stand in for the host without these.
_READ_AT_ONCE = (
    "hostfile",
    "resume",
    "load",
    "init_from",
    "model",
    "templates",
    "deepspeed_config",
    "accelerate_config",
)


def place_command(
    request: "Request", here: Callable[[], Any], reads: Sequence[str] = (), *, is_job: bool = True
) -> Any:
    """Run the current command where it belongs. `here` runs it in this process, and `reads` has its own input files."""
    from launcher.store.code import sent

    context = click.get_current_context()
    name, as_json = str(context.command.name), bool(context.params.get("as_json"))
    if name == "init":
        return here()
    stated = stated_here(request)
    handle = _continued(stated) if name in ("run", "compare") else None
    if handle and name == "run" and not (stated["on"] or stated["resume"]):
        raise Refusal(f"{handle.path} stands for a run on {handle.host}. Give another --out, or add --resume auto.")
    is_far = "on" in request.flags or handle or (stated["on"] and name not in _USUALLY_HERE)
    if name not in _LEAVE_A_RUN and request.flags.get("detach"):
        raise Refusal(f"`{name}` leaves no run to follow, so it cannot --detach. Leave that out.")
    flagged = [name for name in ("detach", "wait") if request.flags.get(name)]
    if stated["detach"] and stated["wait"] and len(flagged) != 1:
        raise Refusal("--detach returns at once, and --wait follows the job. Give only one.")
    if is_far and not sent.received():
        from launcher.cli.elsewhere import launch_elsewhere

        errand = _errand(request, stated, handle, [name, *context.meta[WORDS]], reads, is_job)
        errand.refuse_unclear_paths()
        if context.params.get("dry_run"):
            return _dry_run(errand, here)
        return launch_elsewhere(errand, as_json=as_json, leaves_handle=name in _LEAVE_A_RUN and is_job)
    if stated["detach"] and flagged != ["wait"] and name in _LEAVE_A_RUN and not context.params.get("dry_run"):
        from launcher.cli.detaching import detach

        if (code := detach()) is not None:
            return code
    return here()


def stated_here(request: "Request") -> "Settings":
    """Return the settings as far as this machine has their files. A pipe, which can be read only once, is left."""
    from launcher.preflight.merge_settings import stated_settings

    presets = [
        name for name in request.presets if not name.endswith(".toml") or os.path.isfile(os.path.expanduser(name))
    ]
    job_files = [name for name in request.job_files if os.path.isfile(os.path.expanduser(name))]
    return stated_settings(request._replace(presets=presets, job_files=job_files))


def _continued(stated: "Settings") -> "Handle | None":
    from launcher.store.run.handle import Handle

    paths = [stated["resume"] if stated["resume"] != "auto" else None, stated["out"]]
    return next(filter(None, (Handle.around(path) for path in paths if path)), None)


def _errand(
    request: "Request",
    stated: "Settings",
    handle: "Handle | None",
    words: list[str],
    reads: Sequence[str],
    is_job: bool,
) -> "Errand":
    from launcher.job.environment import withhold_secrets
    from launcher.remote.errand import Errand
    from launcher.remote.paths import NamedPath
    from launcher.withheld import withhold

    if stated.problems:
        raise Refusal(*stated.problems)
    if "-" in reads:
        raise Refusal("Standard input does not travel with --on. Write the text to a file, and name that.")
    withhold(withhold_secrets(stated.values)[1].values())
    files = [NamedPath("--job", name) for name in request.job_files]
    files += [NamedPath("--preset", name) for name in request.presets if name.endswith(".toml")]
    files += [NamedPath("The input", name) for name in reads]
    params = click.get_current_context().params
    has_ranks, varied = is_job or words[0] != "prepare", (params.get("axes", ()), params.get("listed", ()))
    return Errand(words, stated, files, request.flags.get("out"), handle, has_ranks, *varied)


def _dry_run(errand: "Errand", here: Callable[[], Any]) -> Any:
    from launcher.cli.elsewhere import describe_dry_run
    from launcher.store.run.handle import Handle

    keys = describe_dry_run(errand)
    stated = errand.stated
    paths = [path.here for path in errand.files] + [str(stated[name]) for name in _READ_AT_ONCE] + [*stated["after"]]
    unseen = [path for path in paths if path.startswith("/") and (not os.path.exists(path) or Handle.around(path))]
    if errand.handle or unseen:
        needed = os.path.relpath(errand.handle.path) if errand.handle else unseen[0]
        output.say(f"Dry run: the rest can be checked only on {errand.host}, since the job needs {needed} there.")
        output.result(keys | {"warnings": output.warnings_so_far()})
        return 0
    output.warn(
        f"The paths below are this machine's. Files, packages and GPUs are checked on {errand.host} at a launch."
    )
    output.add_to_result(keys | {"warnings": output.warnings_so_far()})
    return here()
