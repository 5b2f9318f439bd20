"""How long training stands still for a checkpoint, beside a save of the same state that does each thing in turn."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
# 0.7 GB a checkpoint, with enough steps between two for the threads to end.
JOB = "-l 8 -h 768 -e 12 -q 128 -b 1 -s 40 --save-every 8 --keep 1 --eval-steps 0"
# Each rank's interpreter runs this as it starts, and so measures the real trainer from within.
SITE = "import os\nif 'RANK' in os.environ:\n    import saving\n    saving.measure_this_rank()\n"
_FILE_BYTES = 2**28


def save_in_turn(state, folder: Path) -> None:
    """As gptlaunch 0.2 did: check, serialise, write, sync and hash, in files of the same size."""
    from safetensors.numpy import save

    from launcher.store.files import write_durably

    def write(tensors: dict) -> None:
        content = save(tensors)
        write_durably(folder / str(len(os.listdir(folder))), content)
        hashlib.sha256(content)
        tensors.clear()

    folder.mkdir()
    state.is_finite()
    pending = {}
    for name, start, kinds in state._own_stretches():
        pending |= {f"{name}/{kind}/{start}": values.cpu().numpy() for kind, values in kinds.items()}
        if sum(values.nbytes for values in pending.values()) >= _FILE_BYTES:
            write(pending)
    write(pending)


def measure_this_rank() -> None:
    from launcher.worker.trainer import Trainer

    save = Trainer._save

    def timed(trainer: Trainer) -> None:
        trainer.saver.wait()
        scratch = trainer.folder.path / f"in-turn-{trainer.ranks.rank}"
        seconds = []
        for work in (lambda: save_in_turn(trainer.state, scratch), lambda: save(trainer)):
            trainer.ranks.barrier()
            began = time.perf_counter()
            work()
            trainer.ranks.barrier()
            seconds.append(time.perf_counter() - began)
            shutil.rmtree(scratch, ignore_errors=True)
        if trainer.ranks.rank == 0:
            with (trainer.folder.path / "pauses").open("a") as file:
                print(json.dumps(seconds), file=file)

    Trainer._save = timed


def main() -> None:
    for options in ("--backend deepspeed -g 1", "--backend fsdp -g 1", "--backend colossalai -g 1"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sitecustomize.py").write_text(SITE)
            env = os.environ | {"PYTHONPATH": f"{folder}:{Path(__file__).parent}"}
            words = [GPTLAUNCH, "run", *f"{JOB} {options}".split(), "--out", f"{folder}/run"]
            subprocess.run(words, env=env, check=True, capture_output=True)
            pauses = [json.loads(line) for line in Path(folder, "run/pauses").read_text().splitlines()]
        ratios = [ours / in_turn for in_turn, ours in pauses]
        in_turn_s, ours_s = (median(column) for column in zip(*pauses, strict=True))
        print(
            f"{options}: {ours_s:.2f} s beside {in_turn_s:.2f} s, "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
