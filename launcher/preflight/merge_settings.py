"""Collects a job's sources of settings, in the order in which they override one another."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from launcher.backends import backend_named
from launcher.job.environment import withhold_secrets
from launcher.job.portable import PortableJob, without_keys
from launcher.job.secrets import FREE_TEXT, known_secrets, secrets_in
from launcher.job.settings import Settings, Source, option_name
from launcher.job.sources import is_built_in_preset, read_job_file, read_preset
from launcher.job.values import is_store_url
from launcher.models import options_of_other_families
from launcher.preflight.inputs.awaited import refuse_awaited_checkpoint, with_awaited_data, with_awaited_weights
from launcher.preflight.inputs.earlier_runs import EarlierRuns, find_earlier_runs, inherited_runs
from launcher.preflight.inputs.init_from import shape_of_model, with_first_weights
from launcher.preflight.inputs.remote_paths import unseen_start
from launcher.preflight.inputs.resume import find_start, in_place
from launcher.preflight.inputs.start import Start
from launcher.preflight.placement import names_its_hosts, shares_files
from launcher.preflight.request import Purpose, Request
from launcher.problems import Diagnostics, Refusal
from launcher.programs import program_of
from launcher.store.huggingface.hub import HubAccess
from launcher.store.run.folder import RunFolder
from launcher.store.run.handle import refuse_handle
from launcher.withheld import withhold

_RATE_FOR_TRAINED_WEIGHTS = 5e-5


class MergedSettings(NamedTuple):
    settings: Settings
    start: Start
    # The values of --env that may not be stored.
    secrets: Mapping[str, str]
    hub: HubAccess
    warnings: Sequence[str]
    asked: PortableJob

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.secrets}


class _ReadResult(NamedTuple):
    sources: Sequence[Source] = ()
    diagnostics: Diagnostics = Diagnostics()
    # The settings that a framework's config implies. Every other source overrides them.
    implied: Sequence[Source] = ()
    asks_for_zero: bool = False
    presumes_llama: bool = False


def merge_settings(request: Request, purpose: Purpose) -> MergedSettings:
    """Merge all the sources of a request's settings.

    Refuse if a source cannot be read: without it, the rules would judge a job that nobody asked for.
    """
    if request.asked:
        hub = HubAccess(offline=False, secrets=request.secrets)
        settings, start = _beneath_start(request.asked, hub, purpose)
        if request.asked.requires_zero:
            settings = settings.with_zero_required()
        return MergedSettings(_with_defaults(settings), start, request.secrets, hub, (), request.asked)
    files = _read_files(request)
    typed = Source("the command line", "flags", request.flags)
    for source in (*files.sources, typed):
        withhold(secrets_in([value for key, value in source.values.items() if _may_hold_secret(key, value)]))
    public, secrets = _without_secrets([*files.sources, typed])
    *from_files, flags = public.sources
    other_args = _read_other_args(Settings([*from_files, flags]))
    accelerate = _read_accelerate_config(Settings([*from_files, *other_args.sources, flags]))
    from_files += accelerate.sources
    named = Settings([*from_files, *other_args.sources, flags])
    config, templates = _read_deepspeed_config(named), _read_templates(named)
    kept = _without(request.left_out, [*from_files, *config.sources, *templates.sources, *other_args.sources])
    sources = [*kept.sources, flags]
    asked = Settings(sources)
    found = files.diagnostics + public.diagnostics + other_args.diagnostics + config.diagnostics + kept.diagnostics
    found = found + accelerate.diagnostics + templates.diagnostics
    if found.problems:
        raise Refusal(*found.problems, *asked.problems)

    secrets = {**request.secrets, **secrets}
    hub = HubAccess(offline=not (purpose.contacts_hosts and shares_files(asked, os.environ)), secrets=secrets)
    try:
        sources = _with_shape_of_model(sources, asked, hub._replace(offline=purpose is Purpose.DRY_RUN))
    except Refusal as refusal:
        raise Refusal(*refusal.problems, *asked.problems) from None
    whole = PortableJob(sources, [*accelerate.implied, *config.implied])
    settings, start = _beneath_start(whole, hub, purpose)
    if other_args.presumes_llama and settings["arch"] != "llama":
        from launcher.compat.megatron.read_shape import NEITHER_FAMILY

        raise Refusal(NEITHER_FAMILY, *settings.problems)
    warnings = list(found.warnings)
    if request.at_least_zero_1 or other_args.asks_for_zero:
        settings = settings.with_zero_required()
    elif _offloads(other_args) and settings["zero"] == 0 and "zero" not in flags.values:
        warnings.append("Offloading the optimizer is part of ZeRO, so --zero is 1.")
        settings = settings.with_zero_required()
    needs_run = start.in_place and bool(start.sources)
    whole = whole._replace(requires_zero=settings.least_zero > 0, needs_run=needs_run)
    return MergedSettings(_with_defaults(settings), start, secrets, hub, warnings, whole)


def _may_hold_secret(key: str, value: object) -> bool:
    return option_name(key) in FREE_TEXT or "://" in str(value)


def _beneath_start(whole: PortableJob, hub: HubAccess, purpose: Purpose) -> tuple[Settings, Start]:
    """Find the job's start, and return it with the settings layered over those of that run or those weights."""
    asked, from_store = Settings(whole.sources), list[str]()
    try:
        if _may_continue_stored_run(asked):
            from launcher.preflight.inputs.stored_run import asking_store, with_run_at_hand

            whole, from_store = asking_store(partial(with_run_at_hand, whole, purpose, partial(_runs_here, whole)))
            asked = Settings(whole.sources)
        if not asked["after"] and (inherited := inherited_runs(asked)):
            whole = whole.with_source(Source("the run that never began", "saved", {"after": inherited}))
            asked = Settings(whole.sources)
        earlier = find_earlier_runs(asked["after"], may_ask=purpose.contacts_hosts)
        refuse_awaited_checkpoint(asked, earlier)
        start = unseen_start(asked, may_ask=purpose.contacts_hosts) or _start_here(asked, earlier, hub, purpose)
    except Refusal as refusal:
        raise Refusal(*refusal.problems, *asked.problems) from None
    settings = Settings([*whole.implied, *start.sources, *whole.sources])
    withhold(known_secrets(settings.as_job(), {**os.environ, **hub.secrets}))
    return settings, with_awaited_data(
        start._replace(earlier=earlier, warnings=(*from_store, *start.warnings)), settings
    )


def _may_continue_stored_run(asked: Settings) -> bool:
    resume = asked["resume"]
    if not resume or asked["store"] or is_store_url(resume):
        return bool(resume)
    run = RunFolder(asked["out"] if resume == "auto" else resume)
    return run.holds_run() and bool(run.read_job().job.store)


def _runs_here(whole: PortableJob, run: RunFolder) -> bool:
    return shares_files(Settings([*in_place(run).sources, *whole.sources]), os.environ)


def _start_here(asked: Settings, earlier: EarlierRuns, hub: HubAccess, purpose: Purpose) -> Start:
    start = find_start(asked)
    awaiting = with_awaited_weights(start, asked, earlier)
    return awaiting or with_first_weights(start, asked, hub, may_fetch_shape=purpose is not Purpose.DRY_RUN)


def stated_settings(request: Request) -> Settings:
    """Return what a request's presets, job files and flags say, without reading anything that those name."""
    return Settings([*_read_files(request).sources, Source("the command line", "flags", request.flags)])


def _with_shape_of_model(sources: list[Source], asked: Settings, hub: HubAccess) -> list[Source]:
    """Insert the shape of --model just beneath the source that names it.

    A saved job's --model is not read again: the job already holds the shape, and the model may be gone.
    """
    if not asked.is_newly_set("model"):
        return sources
    shape = shape_of_model(asked["model"], hub, is_for_script=not program_of(asked).takes_whole_job)
    naming = asked.setters["model"]
    # -o counts as part of the command line.
    place = next(index for index, source in enumerate(sources) if source is naming or source.origin == "flags")
    foreign = options_of_other_families(shape.values["arch"])
    earlier = [without_keys(source, foreign) for source in sources[:place]]
    return [*earlier, shape, *sources[place:]]


def _offloads(other_args: _ReadResult) -> bool:
    return any("offload" in source.values for source in other_args.sources)


def _with_defaults(settings: Settings) -> Settings:
    if "max_positions" in settings:
        settings = settings.with_defaults(seq=min(settings["seq"], settings["max_positions"]))
    if settings["init_from"] and not settings["script"]:
        settings = _with_rate_for_trained_weights(settings)
    # Scaled to 1, the only expert's weight gives the router no gradient. But Mixtral is defined that way.
    is_mixtral = settings["arch"] == "llama" and not settings["qk_norm"]
    if settings["experts"] and settings["top_k"] == 1 and not is_mixtral:
        settings = settings.with_defaults(norm_top_k=False)
    backend = backend_named(settings["backend"])
    return settings.with_defaults(**backend.defaults(settings), **program_of(settings).defaults(settings))


def _with_rate_for_trained_weights(settings: Settings) -> Settings:
    """Use a fine-tuning learning rate unless the user chose one.

    Our presets' rates, and a framework's default, are for training from scratch, and would ruin trained weights.
    """
    unchosen = [
        name
        for name in ("lr", "min_lr")
        if name in settings and (settings.setters[name].holds_defaults or is_built_in_preset(settings.setters[name]))
    ]
    if "lr" in settings and "lr" not in unchosen:
        return settings
    for name in unchosen:
        settings = settings.without(name)
    return settings.with_defaults(lr=_RATE_FOR_TRAINED_WEIGHTS)


def _read_files(request: Request) -> _ReadResult:
    files, presets, problems = [], [], []
    for name in request.job_files:
        try:
            refuse_handle(name)
            files.append(read_job_file(Path(name).expanduser()))
        except Refusal as refusal:
            problems += refusal.problems
    # A file's presets come first, so that --preset can replace what they say.
    for name in [*(name for file in files for name in file.presets), *request.presets]:
        try:
            presets.append(read_preset(name))
        except Refusal as refusal:
            problems += refusal.problems
    saved = [request.saved] if request.saved else []
    empty = [file.source.label for file in files if not file.source.values and not file.presets]
    warnings = [f"{label} sets nothing. Is it the file that you meant?" for label in empty]
    return _ReadResult([*saved, *presets, *(file.source for file in files)], Diagnostics(problems, warnings))


def _without_secrets(sources: Sequence[Source]) -> tuple[_ReadResult, dict[str, str]]:
    public, warnings = [], []
    secrets: dict[str, str] = {}
    for source in sources:
        values, own = withhold_secrets(source.values)
        public.append(source._replace(values=values))
        secrets |= own
        if own:
            warnings.append(f"{', '.join(own)} may be secret, and no secret is stored. Export it to resume the run.")
    return _ReadResult(public, Diagnostics(warnings=warnings)), secrets


def _without(names: Sequence[str], sources: Sequence[Source]) -> _ReadResult:
    kept, warnings = [], []
    for source in sources:
        keys = [key for key in source.values if option_name(key) in names]
        if lost := [key for key in keys if source.values[key] and option_name(key) != "save"]:
            warnings.append(f"This command does not use {', '.join(lost)} from {source.label}.")
        kept.append(without_keys(source, names))
    return _ReadResult(kept, Diagnostics(warnings=warnings))


def _read_other_args(asked: Settings) -> _ReadResult:
    if not asked["other_args"]:
        return _ReadResult()
    from launcher.compat.megatron.read_flags import read_other_args

    try:
        source, asks_for_zero, presumes_llama, warnings = read_other_args(asked["other_args"], asked)
    except Refusal as refusal:
        return _ReadResult(diagnostics=Diagnostics(refusal.problems))
    return _ReadResult(
        [source], Diagnostics(warnings=warnings), asks_for_zero=asks_for_zero, presumes_llama=presumes_llama
    )


def _read_accelerate_config(asked: Settings) -> _ReadResult:
    if not asked.is_newly_set("accelerate_config"):
        return _ReadResult()
    from launcher.compat.accelerate.config import read_accelerate_config

    try:
        places_nodes = not names_its_hosts(asked, os.environ)
        config = read_accelerate_config(Path(asked["accelerate_config"]), places_nodes=places_nodes)
    except Refusal as refusal:
        return _ReadResult(diagnostics=Diagnostics(refusal.problems))
    return _ReadResult([config.stated], Diagnostics(warnings=config.warnings), implied=[config.implied])


def _read_templates(asked: Settings) -> _ReadResult:
    if not asked.is_newly_set("templates"):
        return _ReadResult()
    from launcher.preflight.template_folder import read_template_folder

    try:
        texts, warnings = read_template_folder(Path(asked["templates"]))
    except Refusal as refusal:
        return _ReadResult(diagnostics=Diagnostics(refusal.problems))
    return _ReadResult(
        [Source(asked["templates"], "config", {"template_texts": texts})], Diagnostics(warnings=warnings)
    )


def _read_deepspeed_config(asked: Settings) -> _ReadResult:
    # A saved job already holds all that its config said, and outlives that file.
    if not asked.is_newly_set("deepspeed_config"):
        return _ReadResult()
    from launcher.compat.deepspeed.config import read_deepspeed_config

    try:
        config = read_deepspeed_config(Path(asked["deepspeed_config"]))
    except Refusal as refusal:
        return _ReadResult(diagnostics=Diagnostics(refusal.problems))
    return _ReadResult([config.stated], Diagnostics(warnings=config.warnings), implied=[config.implied])
