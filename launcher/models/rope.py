"""Computes how fast rotary positions turn each pair of a head's values, and scales that to more tokens."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

UNSCALED = "none"
_ORIGINAL = "original_max_position_embeddings"
# These are each scaling's keys in Hugging Face's configs beside `factor`, with their defaults.
# A key whose default is None has to be stated.
_KEYS: dict[str, dict[str, float | None]] = {
    "linear": {},
    "llama3": {_ORIGINAL: 8192, "low_freq_factor": 1, "high_freq_factor": 4},
    # An attention factor of 0 stands for the one that follows from `factor`.
    "yarn": {_ORIGINAL: None, "beta_fast": 32, "beta_slow": 1, "attention_factor": 0},
}
_SPELLING = "none, linear:FACTOR, llama3:FACTOR, yarn:FACTOR:ORIGINAL_POSITIONS, or Hugging Face's object in JSON"


class RopeScaling(NamedTuple):
    kind: str = UNSCALED
    factor: float = 1.0
    # This holds every key that `_KEYS` has for the kind.
    details: Mapping[str, float] = {}

    @classmethod
    def parse(cls, raw: Any) -> Self:
        """Parse an option's value. Raise ValueError with the words that complete "it must be ..."."""
        try:
            stated = _as_object(raw)
        except (ValueError, RecursionError):
            raise ValueError(_SPELLING) from None
        try:
            return cls.from_config(stated)
        except ValueError as fault:
            raise ValueError(f"{_SPELLING} (this one has {fault})") from None

    @classmethod
    def from_config(cls, stated: Mapping[str, Any]) -> Self:
        """Read Hugging Face's object. Raise ValueError with the words that complete "it has ..."."""
        values = {key: value for key, value in stated.items() if value is not None}
        older_name = values.pop("type", "default")
        kind = values.pop("rope_type", older_name)
        if kind in ("default", UNSCALED) and not values:
            return cls()
        if not isinstance(kind, str) or kind not in _KEYS:
            raise ValueError(f"the rotary scaling {kind!r}, and only {', '.join(_KEYS)} are built in")
        if values.get("truncate") is True:
            del values["truncate"]
        known = {"factor": None, **_KEYS[kind]}
        for key, value in values.items():
            if key not in known:
                raise ValueError(f"{key} = {value!r} in its {kind} scaling, which is not built in")
            if type(value) not in (int, float) or not 0 < value < 1e12:
                raise ValueError(f"{key} = {value!r} in its {kind} scaling, which is not a number above 0")
        details: dict[str, Any] = known | values
        if missing := [key for key, value in details.items() if value is None]:
            raise ValueError(f"no {missing[0]} in its {kind} scaling")
        if details.get(_ORIGINAL, 1) % 1:
            raise ValueError(f"{_ORIGINAL} = {details[_ORIGINAL]}, which is not a whole number")
        if details["factor"] < 1:
            raise ValueError(f"a factor below 1 in its {kind} scaling")
        if kind == "llama3" and details["low_freq_factor"] >= details["high_freq_factor"]:
            raise ValueError("a low_freq_factor that is not below its high_freq_factor")
        factor = float(details.pop("factor"))
        return cls(kind, factor, {key: int(value) if key == _ORIGINAL else value for key, value in details.items()})

    def to_config(self) -> dict[str, Any] | None:
        if self.kind == UNSCALED:
            return None
        config: dict[str, Any] = {"rope_type": self.kind, "factor": self.factor}
        for key, value in self.details.items():
            if value:
                config[key] = value if key == _ORIGINAL else float(value)
        return config

    @property
    def unusual_keys(self) -> list[str]:
        return [key for key, value in self.details.items() if value != _KEYS[self.kind][key]]

    def __str__(self) -> str:
        """Return the shortest spelling that `parse` reads. Equal scalings have the same one."""
        if self.kind == UNSCALED:
            return UNSCALED
        short = f"{self.kind}:{self.factor!r}".removesuffix(".0")
        if not self.unusual_keys:
            return short
        if self.unusual_keys == [_ORIGINAL]:
            return f"{short}:{self.details[_ORIGINAL]}"
        return json.dumps(self.to_config())

    @property
    def amplitude(self) -> float:
        """Return the factor for both queries and keys, by which YaRN sharpens attention."""
        if self.kind != "yarn":
            return 1.0
        return self.details["attention_factor"] or 1 + 0.1 * math.log(self.factor)

    def frequencies(self, theta: float, head_width: int) -> list[float]:
        """Return each pair's frequency, in radians per token."""
        frequencies = []
        for pair in range(head_width // 2):
            unscaled = theta ** (-2 * pair / head_width)
            slowed = min(1.0, max(0.0, self._slowed_share(pair, theta, head_width)))
            frequencies.append(unscaled * (1 - slowed + slowed / self.factor))
        return frequencies

    def _slowed_share(self, pair: int, theta: float, head_width: int) -> float:
        """Return how much of the factor applies to a pair.

        Pairs that turn often within the original positions keep their speed. The slowest get the whole factor.
        """
        if self.kind in (UNSCALED, "linear"):
            return 1.0
        turns_of_first = self.details[_ORIGINAL] / (2 * math.pi)
        if self.kind == "llama3":
            turns: float = turns_of_first * theta ** (-2 * pair / head_width)
            few, many = self.details["low_freq_factor"], self.details["high_freq_factor"]
            return (many - turns) / (many - few)

        def pair_that_makes(turns: float) -> float:
            return head_width / 2 * math.log(turns_of_first / turns, theta)

        first = max(0, math.floor(pair_that_makes(self.details["beta_fast"])))
        last = min(head_width - 1, math.ceil(pair_that_makes(self.details["beta_slow"])))
        if first == last:
            return float(pair > first)
        return (pair - first) / (last - first)


def _as_object(raw: Any) -> Mapping[str, Any]:
    if isinstance(raw, dict):
        return raw
    text = str(raw).strip()
    if text.startswith("{"):
        return dict(json.loads(text))
    kind, *numbers = text.lower().split(":")
    if len(numbers) > 2:
        raise ValueError(text)
    return {"rope_type": kind, **dict(zip(("factor", _ORIGINAL), map(float, numbers), strict=False))}
