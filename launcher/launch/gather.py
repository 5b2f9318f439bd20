"""Collects a job's sources of settings, in the order in which they override one another."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher.job.environment import exported, withhold_secrets
from launcher.job.problems import Problem, Refusal
from launcher.job.settings import Settings, Source, option_name
from launcher.job.sources import read_job_file, read_preset
from launcher.launch.start import Start, find_start


class Request(NamedTuple):
    """A job as the user asked for it."""

    flags: Mapping[str, Any]
    presets: Sequence[str] = ()
    job_files: Sequence[str] = ()
    at_least_zero_1: bool = False
    # Settings that the command decides for itself, whatever a file says.
    left_out: Sequence[str] = ()


class Findings:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.warnings: list[str] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.problems += refusal.problems


def gather(
    request: Request, found: Findings, held: contextlib.ExitStack, *, offline: bool, may_fetch_shape: bool
) -> tuple[Settings, Start]:
    """Secrets stay in our environment until `held` is closed."""
    files = []
    for name in request.presets:
        with found.collecting():
            files.append(read_preset(name))
    for name in request.job_files:
        with found.collecting():
            files.append(read_job_file(Path(name).expanduser()))
    typed = Source("the command line", "flags", request.flags)
    *files, flags = (_without_secrets(source, found, held) for source in (*files, typed))
    other_args, asks_for_zero = _read_other_args(Settings([*files, flags]), found)
    implied, config = _read_deepspeed_config(Settings([*files, *other_args, flags]), found)
    sources = [*(_without(request.left_out, source, found) for source in (*files, *config, *other_args)), flags]
    start = Start()
    if not found.problems:
        with found.collecting():
            start = find_start(Settings(sources), offline=offline, may_fetch_shape=may_fetch_shape)
    if found.problems:
        # With a source missing, the rules would judge a job that nobody asked for.
        raise Refusal(*found.problems, *Settings(sources).problems)
    settings = Settings([*implied, *start.sources, *sources])
    if request.at_least_zero_1 or asks_for_zero:
        settings.require_zero()
    elif other_args and "offload" in other_args[0].values and settings["zero"] == 0 and "zero" not in flags.values:
        found.warnings.append("Offloading the optimizer is part of ZeRO, so --zero is 1.")
        settings.require_zero()
    if "max_positions" in settings:
        settings.defaults["seq"] = min(settings["seq"], settings["max_positions"])
    if settings["script"] and settings["backend"] == "deepspeed" and not settings["script_args"]:
        _count_deepspeeds_own_parallelism(settings)
    if settings["script_args"] == "megatron-2020":
        settings.defaults["precision"] = "fp16"
    return settings, start


def settings_of(request: Request, held: contextlib.ExitStack) -> Settings:
    """For a command that makes a job of its own from them."""
    return gather(request, Findings(), held, offline=True, may_fetch_shape=True)[0]


def _count_deepspeeds_own_parallelism(settings: Settings) -> None:
    if keys := settings["deepspeed_keys"]:
        from launcher.job.deepspeed_rules import leaves_groups_to_script, ranks_sharing_a_batch

        if not leaves_groups_to_script(keys):
            settings.defaults["mp"] = ranks_sharing_a_batch(keys)


def _without_secrets(source: Source, found: Findings, held: contextlib.ExitStack) -> Source:
    values, secrets = withhold_secrets(source.values)
    held.enter_context(exported(secrets))
    if secrets:
        found.warnings.append(f"{', '.join(secrets)} may be secret, and so is not stored. Export it to resume the run.")
    return source._replace(values=values)


def _without(names: Sequence[str], source: Source, found: Findings) -> Source:
    keys = [key for key in source.values if option_name(key) in names]
    if lost := [key for key in keys if source.values[key] and option_name(key) != "save"]:
        found.warnings.append(f"This command does not use {', '.join(lost)} from {source.label}.")
    return source._replace(values={key: value for key, value in source.values.items() if key not in keys})


def _read_other_args(asked: Settings, found: Findings) -> tuple[list[Source], bool]:
    if asked["other_args"]:
        from launcher.job.megatron_flags import read_other_args

        with found.collecting():
            source, asks_for_zero, warnings = read_other_args(asked["other_args"], asked)
            found.warnings += warnings
            return [source], asks_for_zero
    return [], False


def _read_deepspeed_config(asked: Settings, found: Findings) -> tuple[list[Source], list[Source]]:
    # A saved job already holds all that its config said, and outlives that file.
    if asked["deepspeed_config"] and asked.origin("deepspeed_config") != "saved":
        from launcher.job.deepspeed_config import read_deepspeed_config

        with found.collecting():
            config = read_deepspeed_config(Path(asked["deepspeed_config"]))
            found.warnings += config.warnings
            return [config.implied], [config.stated]
    return [], []
