"""Measures a `--data` file of text before it is tokenized, and writes its tokens into the run folder."""

import contextlib
import shutil
from collections.abc import Generator, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.data.builtin import builtin_text
from launcher.data.tokenizer import Tokenizer
from launcher.data.tokens.fingerprints import identify, sampled_blocks
from launcher.store.files import write_whole

# A dry run reads up to `_READ_BYTES` of a text, and tokenizes it only if it is no longer than `_COUNTED_BYTES`.
_READ_BYTES = 2**22
_COUNTED_BYTES = 2**18


class Length(NamedTuple):
    size: int
    dtype: str = "uint8"
    # None if `size` counts tokens.
    measure: Literal["bytes", "estimated bytes"] | None = None


class TextSource:
    def __init__(self, path: Path | None, tokenizer: Tokenizer) -> None:
        """Identify the text at `path`, or the built-in text if that is None."""
        self._path, self._tokenizer = path, tokenizer
        self._counted: Length | None = None
        content = sampled_blocks(path) if path else [builtin_text().encode()]
        self._size = path.stat().st_size if path else len(content[0])
        self.identity = identify(tokenizer.identity, *tokenizer.begin_ids, self._size, *content)
        self.file = f"data/{self.identity}.bin"
        # The built-in text with the byte tokenizer is stored as it is, with no end-of-text token.
        self._is_raw = path is None and tokenizer.is_bytes

    def _documents(self) -> Generator[Iterator[str], None, None]:
        if self._path is None:
            yield iter([builtin_text()])
            return
        from launcher.data.corpus import Corpus

        yield from Corpus([self._path]).documents()

    def known_length(self) -> Length:
        """Return the length as far as it can be known without much reading."""
        if self._is_raw:
            return Length(self._size)
        if self._counted:
            return self._counted
        length = self._bytes
        if length.measure == "bytes" and self._tokenizer.is_bytes:
            return Length(length.size)
        if length.measure == "bytes" and length.size <= _COUNTED_BYTES:
            return self.count(None)
        return length

    @cached_property
    def _bytes(self) -> Length:
        """Return the size in bytes, plus one for each document's end, so that a byte tokenizer gives as many tokens."""
        if self._path is None:
            return Length(self._size + 1, measure="bytes")
        from launcher.data.corpus import Corpus

        corpus, size = Corpus([self._path]), 0
        with contextlib.closing(corpus.documents()) as documents:
            for document in documents:
                before = size
                for block in document:
                    size += len(block.encode())
                    if size > _READ_BYTES:
                        share = corpus.bytes_read / corpus.total_bytes
                        return Length(round(size / share) if share else size, measure="estimated bytes")
                size += size > before
        return Length(size, measure="bytes")

    def count(self, earlier_run: Path | None) -> Length:
        """Return the exact length in tokens. That tokenizes all of the text, unless `earlier_run` already has."""
        from launcher.data.prepare import count_tokens

        if self._is_raw:
            return Length(self._size)
        if earlier_run and (earlier_run / self.file).exists():
            self._counted = self.tokenize(earlier_run)
        self._counted = self._counted or Length(count_tokens(self._documents(), self._tokenizer))
        return self._counted

    def tokenize(self, run_folder: Path) -> Length:
        from launcher.data.prepare import prepare
        from launcher.data.tokens.megatron import open_token_file

        path = run_folder / self.file
        if self._is_raw:
            path.parent.mkdir(exist_ok=True)
            write_whole(path, builtin_text().encode())
            return Length(self._size)
        if not path.exists():
            for unfinished in path.parent.glob(f".{path.stem}-*"):
                shutil.rmtree(unfinished)
            prepare(self._documents(), self._tokenizer, path.with_suffix(""))
        file = open_token_file(path.with_suffix(""))
        return Length(file.tokens, file.dtype)
