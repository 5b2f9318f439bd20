"""Builds and checks the variants of a comparison: what each changes in the job, and what all of them keep."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from launcher.backends import BACKEND_NAMES
from launcher.job.environment import withhold_secrets
from launcher.job.secrets import masked
from launcher.job.settings import ADD_UP, Settings, Source, option_name
from launcher.job.spec import Job
from launcher.preflight.check import check_job
from launcher.preflight.request import Purpose, Request
from launcher.problems import Refusal, brief, flag
from launcher.schedulers.base.remote import RemoteQueue
from launcher.schedulers.base.scheduler import Queue
from launcher.schedulers.local import NodeRank
from launcher.store.run.saved_job import SavedJob

_MOST_VARIANTS = 256
# Each variant has a folder of its own, whatever a production job file says.
_PLACES = ("out", "resume", "checkpoint_dir")
# These concern the production run alone, and so count only as flags.
_FLAGS_ONLY = ("load", "wandb")
_SAVING = ("save", "save_every", "keep", "keep_every")


class Variant(NamedTuple):
    name: str
    settings: dict[str, Any]
    request: Request
    # Once the variant has been checked, either `job` or `refusal` is set.
    job: Job | None = None
    refusal: str | None = None
    warnings: Sequence[str] = ()
    is_submitted: bool = False
    derived: frozenset[str] = frozenset()

    @property
    def folder_name(self) -> str:
        plain = self.name.replace("=", "-").replace(" ", "_")
        safe = re.sub(r"[^A-Za-z0-9_.+-]+", "-", plain)[-80:].lstrip("-.")
        return safe if safe == plain else f"{safe}-{_digest(self.name)[:6]}"

    @property
    def fingerprint(self) -> str | None:
        """Return a digest of the settings that are not at their defaults, so that new options do not change it."""
        if self.job is None:
            return None
        # As JSON, the default job lacks the options of other families.
        defaults = asdict(Job()) | Job().to_json() | {"out": self.job.out, "port": self.job.port}
        changed = [(name, value) for name, value in self.job.to_json().items() if value != defaults.get(name)]
        return _digest(repr(sorted(changed)))

    def as_begun(self, saved: SavedJob) -> "Variant":
        """Return the variant with its saved run's `grad_dtype`, if nobody has chosen one then or now."""
        if self.job and "grad_dtype" in self.derived.intersection(saved.document.get("derived", ())):
            return self._replace(job=self.job.changed(grad_dtype=saved.job.grad_dtype))
        return self


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def expand(base: Request, axes: Sequence[str], listed: Sequence[Request]) -> tuple[list[Variant], list[str]]:
    """Return the variants, and any warnings.

    Each listed variant is crossed with each combination of the axes' values. With neither, each backend is a variant.
    """
    if not axes and not listed:
        if "backend" in base.flags:
            raise Refusal("With --backend given, say what to compare, as in --vary zero=1,3.")
        axes = [f"backend={','.join(BACKEND_NAMES)}"]
    values = _read_axes(axes)
    problems = [str(problem) for own in listed for problem in _as_settings(own.flags, "--variant").problems]
    problems += [
        f"{flag(name)} is in both --vary and a --variant. Leave it out of one."
        for name in values
        if any(name in own.flags for own in listed)
    ]
    varied = {*values, *(name for own in listed for name in own.flags)}
    problems += [f"{flag(name)} cannot vary: each variant has a folder in --out." for name in _PLACES if name in varied]
    if base.flags.get("resume", "auto") != "auto":
        problems.append("compare continues by itself, and takes no --resume. To start from a checkpoint, use --load.")
    if "checkpoint_dir" in base.flags:
        problems.append("The variants cannot share a --checkpoint-dir. With --save, each saves in its own folder.")
    if (count := max(1, len(listed)) * math.prod(map(len, values.values()))) > _MOST_VARIANTS:
        problems.append(f"That makes {count:,} variants, and the most is {_MOST_VARIANTS}. Vary fewer settings.")
    if problems:
        raise Refusal(*problems)
    variants = [
        _variant(base, own._replace(flags={**own.flags, **dict(zip(values, chosen, strict=True))}))
        for own in listed or [Request({})]
        for chosen in itertools.product(*values.values())
    ]
    names = [variant.name for variant in variants]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise Refusal(f"The variant {repeated} is there twice. Remove one of them.")
    replaced = [name for name in values if name in base.flags and name not in ADD_UP]
    return variants, [f"--vary {name} takes the place of {flag(name)}." for name in replaced]


def _as_settings(values: Any, label: str) -> Settings:
    return Settings([Source(label, "file", values)])


def _read_axes(axes: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    problems = []
    for axis in axes:
        key, _, listed = axis.partition("=")
        words = [word.strip() for word in listed.split(",")]
        if not all(words):
            problems.append(f"--vary takes NAME=A,B as in --vary zero=1,3, not {brief(axis)}.")
            continue
        if option_name(key) in ("preset", "job"):
            problems.append(
                f'--vary takes one option. Give each {key} as --variant "{flag(option_name(key))} {words[0]}".'
            )
            continue
        parsed = [_as_settings({key: word}, "--vary") for word in words]
        problems += dict.fromkeys(str(problem) for settings in parsed for problem in settings.problems)
        for name in parsed[0].values:
            values.setdefault(name, []).extend(words)
    if problems:
        raise Refusal(*problems)
    return values


def _variant(base: Request, own: Request) -> Variant:
    flags = {name: value for name, value in {**base.flags, **own.flags}.items() if name not in _PLACES}
    for name in {*ADD_UP, "args"} & base.flags.keys() & own.flags.keys():
        flags[name] = (*base.flags[name], *_listed(own.flags[name]))
    saves = str(flags.setdefault("save", any(name in flags for name in _SAVING))).lower() == "true"
    left_out = [*_PLACES, *_FLAGS_ONLY]
    if not saves:
        left_out += _SAVING
    request = Request(
        flags,
        (*base.presets, *own.presets),
        (*base.job_files, *own.job_files),
        base.at_least_zero_1 or own.at_least_zero_1,
        left_out,
    )
    public = masked(withhold_secrets(own.flags)[0])
    shown: dict[str, Any] = {"preset": own.presets, "job": own.job_files}
    if own.at_least_zero_1:
        shown["z"] = own.at_least_zero_1
    shown.update(public)
    words = [f"{name}={_spelt(value)}" for name, values in shown.items() for value in _listed(values)]
    return Variant(" ".join(words) or "unchanged", _as_settings(public, "").values, request)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def check_all(variants: Sequence[Variant], purpose: Purpose) -> tuple[list[Variant], list[str]]:
    """Check each variant, and return them with any warnings.

    Losses compare only at one global batch, so variants whose own would differ accumulate up to a common one.
    """
    checked = [_check(variant, purpose) for variant in variants]
    jobs = [variant.job for variant in checked if variant.job]
    sizes = {job.global_batch for job in jobs if "global_batch" not in job.left_to_script}
    if len(sizes) < 2 or any({"accum", "global_batch"} & variant.request.flags.keys() for variant in checked):
        return checked, []
    common = math.lcm(*sizes)
    held = [
        _check(with_flags(variant, global_batch=common), purpose) if variant.job else variant for variant in checked
    ]
    if any(before.job and not after.job for before, after in zip(checked, held, strict=True)):
        return checked, []
    return held, [f"Every variant has --global-batch {common}, so that their losses can be compared."]


def with_flags(variant: Variant, **flags: Any) -> Variant:
    return variant._replace(request=variant.request._replace(flags={**variant.request.flags, **flags}))


def _check(variant: Variant, purpose: Purpose) -> Variant:
    try:
        with check_job(variant.request, purpose) as checked:
            if isinstance(checked.scheduler, NodeRank):
                raise Refusal("compare starts every node itself. Use --hostfile or Slurm in place of --node-rank.")
            if isinstance(checked.scheduler, RemoteQueue):
                raise Refusal(
                    f"compare reads its runs' folders, so it cannot submit them to {checked.scheduler.title}."
                )
    except Refusal as refusal:
        return refused(variant, refusal)
    if isinstance(checked.scheduler, Queue):
        # A submitted variant has to end before the next one starts.
        variant = with_flags(variant, wait=True)._replace(is_submitted=True)
    job = checked.job
    # These defaults may change between releases and do not affect the loss, so keep them out of the fingerprint.
    job = job.changed(**{name: getattr(Job(), name) for name in checked.derived & {"grace", "save_every"}})
    return variant._replace(job=job, warnings=checked.warnings, derived=checked.derived)


def refused(variant: Variant, refusal: Refusal) -> Variant:
    return variant._replace(job=None, refusal=" ".join(map(str, refusal.problems)))
