"""What gptlaunch adds to a launch: the wall time of an empty script, beside the bare launchers and accelerate."""

import tempfile
from pathlib import Path

from turns import BIN, medians

from launcher.hosts.gpus import find_gpus
from launcher.hosts.ports import reserve_port

ROUNDS = 5
PAIRS = (("gptlaunch on FSDP", "torchrun"), ("gptlaunch on DeepSpeed", "deepspeed"), ("accelerate launch", "torchrun"))


def commands(ranks: int) -> dict[str, list[str]]:
    with reserve_port() as holder:
        place = f"--master_addr 127.0.0.1 --master_port {holder.getsockname()[1]}"
    lines = {
        "torchrun": f"torchrun --nproc_per_node {ranks} {place} empty.py",
        "deepspeed": f"deepspeed --hostfile /dev/null --num_gpus {ranks} {place} empty.py",
        "accelerate launch": "accelerate launch --num_processes 1 empty.py",
        "gptlaunch on FSDP": f"gptlaunch run --gpus {ranks} --backend fsdp --script empty.py",
        "gptlaunch on DeepSpeed": f"gptlaunch run --gpus {ranks} --script empty.py",
    }
    # Without GPUs, accelerate starts several ranks only through MPI.
    chosen = {name: line.split() for name, line in lines.items() if ranks == 1 or "accelerate" not in name}
    return {name: [str(BIN / program), *words] for name, (program, *words) in chosen.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()
        for ranks in (1, 2)[: len(find_gpus().visible) or None]:
            times = medians(commands(ranks), ROUNDS, folder)
            for name, bare in PAIRS:
                if name in times:
                    ratio = times[name] / times[bare]
                    print(f"{ranks} rank(s)  {times[name]:5.2f} s  {ratio:4.2f}x {bare} ({times[bare]:.2f} s)  {name}")
    print("Target: 1.15x or less.")


if __name__ == "__main__":
    main()
