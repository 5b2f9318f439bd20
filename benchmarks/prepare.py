"""`gptlaunch prepare` beside the tokenizer library's bare batch call, and its memory at ten times the input."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import pyarrow.json
import pyarrow.parquet

from launcher.data.builtin import builtin_text
from launcher.store.huggingface.hub import GPT2

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
SMALL_MB = 10
ROUNDS = 7
FORMS = (".jsonl", ".parquet")
# Only the batch calls are timed: the documents are already in memory, and no token is kept or written.
BARE = f"""
import json, sys, time
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_pretrained({GPT2!r})
documents = [json.loads(line)["text"] for line in open(sys.argv[1])]
began = time.perf_counter()
for start in range(0, len(documents), 1000):
    tokenizer.encode_batch_fast(documents[start : start + 1000])
print(time.perf_counter() - began)
"""


def write_corpus(path: Path, megabytes: int) -> None:
    text, chance = builtin_text(), random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            start = chance.randrange(len(text) - 4000)
            file.write(json.dumps({"text": text[start : start + chance.randint(200, 4000)]}) + "\n")
    # In one row group, which is the hardest to stream.
    table = pyarrow.json.read_json(path)
    pyarrow.parquet.write_table(table, path.with_suffix(".parquet"), row_group_size=len(table))


def run_prepare(corpus: Path) -> tuple[float, float]:
    """The whole command's seconds, and its peak memory in MB."""
    began = time.perf_counter()
    command = [GPTLAUNCH, "prepare", str(corpus), "--out", str(corpus.with_suffix("")), "--overwrite"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def run_bare(corpus: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", BARE, corpus], stderr=subprocess.DEVNULL))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        # Elsewhere, since a child's peak memory begins at its parent's.
        with ProcessPoolExecutor(1) as pool:
            list(pool.map(write_corpus, (small, large), (SMALL_MB, 10 * SMALL_MB)))
        for form in FORMS:
            small_memory = run_prepare(small.with_suffix(form))[1]
            # Taking turns spreads any drift of the machine over both.
            rounds = [(*run_prepare(large.with_suffix(form)), run_bare(large)) for _ in range(ROUNDS)]
            seconds, large_memory, _ = map(median, zip(*rounds, strict=True))
            shares = sorted(bare / ours for ours, _, bare in rounds)
            print(f"prepare from {form}: {10 * SMALL_MB / seconds:.1f} MB/s, start-up included")
            print(f"  {median(shares):.0%} of the speed of encode_batch_fast alone (target: 85% or more)")
            print(f"  single rounds: {shares[0]:.0%} to {shares[-1]:.0%}")
            print(f"  peak memory: {small_memory:.0f} MB for {SMALL_MB} MB, {large_memory:.0f} MB for ten times that")


if __name__ == "__main__":
    main()
