"""Builds the variants of a comparison: what each changes in the job, and what all of them keep."""

import hashlib
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from launcher.backends import BACKEND_NAMES
from launcher.comparison import arguments
from launcher.job.declaration import Reach, Trait
from launcher.job.environment import withhold_secrets
from launcher.job.options import LAYOUT_OPTIONS, OPTIONS, options_reaching, options_with
from launcher.job.secrets import masked, secrets_in
from launcher.job.settings import ADD_UP, ARGUMENTS_REPLACED, Settings, Source, option_name
from launcher.preflight.merge_settings import stated_settings
from launcher.preflight.placement import is_for_queue
from launcher.preflight.request import Request
from launcher.problems import Refusal, brief, flag

_MOST_VARIANTS = 256
# Each variant has a folder of its own, whatever a production job file says.
_PLACES = ("out", "resume", "checkpoint_dir")
# These concern the production run alone, and so count only as flags.
_FLAGS_ONLY = ("load", "wandb", "store")
_SAVING = ("save", "save_every", "keep", "keep_every")
_NO_CHANGE = Request({})


class Variant(NamedTuple):
    name: str
    settings: dict[str, Any]
    request: Request
    # These names vary, and reach the script through its arguments.
    filled_in: Collection[str] = ()
    has_subfolder: bool = False

    @property
    def folder_name(self) -> str:
        plain = self.name.replace("=", "-").replace(" ", "_")
        safe = re.sub(r"[^A-Za-z0-9_.+-]+", "-", plain)[-80:].lstrip("-.")
        return safe if safe == plain else f"{safe}-{digest(self.name)[:6]}"

    def with_flags(self, **flags: Any) -> "Variant":
        return self._replace(request=self.request._replace(flags={**self.request.flags, **flags}))


class _Axis(NamedTuple):
    values: list[str]
    # False if it is only filled into the script's arguments.
    is_option: bool


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def expand(
    base: Request, given: Sequence[str], listed: Sequence[Request], saves: bool | None = None
) -> tuple[list[Variant], list[str]]:
    """Return the variants, and any warnings. `saves` is the default of --save, if that has been settled before.

    Each listed variant is crossed with each combination of the axes' values. With neither, each backend is a variant.
    """
    if not given and not listed:
        if "backend" in base.flags:
            raise Refusal("With --backend given, say what to compare, as in --vary zero=1,3.")
        given = [f"backend={','.join(BACKEND_NAMES)}"]
    stated = stated_settings(base)
    placeholders = arguments.names_in(
        [*stated["args"], *(word for own in listed for word in own.flags.get("args", ()))]
    )
    axes = _read_axes(given, placeholders, stated)
    _refuse_mistakes(base, axes, listed)
    if saves is None:
        saves = _saves_by_default(stated, axes, listed)
    variants = [
        _variant(base, stated, own, axes, dict(zip(axes, chosen, strict=True)), saves)
        for own in listed or [_NO_CHANGE]
        for chosen in itertools.product(*(axis.values for axis in axes.values()))
    ]
    _refuse_bad_variants(variants, axes)
    replaced = [name for name, axis in axes.items() if axis.is_option and name in base.flags and name not in ADD_UP]
    warnings = [f"--vary {name} takes the place of {flag(name)}." for name in replaced]
    warnings += [warning for warning in stated.warnings if warning.startswith(ARGUMENTS_REPLACED)]
    warnings += [
        f"{name} is an option of gptlaunch, so --vary sets {flag(name)} too. If you mean only the script's, rename it."
        for name, axis in axes.items()
        if axis.is_option and name in placeholders and OPTIONS[name].group in ("cluster", "launch")
    ]
    if doubtful := arguments.doubtful_outputs(stated["args"]):
        warnings.append(f"All variants get the same {doubtful[0]}. If the script writes there, begin it with {{out}}/.")
    if any(variant.has_subfolder for variant in variants):
        warnings.append("Each variant writes into a subfolder of its own name, in the folder that its arguments name.")
    return variants, warnings


def _refuse_mistakes(base: Request, axes: Mapping[str, _Axis], listed: Sequence[Request]) -> None:
    options = [name for name, axis in axes.items() if axis.is_option]
    problems = [str(problem) for own in listed for problem in _as_settings(own.flags, "--variant").problems]
    problems += [
        f"{flag(name)} is in both --vary and a --variant. Leave it out of one."
        for name in options
        if any(name in own.flags for own in listed)
    ]
    varied = {*options, *(name for own in listed for name in own.flags)}
    problems += [f"{flag(name)} cannot vary: each variant has a folder in --out." for name in _PLACES if name in varied]
    if "store" in (*varied, *base.flags):
        problems.append("A comparison lives in its folder, and takes no --store. Give each run its own with `run`.")
    if "after" in varied:
        problems.append("--after cannot vary: the whole comparison waits. Give it outside the variants.")
    if base.flags.get("resume", "auto") != "auto":
        problems.append("compare continues by itself, and takes no --resume. To start from a checkpoint, use --load.")
    if "checkpoint_dir" in base.flags:
        problems.append("The variants cannot share a --checkpoint-dir. With --save, each saves in its own folder.")
    if (count := max(1, len(listed)) * math.prod(len(axis.values) for axis in axes.values())) > _MOST_VARIANTS:
        problems.append(f"That makes {count:,} variants, and the most is {_MOST_VARIANTS}. Vary fewer settings.")
    if problems:
        raise Refusal(*problems)


def _refuse_bad_variants(variants: Sequence[Variant], axes: Mapping[str, _Axis]) -> None:
    varied = {name for variant in variants for name in variant.filled_in}
    named: dict[str, str] = {}
    for variant in variants:
        words = variant.request.flags.get("args", ())
        for name in varied & arguments.names_in(words):
            raise Refusal(
                f"The script's arguments have {{{name}}}, and the variant {variant.name} has no {flag(name)}."
            )
        for name, axis in axes.items():
            if not (axis.is_option or name in variant.filled_in):
                raise Refusal(
                    f"The variant {variant.name} has no {{{name}}} in its arguments, so that would do nothing."
                )
            if name in variant.filled_in and not {*secrets_in(words)}.isdisjoint(axis.values):
                raise Refusal(
                    f"The values of {name} are secrets, and would name folders. Vary them with --env NAME=VALUE."
                )
        if variant.folder_name in named:
            same = "is there twice" if named[variant.folder_name] == variant.name else "would share another's folder"
            raise Refusal(f"The variant {variant.name} {same}. Remove one of them.")
        named[variant.folder_name] = variant.name


def _saves_by_default(stated: Settings, axes: Collection[str], listed: Sequence[Request]) -> bool:
    """Return whether the variants have work to keep: a script's result, or steps that a queue may cut short."""
    varied = {*axes, *(name for own in listed for name in own.flags)}
    has_files = any(own.presets or own.job_files for own in listed)
    is_about_speed = not has_files and varied <= set(options_with(Trait.SAME_LEARNING))
    return not is_about_speed and bool(stated["script"] or is_for_queue(stated))


def _as_settings(values: Any, label: str) -> Settings:
    return Settings([Source(label, "file", values)])


def _read_axes(given: Sequence[str], placeholders: Collection[str], stated: Settings) -> dict[str, _Axis]:
    axes: dict[str, _Axis] = {}
    problems = []
    for text in given:
        key, _, listed = text.partition("=")
        name, words = option_name(key), arguments.split_values(listed)
        if not all(words):
            problems.append(f"--vary takes NAME=A,B as in --vary zero=1,3, not {brief(text)}.")
        elif name in placeholders and _is_only_for_script(name, stated):
            axes.setdefault(name, _Axis([], is_option=False)).values.extend(words)
        elif name in ("preset", "job"):
            problems.append(f'--vary takes one option. Give each {key} as --variant "{flag(name)} {words[0]}".')
        else:
            faults = (str(problem) for word in words for problem in _as_settings({key: word}, "--vary").problems)
            problems += [fault + _advice_on(name, placeholders, stated) for fault in dict.fromkeys(faults)]
            axes.setdefault(name, _Axis([], is_option=True)).values.extend(words)
    if problems:
        raise Refusal(*problems)
    return axes


def _is_only_for_script(name: str, stated: Settings) -> bool:
    """Return whether a name is no option of ours, or one that would do nothing for this script."""
    if name not in OPTIONS or name == "name":
        return True
    return not stated["script_args"] and name in options_reaching(Reach.FLAGS) and name not in LAYOUT_OPTIONS


def _advice_on(name: str, placeholders: Collection[str], stated: Settings) -> str:
    if name in placeholders:
        return " For values that only the script knows, use a name that is no option of gptlaunch."
    if stated["script"] and name not in OPTIONS:
        return f" To vary an argument of the script, write {{{name}}} in it, after --."
    return ""


def _variant(
    base: Request, stated: Settings, own: Request, axes: Mapping[str, _Axis], chosen: Mapping[str, str], saves: bool
) -> Variant:
    changed = {**own.flags, **{name: value for name, value in chosen.items() if axes[name].is_option}}
    flags = {name: value for name, value in {**base.flags, **changed}.items() if name not in _PLACES}
    for name in base.flags.keys() & changed.keys() & {*ADD_UP}:
        flags[name] = (*base.flags[name], *_listed(changed[name]))
    saves = str(flags.get("save", saves or any(name in flags for name in _SAVING))).lower() == "true"
    if not saves:
        flags["save"] = False
    request = Request(
        flags,
        (*base.presets, *own.presets),
        (*base.job_files, *own.job_files),
        base.at_least_zero_1 or own.at_least_zero_1,
        (*_PLACES, *_FLAGS_ONLY) if saves else (*_PLACES, *_FLAGS_ONLY, *_SAVING),
    )
    if own.presets or own.job_files:
        stated = stated_settings(request._replace(flags=base.flags))
    public = masked(withhold_secrets(changed)[0])
    others = {name: masked(value) for name, value in chosen.items() if not axes[name].is_option}
    variant = Variant(_name(own, public, axes, others), _as_settings(public, "").values | others, request)
    words = (*stated["args"], *own.flags.get("args", ()))
    script = changed.get("script", stated["script"])
    if not script:
        return variant.with_flags(args=words) if words else variant
    # A text of the script's own may have {name} or {data} in it, so only what differs or is a number counts.
    numbers = {name: value for name, value in stated.values.items() if isinstance(value, int | float)}
    values = {name: _spelt(value) for name, value in {**numbers, **changed, **chosen}.items() if name != "args"}
    # A folder is the variant's own if its name has all that tells the variant from the others.
    shared = [
        place
        for place, folder in arguments.output_folders(words).items()
        if not (arguments.names_in([folder]) >= {*axes} and (place >= len(stated["args"]) or own == _NO_CHANGE))
    ]
    own_words = arguments.with_subfolder(arguments.filled(words, values), shared, variant.folder_name)
    variant = variant._replace(filled_in=arguments.names_in(words) & {*changed, *chosen}, has_subfolder=bool(shared))
    return variant.with_flags(args=tuple(arguments.with_hydra_folder(own_words, str(script))))


def _name(own: Request, options: Mapping[str, Any], axes: Mapping[str, _Axis], others: Mapping[str, str]) -> str:
    shown: dict[str, Any] = {"preset": own.presets, "job": own.job_files}
    if own.at_least_zero_1:
        shown["z"] = own.at_least_zero_1
    shown |= {name: value for name, value in options.items() if name not in (*axes, "args")}
    for name, axis in axes.items():
        shown[name] = options.get(name) or arguments.short_values(axis.values).get(others[name], others[name])
    words = [f"{name}={_spelt(value)}" for name, values in shown.items() for value in _listed(values)]
    if script_words := " ".join(options.get("args", ())):
        words.append(re.sub(r"(?<!\S)--([^ =]+)(?: (?!--)|=)", r"\1=", script_words))
    return " ".join(words) or "unchanged"


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _spelt(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
