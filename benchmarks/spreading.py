"""What --cp and --ep take off one rank: its saved activations, and its experts' weights."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

GPTLAUNCH = str(Path(sys.executable).with_name("gptlaunch"))
MODEL = "--arch llama -l 4 -h 256 -e 8 --kv-heads 2 -q 2048 -b 1 -s 1 --eval-steps 0 --no-save --backend fsdp"
EXPERTS = "--experts 8 --expert-ffn 256"
# Each rank's interpreter runs this as it starts, and so measures the real trainer from within.
SITE = "import os\nif 'RANK' in os.environ:\n    import spreading\n    spreading.measure_this_rank()\n"


def measure_this_rank() -> None:
    import torch

    from launcher.worker.engines.base import Engine

    micro_loss = Engine.micro_loss

    def measured(engine: Engine, model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        saved = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = micro_loss(engine, model, tokens)
        pieces = [piece for slab in engine.slabs() for piece in slab.pieces]
        experts = sum(piece.length for piece in pieces if engine.job.model_spec.is_of_experts(piece.name))
        found = {"activations": sum(saved.values()), "experts": experts}
        Path(engine.job.out, f"measured-{engine.ranks.rank}").write_text(json.dumps(found))
        return loss

    Engine.micro_loss = measured


def fullest_rank(options: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SITE)
        env = os.environ | {"PYTHONPATH": f"{folder}:{Path(__file__).parent}"}
        words = f"{MODEL} {options} --device cpu --zero 0".split()
        subprocess.run([GPTLAUNCH, "run", *words, "--out", f"{folder}/run"], env=env, check=True, capture_output=True)
        ranks = [json.loads(path.read_text()) for path in Path(folder, "run").glob("measured-*")]
    return {key: max(rank[key] for rank in ranks) for key in ranks[0]}


def main() -> None:
    for name, model in (("dense", ""), ("with experts", EXPERTS)):
        whole, split = fullest_rank(model), fullest_rank(f"{model} -g 4 --cp 4")
        share = split["activations"] / whole["activations"]
        print(f"saved activations, {name}: {whole['activations'] / 2**20:.1f} MiB at --cp 1")
        print(f"  {share:.3f} times that at --cp 4 (target: 0.35 or less)")
    spread = fullest_rank(f"{EXPERTS} -g 4 --ep 4")
    print(f"expert weights at --ep 4: {spread['experts'] / whole['experts']:.3f} times those at --ep 1 (target: 0.25)")
    print(f"  saved activations of the fullest rank: {spread['activations'] / whole['activations']:.2f} times")


if __name__ == "__main__":
    main()
