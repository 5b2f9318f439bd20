"""Describes each source of tokens as the workers see it. `job.json` lists these streams under `inputs`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

PARTS = ("training", "validation", "test")


class Span(NamedTuple):
    # The path is absolute, or relative to the run folder for tokenized text and for a list of shards.
    file: str
    start: int
    stop: int

    def windows(self, seq: int) -> int:
        """Count the span's windows. A window is `seq` inputs and the token after them, which begins the next."""
        return max(0, (self.stop - self.start - 1) // seq)


NO_SPAN = Span("", 0, 0)


class Stream(NamedTuple):
    label: str
    # Changes when the content does.
    identity: str
    weight: float
    dtype: str
    # One for each of `PARTS`; none for synthetic tokens.
    spans: tuple[Span, ...]
    # The identity of the validation part, if that is a file of its own.
    held_out_identity: str | None = None
    # Only before launch: how the length of text that has not been tokenized was found.
    measure: Literal["bytes", "estimated bytes"] | None = None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Stream":
        return cls(**{**saved, "spans": tuple(Span(*span) for span in saved["spans"])})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def is_only_for_validation(self) -> bool:
        """Return whether the stream comes from --val-data."""
        return bool(self.spans) and self.spans[0] == NO_SPAN

    @property
    def main_span(self) -> Span:
        return self.spans[1 if self.is_only_for_validation else 0]

    @property
    def files(self) -> dict[str, str | None]:
        """Return the stream's files, each with its identity."""
        files: dict[str, str | None] = {}
        for span in self.spans:
            if span.file:
                files.setdefault(span.file, self.held_out_identity if files else self.identity)
        return files

    def has_content_of(self, earlier: "Stream") -> bool:
        """Return whether both streams have the same content. Before 0.3 the validation file had no identity."""
        return self.identity == earlier.identity and earlier.held_out_identity in (None, self.held_out_identity)

    def has(self, part: str, seq: int) -> bool:
        return not self.spans or self.spans[PARTS.index(part)].windows(seq) > 0


def streams_of(part: str, streams: Sequence[Stream]) -> list[Stream]:
    """Return the streams that serve a part. --val-data takes the place of every other source's validation part."""
    own = [stream for stream in streams if stream.is_only_for_validation]
    if part == "validation" and own:
        return own
    return [stream for stream in streams if not stream.is_only_for_validation]


def split_spans(file: str, tokens: int, split: str) -> tuple[Span, ...]:
    training, validation, test = map(float, split.split(","))
    total = training + validation + test
    first, second = round(tokens * training / total), round(tokens * (training + validation) / total)
    return Span(file, 0, first), Span(file, first, second), Span(file, second, tokens)
