"""Implements `gptlaunch generate`."""

import click

from launcher.cli.options.trained_model import device_option, opened, source_argument
from launcher.cli.terminal import output
from launcher.problems import Refusal


@click.command()
@source_argument
@click.option("--prompt", required=True, metavar="TEXT", help="The text to go on from.")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, in the model's chat template.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The most tokens to add. [64, if they fit]")
@click.option("--temperature", type=float, default=0.0, metavar="X", help="0 is greedy. [0]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="For sampling. [1234]")
@device_option
@output.json_option
def generate(
    source: str,
    prompt: str,
    chat: bool,
    max_tokens: int | None,
    temperature: float,
    seed: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Have a run's newest checkpoint, or a Hugging Face model, continue a prompt."""
    if not (temperature == 0 or 1e-4 <= temperature <= 1e4):
        raise Refusal(f"--temperature must be 0, or a number from 0.0001 to 10,000, not {temperature:g}.")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise Refusal("--prompt is not UTF-8 text. Check the terminal's encoding.")
    if seed is not None and not temperature:
        output.warn("--seed has no effect at --temperature 0.")
    if seed is None:
        seed = 1234
    with opened(source) as trained:
        output.warn(*trained.warnings)
        if trained.tokenizer is None:
            raise Refusal(
                f"{trained.label} has no tokenizer.json, so it cannot read a prompt. For a run, write a model that "
                "has one with `gptlaunch export --tokenizer`."
            )
        generated = trained.load(device).generate(prompt, max_tokens, temperature, seed, as_chat=chat)
    if not as_json:
        output.say(generated.text if chat else prompt + generated.text)
    details = {"model": trained.label, "prompt": prompt, "warnings": trained.warnings}
    output.result({"text": generated.text, "tokens": generated.tokens, **details})
