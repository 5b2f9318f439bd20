"""How long it takes to group the stacks of 1,024 ranks and to word the result, beside merely splitting their lines."""

import faulthandler
import tempfile
import time
from collections.abc import Callable
from statistics import median

from launcher.supervisor.stacks import RankStack, grouped, in_full

RANKS = 1024
# About as deep as a Trainer's forward pass.
DEPTH = 60


def own_stack(depth: int) -> str:
    if depth:
        return own_stack(depth - 1)
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1000 * median(times)


def measure(case: str, texts: list[str]) -> None:
    stacks = [RankStack(rank, f"gpu{rank // 8:03}", text) for rank, text in enumerate(texts)]
    ours = milliseconds(lambda: in_full(grouped(stacks)))
    floor = milliseconds(lambda: [[line.split() for line in text.splitlines()] for text in texts])
    print(f"{case}: {ours:.0f} ms, {ours / floor:.1f} times the {floor:.0f} ms of splitting their lines")


if __name__ == "__main__":
    usual = own_stack(DEPTH)
    measure("one odd rank", [usual] * (RANKS - 1) + [own_stack(DEPTH // 2)])
    measure("no two alike", [usual.replace(" in own_stack", f" in step_{rank}", 1) for rank in range(RANKS)])
