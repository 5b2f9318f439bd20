"""What following the Trainer adds to its step, and what sealing adds to its save.

A shared machine drifts by more than 2% between runs. So the time inside gptlaunch's own code is measured too.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from turns import BIN

from launcher.hosts.gpus import find_gpus

ROUNDS = 5
STEPS = 20


def ours(module: str):
    return sys.modules[f"_gptlaunch.worker.scripts.{module}"]


def add_time(owner: type, name: str, seconds: list[float]) -> None:
    """Add the time of each call to the list's last entry."""
    method = getattr(owner, name)

    def timed(*given: object, **named: object) -> object:
        began = time.perf_counter()
        answer = method(*given, **named)
        seconds[-1] += time.perf_counter() - began
        return answer

    setattr(owner, name, timed)


def train(folder: Path, shape: dict, callbacks: list, **arguments: object) -> None:
    import torch
    import transformers

    config = transformers.GPT2Config(**shape)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (512, config.n_positions))]
    given = transformers.TrainingArguments(str(folder), use_cpu=not torch.cuda.is_available(), **arguments)
    transformers.Trainer(transformers.GPT2LMHeadModel(config), given, train_dataset=rows, callbacks=callbacks).train()


def time_steps(folder: Path) -> list[float]:
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            beginnings.append(time.perf_counter())
            own_seconds.append(0.0)

    beginnings: list[float] = []
    own_seconds = [0.0]
    for name in ("on_step_begin", "on_step_end", "on_log"):
        add_time(ours("hugging_face.callback").TrainerCallback, name, own_seconds)
    for name in ("add_loss", "add_tokens"):
        add_time(ours("training").Training, name, own_seconds)
    # Our audit hook cannot be wrapped, so its calls are counted and priced.
    audit_s = timeit.timeit(lambda: sys.audit("benchmark"), number=10**5) / 10**5
    audits = itertools.count()
    sys.addaudithook(lambda *_: len(beginnings) == 3 and next(audits))

    small = {"vocab_size": 2048, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    shape = {} if torch.cuda.is_available() else small
    train(folder, shape, [Clock()], max_steps=STEPS, per_device_train_batch_size=4, save_strategy="no")
    steps = [later - earlier for earlier, later in itertools.pairwise(beginnings[2:])]
    return [statistics.median(steps), statistics.median(own_seconds[3:]) + next(audits) * audit_s]


def time_save(folder: Path) -> list[float]:
    """Save GPT-2's 124 million parameters and their moments once."""
    import transformers

    whole, writing, tidying = [0.0], [0.0], [0.0]
    add_time(ours("hugging_face.callback").TrainerCallback, "_save", whole)
    add_time(transformers.Trainer, "_save_checkpoint", writing)
    add_time(ours("link").Link, "_tidy", tidying)
    train(folder, {"n_positions": 32}, [], max_steps=1, per_device_train_batch_size=1)
    return [writing[0], whole[0] - writing[0], tidying[0]]


def measure(what: str, ranks: int, switch: str = "--integrations") -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [BIN / "gptlaunch", "run", "--gpus", str(ranks), "--backend", "fsdp", switch, "--script", __file__]
        subprocess.run([*command, "--", what, f"{folder}/model"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "result.json").read_text())


def main() -> None:
    for ranks in (1, 2)[: len(find_gpus().visible) or None]:
        turns = [(measure("steps", ranks), measure("steps", ranks, "--no-integrations")) for _ in range(ROUNDS)]
        followed = statistics.median(step for (step, _), _ in turns)
        alone = statistics.median(step for _, (step, _) in turns)
        inside = statistics.median(own for (_, own), _ in turns)
        print(
            f"{ranks} rank(s)  {followed / alone:5.3f}x the Trainer's own step of {1000 * alone:.0f} ms; "
            f"{1000 * inside:.2f} ms, or {inside / alone:.2%}, inside the integration"
        )
        saves = [measure("save", ranks) for _ in range(ROUNDS)]
        writing, sealing, tidying = map(statistics.median, zip(*saves, strict=True))
        print(
            f"{ranks} rank(s)  sealing takes {1000 * sealing:.0f} ms, or {sealing / writing:.1%} of the Trainer's save "
            f"of {writing:.2f} s; flushing and checksums take {tidying:.2f} s beside the training"
        )
    print("Targets: under 1% of a step inside the integration, and under 5% of a save.")


if __name__ == "__main__":
    if sys.argv[1:]:
        result = {"steps": time_steps, "save": time_save}[sys.argv[1]](Path(sys.argv[2]))
        if os.environ["RANK"] == "0":
            Path("result.json").write_text(json.dumps(result))
    else:
        main()
