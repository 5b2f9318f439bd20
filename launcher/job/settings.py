"""Settings from several sources, merged so that later ones win."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from launcher.job.problems import Fix, Problem, brief, flag, nearest
from launcher.job.spec import OPTIONS

Origin = Literal["preset", "saved", "file", "config", "flags"]
_ALIASES = {"tp": "mp"}
# Two ways to say one thing: a later source's choice replaces an earlier source's other spelling.
_RIVALS = {"warmup_steps": "warmup_fraction", "warmup_fraction": "warmup_steps"}

# A site preset's lines stay when the user adds one.
ADD_UP = ("env", "setup", "sbatch")


def option_name(key: str) -> str:
    name = key.strip().lower().lstrip("-").replace("-", "_")
    return _ALIASES.get(name, name)


class Source(NamedTuple):
    label: str
    origin: Origin
    values: Mapping[str, Any]


class Settings:
    """What was asked for, and who asked. `defaults` stand in for options that no source sets."""

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self.values: dict[str, Any] = {}
        self.setters: dict[str, Source] = {}
        self.defaults: dict[str, Any] = {}
        # `-z` raises this to 1.
        self.least_zero = 0
        self.unreadable: set[str] = set()
        self.problems: list[Problem] = []
        self.warnings: list[str] = []
        for source in sources:
            self.add(source)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, self.defaults.get(name, OPTIONS[name].default))

    def origin(self, name: str) -> Origin | None:
        return self.setters[name].origin if name in self else None

    def add(self, source: Source) -> None:
        parsed = self._parse(source)
        for name, value in parsed.items():
            if name in ADD_UP and name in self:
                value = (*(entry for entry in self[name] if entry not in value), *value)
            elif (
                self.origin(name) in ("file", "saved", "config", "flags")
                and self[name] != value
                and name != "deepspeed_keys"
            ):
                self.warnings.append(
                    f"{name} = {brief(value)} from {source.label} overrides "
                    f"{brief(self[name])} from {self.setters[name].label}."
                )
            if name in _RIVALS and _RIVALS[name] not in parsed:
                self._displace(_RIVALS[name], source)
            self.values[name], self.setters[name] = value, source
        if parsed.get("recompute", "full") != "full" and "ckpt_layers" not in parsed:
            self._displace("ckpt_layers", source)
        if "ckpt_layers" in parsed and "recompute" not in parsed and self["recompute"] != "full":
            self._displace("recompute", source)

    def require_zero(self) -> None:
        """At least stage 1, whatever an earlier source said."""
        self.least_zero = 1
        if self.origin("zero") == "flags" and self["zero"] == 0:
            self.problems.append(Problem("-z asks for ZeRO, and --zero 0 turns it off.", ({"zero": 1},)))
        elif self["zero"] == 0:
            self.add(Source("-z", "flags", {"zero": 1}))

    def with_fix(self, fix: Fix) -> "Settings":
        changed = Settings()
        changed.values, changed.setters, changed.defaults = dict(self.values), dict(self.setters), self.defaults
        changed.least_zero = self.least_zero
        changed.add(Source("the command line", "flags", fix))
        return changed

    def _displace(self, name: str, by: Source) -> None:
        if self.origin(name) in ("file", "config", "flags"):
            self.warnings.append(f"{name} from {self.setters[name].label} is overridden by {by.label}.")
        self.values.pop(name, None)

    def _parse(self, source: Source) -> dict[str, Any]:
        parsed: dict[str, Any] = {}
        for key, raw in source.values.items():
            name = option_name(key)
            if name not in OPTIONS or (name == "deepspeed_keys" and source.origin in ("file", "preset")):
                table = " Job files are flat, with no [tables]." if isinstance(raw, dict) else ""
                table = " Name it with --preset." if name == "preset" else table
                hint = "" if table else nearest(name, OPTIONS.keys() - {"deepspeed_keys"})
                self._refuse(f"{source.label} has the unknown key {brief(key)}{hint}.{table}")
            elif name in parsed:
                self._refuse(f"{source.label} sets {name} twice. Remove one of them.")
            elif raw is not None:
                try:
                    parsed[name] = OPTIONS[name].kind.parse(raw)
                except ValueError as wanted:
                    where = flag(name) if source.origin == "flags" else f"{name} in {source.label}"
                    shown = raw[0] if isinstance(raw, list | tuple) and len(raw) == 1 else raw
                    self._refuse(f"{where} must be {wanted}, not {brief(shown)}.")
                    self.unreadable.add(name)
        return parsed

    def _refuse(self, message: str) -> None:
        self.problems.append(Problem(message))
