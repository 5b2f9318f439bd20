"""Sets rehearsed peaks beside those of published fine-tuning runs.

Each run is rehearsed with the libraries that it was made with, which are installed into a side folder. With --current,
it is rehearsed with this environment's libraries instead.
"""

import argparse
import csv
import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rehearsed import SCRIPTS, rehearse, write_models

GIB = 2**30
PEFT_LENGTH_LIMIT = 768
# This is from ia3--llama-3.2-3B-default.json, beside PEFT's other results. All its runs have the same batches.
IA3_RESERVED_BYTES = 23_234_347_008
_BOTH = "peft==0.13.2 accelerate==1.0.1 bitsandbytes==0.43.3"
LIBRARIES = {
    "2025-01": f"{_BOTH} transformers==4.48.1 trl==0.13.0 tokenizers==0.21.4 huggingface_hub==0.28.1 datasets==3.2.0",
    "2024-10": f"{_BOTH} transformers==4.45.2 trl==0.11.4 tokenizers==0.20.3 huggingface_hub==0.26.2 datasets==3.0.2 "
    "liger-kernel==0.3.1 triton==3.0.0 tyro==0.8.14 docstring_parser shtab",
    "2026-07": "transformers==5.13.1 tokenizers==0.22.2 huggingface_hub==1.22.0",
    "liger": "liger-kernel==0.8.7 triton==3.9.0",
}
FSDP = """\
distributed_type: FSDP
mixed_precision: {precision}
fsdp_config:
  fsdp_version: 1
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_backward_prefetch: BACKWARD_PRE
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_cpu_ram_efficient_loading: true
  fsdp_sync_module_states: true
  fsdp_use_orig_params: false
"""


def side_folder(name: str) -> Path:
    folder = Path(sys.prefix, "rehearsed", name)
    if not folder.exists():
        installing = ["install", "--quiet", "--no-deps", "--target", folder, *LIBRARIES[name].split()]
        subprocess.run([sys.executable, "-m", "pip", *installing], check=True)
    return folder


def peft_loop(libraries: str, length: int, adapters: str) -> list[object]:
    options = ["--hardware", "l40s", "--backend", "fsdp", "--env", f"PYTHONPATH={side_folder(libraries)}"]
    return [*options, "--script", SCRIPTS / "peft_loop.py", "--", "llama-3.2-3b", length, *adapters.split()]


@functools.cache
def longest_peft_batch(folder: Path) -> int:
    """Return the length of the longest batch, which PEFT does not publish, from a run that is not in our table."""
    short, long = 640, PEFT_LENGTH_LIMIT
    low, high = (rehearse(folder, *peft_loop("2026-07", length, "IA3"))["reserved_bytes"] for length in (short, long))
    return round(short + (long - short) * (IA3_RESERVED_BYTES - low) / (high - low))


def arguments_of(run: dict[str, str], folder: Path, uses_current: bool, length: int | None) -> list[object]:
    libraries = "liger" if uses_current else run["libraries"]
    if run["measure"] == "reserved":
        return peft_loop(libraries, length or longest_peft_batch(folder), run["adapters"])
    side = ["--env", f"PYTHONPATH={side_folder(libraries)}"]
    options = ["--hardware", "a100-80gb", "--gpus", run["gpus"], "--backend", "fsdp", *side]
    if run["gpus"] != "1":
        (folder / "fsdp.yaml").write_text(FSDP.format(precision="bf16" if run["bf16"] == "1" else "'no'"))
        options += ["--accelerate-config", "fsdp.yaml"]
    flags = f"--model mistral-7b --length 4096 --method {run['method']} --per_device_train_batch_size {run['batch']}"
    flags += f" --bf16 {run['bf16']} --liger {run['gib'] == 'OOM':d} --output_dir out --report_to none"
    return [*options, "--script", SCRIPTS / "trl_sft.py", "--", *flags.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--current", action="store_true")
    parser.add_argument("--rows", type=int, nargs="*", help="Rehearse only these rows, counted from 0.")
    parser.add_argument("--peft-length", type=int, help="Give PEFT's batches this length, and do not work it out.")
    options = parser.parse_args()
    with Path(__file__).with_name("finetune_runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    errors = []
    print("| method | GPUs | batch | measure | published GiB | rehearsed GiB | error |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        for run in [runs[row] for row in options.rows] if options.rows else runs:
            found = rehearse(Path(name), *arguments_of(run, Path(name), options.current, options.peft_length))
            key = {"allocated": "peak_bytes", "reserved": "reserved_bytes"}[run["measure"]]
            if not found.get(key):
                gib, verdict = "", found.get("error") or found["errors"]
            elif run["gib"] == "OOM":
                gib, verdict = f"needs {found['needed_bytes'] / GIB:.1f}", found["outcome"]
            else:
                errors.append(found[key] / GIB / float(run["gib"]) - 1)
                gib, verdict = f"{found[key] / GIB:.2f}", f"{errors[-1]:+.1%}"
            what = f"{run['method']} {run['adapters']}".strip()
            cells = (what, run["gpus"], run["batch"], run["measure"], run["gib"], gib, verdict)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if longest_peft_batch.cache_info().currsize:
            print(f"\nPEFT's longest batch was taken to be {longest_peft_batch(Path(name))} tokens long.")
    if errors:
        print(
            f"\nThe median error is {statistics.median(map(abs, errors)):.1%}, the worst {max(map(abs, errors)):.1%}."
        )


if __name__ == "__main__":
    main()
