import dataclasses
from pathlib import Path

import pytest

from launcher.job.options import OPTIONS
from launcher.job.other_names import TABLE, spellings
from launcher.problems import near_words
from tests.support.commands import refusal

MEANT = {
    "learning_rate": "lr",
    "learning_rat": "lr",
    "per_device_train_batch_size": "batch",
    "num_hidden_layers": "layers",
    "tensor-model-parallel-size": "mp",
    "n_embd": "hidden",
    "max_iters": "steps",
    "train_batch_size": "global_batch",
    "nproc_per_node": "gpus",
    "gres": "gpus",
    "qos": "sbatch",
    "output_dir": "out",
    "weight_decy": "weight_decay",
    "stesp": "steps",
}


@pytest.mark.parametrize(("typed", "meant"), MEANT.items())
def test_another_tools_name_or_a_slip_gets_our_option(typed, meant):
    Path("job.toml").write_text(f"{typed} = 1")
    assert f"(did you mean {meant}?" in refusal("--job job.toml")
    assert f"(did you mean {meant}?" in refusal(f"--vary {typed}=1,2", command="compare")
    assert f"(did you mean --{meant.replace('_', '-')}?" in refusal(f"--{typed} 1")


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("run --bf16", "--precision bf16"),
        ("run --gradient_checkpointing", "--recompute full"),
        ("run --global_batch 8", "--global-batch"),
        ("run --no-sav", "--no-save"),
        ("run -o '--learning_rate 1'", "--lr"),
        ("compare --variant '--n_layer 2'", "--layers"),
        ("plan --hardware h100", "h100-80gb"),
        ("plan --hardware H100", "h100-80gb"),
        ("plan --hardware a100", "a100-40gb or a100-80gb"),
        ("plan --hardware 4090", "rtx-4090"),
        ("plan --preset llama-70b", "llama3.1-70b"),
        ("prepare a.txt --output x", "--out"),
        ("run -A physics", "--account"),
        ("run --no-gradient-checkpointing", "--recompute none"),
        ("run --config a.toml", "--job or --deepspeed-config or --accelerate-config"),
        ("prepare a.txt --text_column body", "--field"),
        ("run --eval_strategy steps", "--eval-every"),
        ("run -N 4", "--nodes"),
        ("ls", "list"),
        ("resume", "run --resume"),
        ("sweep", "compare"),
        ("staus", "status"),
    ],
)
def test_what_is_offered(command, meant):
    assert f"(did you mean {meant}?)" in refusal(command=command)


@pytest.mark.parametrize(
    "command",
    [
        *("run --label_smoothing 0.1", "run --dataloader_num_workers 2", "status --learning_rate 1", "lint", "deploy"),
        *("run --data_parallel_size 2", "run --eval_batch_size 2", "run --per_device_eval_batch_size 2"),
        *("run --no-resume", "run --no-deepspeed"),
        *("plan --hardware p100", "plan --hardware h800", "plan --hardware t4", "plan --preset llama3.1-13b"),
    ],
)
def test_nothing_is_offered_when_nothing_is_near(command):
    assert "did you mean" not in refusal(command=command)


def test_a_word_of_any_length_is_judged():
    assert near_words("", OPTIONS) == near_words("x" * 10**6, OPTIONS) == []


def test_each_row_names_an_option_and_a_value_that_it_takes():
    for row in TABLE:
        if row.value is not None:
            OPTIONS[row.option].kind.parse(row.value)
    assert {row.option for row in TABLE} <= OPTIONS.keys()


def test_the_other_tools_really_have_those_names():
    import transformers
    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher.runner import parse_args
    from deepspeed.runtime import constants
    from torch.distributed.run import get_args_parser

    def unknown(tool, known):
        return {spelling for spelling, _ in spellings(tool)} - set(known)

    configs = transformers.MistralConfig(), transformers.MixtralConfig(), transformers.Qwen3MoeConfig()
    flags = [*vars(parse_args(["train.py"]))]
    for parser in (get_args_parser(), launch_command_parser()):
        flags += vars(parser.parse_args(["train.py"]))
    assert unknown("trainer", [field.name for field in dataclasses.fields(transformers.TrainingArguments)]) == set()
    assert unknown("model_config", [key for config in configs for key in config.to_dict()]) == set()
    assert unknown("deepspeed", [value for value in vars(constants).values() if isinstance(value, str)]) == set()
    assert unknown("launchers", flags) == set()


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("--eval_steps 2", "The Trainer's eval_steps is our eval_every"),
        ("-m train", "give its name to --script"),
        ("--data a.parquet b.parquet", "to repeat --data"),
    ],
)
def test_a_habit_from_another_tool_is_explained(typed, answer):
    assert answer in refusal(typed)
