"""Times this CPU's best matrix product in a job's precision. MFU is reckoned against it."""

import os
import timeit
from functools import partial
from pathlib import Path

import torch

from launcher.store.files import write_json
from launcher.store.run.folder import RunFolder
from launcher.worker.cpu import speed_up_16_bit_math
from launcher.worker.engines.base import DTYPES

_SIDE = 1440


def peak_tflops(precision: str) -> float:
    speed_up_16_bit_math(precision)
    # Where 16-bit products are widened, fp32 is the faster, and so the peak.
    squares = [torch.randn(_SIDE, _SIDE).to(DTYPES[name]) for name in {precision, "fp32"}]
    seconds = min(min(timeit.repeat(partial(torch.mm, square, square), number=1, repeat=15)) for square in squares)
    return 2 * _SIDE**3 / seconds / 1e12


def main() -> None:
    folder = RunFolder(Path(os.environ["GPTLAUNCH_JOB"]).parent)
    write_json(folder.path / "peak.json", {"tflops": peak_tflops(folder.read_job().job.precision)})
