"""Reads data once from its start to its end, for `gptlaunch eval`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.data.dataset import Dataset
from launcher.data.locate import SYNTHETIC
from launcher.data.tokenizer import Tokenizer
from launcher.data.tokens.reader import Tokens
from launcher.job.spec import Job
from launcher.problems import Refusal


class WholeData:
    def __init__(
        self, values: Sequence[str], tokenizer: Tokenizer | None, scratch: Path, token_dtype: str | None
    ) -> None:
        """Open the data with the model's `tokenizer`. Text is tokenized into `scratch`."""
        dataset = Dataset(values, None, tokenizer, fallback=lambda: None, token_dtype=token_dtype, wants_held_out=True)
        for source in dataset.sources:
            if source.label == SYNTHETIC or source.weight is not None:
                raise Refusal("eval reads each --data once, so it takes neither weights nor synthetic. Name the files.")
            if source.text and tokenizer is None:
                raise Refusal(f"The model has no tokenizer.json to read {source.label} with. Give token files.")
        if tokenizer and dataset.tokenizer and dataset.tokenizer.identity != tokenizer.identity:
            raise Refusal(
                f"--data was prepared with the tokenizer {dataset.tokenizer.name}, and the model has another. "
                f"Prepare it again with --tokenizer {tokenizer.name}."
            )
        self.warnings = list(dataset.advise_on_files())
        streams = dataset.streams(Job(split="1,0,0"), use_held_out=False, run_folder=scratch)
        self._files = [Tokens(stream, "training", scratch) for stream in streams]
        # The first token of a file has nothing to be predicted from.
        self.targets = sum(max(0, len(tokens) - 1) for tokens in self._files)
        if not self.targets:
            raise Refusal("--data has fewer than two tokens. Give more.")

    def windows(self, seq: int, targets: int, vocab: int) -> Iterator[NDArray[np.int64]]:
        """Yield windows that each begin with the last token of the one before, as in training.

        A file's last window may be shorter.
        """
        for tokens in self._files:
            for start in range(0, len(tokens) - 1, seq):
                count = min(seq, len(tokens) - 1 - start, targets)
                if not count:
                    return
                window = tokens.read(start, count + 1)
                if stray := tokens.describe_stray(window, start, vocab):
                    raise Refusal(f"{stray}, and the model knows ids up to {vocab - 1}.")
                targets -= count
                yield window
