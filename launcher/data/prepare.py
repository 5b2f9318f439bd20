"""Tokenizes documents into token files."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.data.names import PREPARED_SUFFIXES
from launcher.data.tokenizer import Tokenizer
from launcher.data.tokens.megatron import TokenWriter, beside
from launcher.migrations import Format
from launcher.problems import Refusal
from launcher.store.files import write_durably

_LONGEST_PIECE_CHARS = 2**21
# The tokenizer is faster while each core's share of a batch stays in its cache.
_BATCH_CHARS = min(_LONGEST_PIECE_CHARS, 2**16 * (os.cpu_count() or 1))
_BATCH_PIECES = 8192
_SEAM_CHARS = 128
_WORD_START = re.compile(r"(?<=\S)\s")


class Preparation(NamedTuple):
    documents: int
    empty_documents: int
    tokens: int
    dtype: str


class NoText(Refusal):
    pass


class _Piece(NamedTuple):
    text: str
    begins_document: bool
    ends_document: bool


def prepare(
    documents: Iterable[Iterator[str]],
    tokenizer: Tokenizer,
    prefix: Path,
    on_batch: Callable[[int], None] | None = None,
    describe_inputs: Callable[[], object] | None = None,
) -> Preparation:
    """Tokenize the documents, and write all of the files beside `prefix`, or none.

    `on_batch` is called with the number of tokens written so far.
    """
    if tokenizer.end_id is None:
        raise Refusal(
            f"The tokenizer {tokenizer.name} names no end-of-text token. Use `gptlaunch prepare --eot TOKEN`."
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{prefix.name}-", dir=prefix.parent) as scratch:
        draft = Path(scratch, "draft")
        result = _write_tokens(documents, tokenizer, draft, on_batch)
        notes = {
            "format": Format.TOKEN_NOTES.version,
            "tokenizer": tokenizer.name,
            "vocab": tokenizer.vocab,
            **result._asdict(),
        }
        notes |= {"tokenizer_identity": tokenizer.identity, "end_id": tokenizer.end_id}
        notes |= {"begin_ids": tokenizer.begin_ids, "special_tokens": tokenizer.takes_special_tokens}
        if describe_inputs:
            notes["inputs"] = describe_inputs()
        write_durably(beside(draft, ".gptlaunch.json"), json.dumps(notes, indent=2).encode())
        write_durably(beside(draft, ".tokenizer.json"), tokenizer.to_bytes())
        beside(prefix, ".bin").unlink(missing_ok=True)
        for suffix in PREPARED_SUFFIXES:
            beside(draft, suffix).replace(beside(prefix, suffix))
    return result


def _write_tokens(
    documents: Iterable[Iterator[str]], tokenizer: Tokenizer, draft: Path, on_batch: Callable[[int], None] | None
) -> Preparation:
    assert tokenizer.end_id is not None
    writer = TokenWriter(draft, tokenizer.vocab)
    begin, end = writer.packed(tokenizer.begin_ids), writer.packed([tokenizer.end_id])
    pieces = _Pieces(documents, tokenizer)
    with writer.writing():
        for batch, encoded in _encode_ahead(_batches(pieces), tokenizer):
            for piece, tokens in zip(batch, encoded, strict=True):
                if piece.begins_document and not _spells_beginning(tokens, tokenizer):
                    writer.append_packed(begin)
                if tokenizer.is_bytes:
                    writer.append(tokens)
                else:
                    writer.append_packed(writer.packed(tokens.ids))
                if piece.ends_document:
                    writer.append_packed(end)
                    writer.end_document()
            if on_batch:
                on_batch(writer.tokens)
    if not writer.documents:
        raise NoText("The input holds no text. Name files that do.")
    return Preparation(writer.documents, pieces.empty_documents, writer.tokens, writer.dtype)


def _spells_beginning(encoding: Any, tokenizer: Tokenizer) -> bool:
    """Return whether the text already begins with the BOS, as a chat in its template does."""
    begin = tokenizer.begin_ids
    return bool(begin and tokenizer.takes_special_tokens and encoding.ids[: len(begin)] == begin)


def count_tokens(documents: Iterable[Iterator[str]], tokenizer: Tokenizer) -> int:
    """Return how many tokens `prepare` would write."""
    count = 0
    for batch, encoded in _encode_ahead(_batches(_Pieces(documents, tokenizer)), tokenizer):
        count += sum(map(len, encoded)) + sum(piece.ends_document for piece in batch) * (1 + len(tokenizer.begin_ids))
    return count


class _Pieces:
    def __init__(self, documents: Iterable[Iterator[str]], tokenizer: Tokenizer) -> None:
        self._documents, self._tokenizer = documents, tokenizer
        self.empty_documents = 0

    def __iter__(self) -> Iterator[_Piece]:
        for blocks in self._documents:
            held = next(blocks, "")
            self.empty_documents += not held
            is_first = True
            for block in blocks:
                done, held = _cut(held, block, self._tokenizer)
                yield _Piece(done, is_first, False)
                is_first = False
            if held:
                yield _Piece(held, is_first, True)


def _cut(held: str, block: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """Divide `held + block` at a place where tokenizing the two sides apart changes no token."""
    if tokenizer.is_bytes:
        return held, block

    def ids(text: str) -> list[int]:
        return list(tokenizer.encode([text])[0].ids)

    text = held + block
    places = [found.start() for found in islice(_WORD_START.finditer(text, len(held), len(text) - _SEAM_CHARS), 16)]
    for place in places or range(len(held), min(len(held) + 16, len(text) - _SEAM_CHARS)):
        left, right = text[max(0, place - _SEAM_CHARS) : place], text[place : place + _SEAM_CHARS]
        # Tokenizers that put a space before every text need the space at the seam taken away.
        for skip in (0, 1):
            if ids(left) + ids(right[skip:]) == ids(left + right):
                return text[:place], text[place + skip :]
    return ("", text) if len(text) < _LONGEST_PIECE_CHARS else (held, block)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _encode_ahead(batches: Iterable[list[_Piece]], tokenizer: Tokenizer) -> Iterator[tuple[list[_Piece], list[Any]]]:
    """Yield each batch with its encodings.

    The library encodes one batch on all cores while this thread writes the last and reads the next.
    """

    def encode(batch: list[_Piece]) -> tuple[list[_Piece], list[Any]]:
        if tokenizer.is_bytes:
            return batch, [np.frombuffer(piece.text.encode(), np.uint8) for piece in batch]
        return batch, tokenizer.encode([piece.text for piece in batch])

    with ThreadPoolExecutor(1) as pool:
        previous = pool.submit(encode, [])
        for batch in batches:
            current = pool.submit(encode, batch)
            yield previous.result()
            previous = current
        yield previous.result()
