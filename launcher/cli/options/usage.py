"""Explains a command line that could not be parsed."""

import re
from collections.abc import Collection
from itertools import takewhile

import click

from launcher.problems import did_you_mean, near_words

# For each of our commands, what people who know other tools type in its place.
_COMMANDS_ELSEWHERE = {
    "run": "launch start submit train finetune",
    "run --resume": "resume continue restart",
    "run --dry-run": "check validate render dry-run",
    "init": "new create config",
    "list": "ls ps runs jobs queue",
    "status": "info show describe",
    "logs": "tail watch output",
    "stop": "cancel kill",
    "compare": "sweep bench benchmark",
    "report": "plot dashboard",
    "plan": "estimate estimate-memory",
    "smoke": "test",
    "doctor": "env",
    "prepare": "tokenize preprocess",
    "export": "convert merge-weights",
    "eval": "evaluate",
    "generate": "sample chat infer",
    "setup": "install",
    "--help": "help",
    "--version": "version",
}
# Other tools' long names for a job's options are in `job/other_names.py`. These are sbatch's letters and other flags.
_FLAGS_ELSEWHERE = {
    "--account": "-A",
    "--nodes": "-N",
    "--name": "-J",
    "--time": "-t",
    "--job": "--config",
    "--deepspeed-config": "--config",
    "--accelerate-config": "--config",
    "--field": "--column --text-column --text-field --dataset-text-field --json-keys",
}


def suggest_command(word: str, commands: Collection[str]) -> str:
    meant = [ours for ours, theirs in _COMMANDS_ELSEWHERE.items() if word.lower() in theirs.split()]
    return did_you_mean(meant or near_words(word, commands))


def explain_usage(error: click.UsageError, arguments: list[str]) -> list[str]:
    see_help = f"See `{error.ctx.command_path if error.ctx else 'gptlaunch'} --help`."
    if isinstance(error, click.NoSuchOption):
        advice = "A script's own arguments follow --." if "--script" in arguments else see_help
        *first, last = map(describe_usage_error, _all_unknown(error, arguments))
        return [*first, f"{last} {advice}"]
    if getattr(error, "option_name", None) == "-h":
        return ["-h is the hidden size of a job, as in `gptlaunch run -h 768`. For help, use --help."]
    return [f"{error.format_message()} {see_help}"]


def _all_unknown(first: click.NoSuchOption, arguments: list[str]) -> list[click.NoSuchOption]:
    """Return an error for every unknown option, since click stops at the first."""
    context = first.ctx
    if context is None or isinstance(context.command, click.Group):
        return [first]
    options = [option for option in context.command.get_params(context) if isinstance(option, click.Option)]
    takes_value = {flag: not option.is_flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    names = [first.option_name]
    words = takewhile(lambda word: word != "--", arguments)
    for word in words:
        name = word.partition("=")[0]
        if takes_value.get(word):
            next(words, None)
        elif re.fullmatch("--.+|-[A-Za-z]", name) and name not in takes_value:
            names.append(name)
    return [click.NoSuchOption(name, ctx=context) for name in dict.fromkeys(names)]


def describe_usage_error(error: click.UsageError) -> str:
    if not (isinstance(error, click.NoSuchOption) and error.ctx):
        return error.format_message()
    from launcher.job.suggestions import suggest_flag

    parameters = error.ctx.command.get_params(error.ctx)
    flags = [flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")]
    names = {flag[2:].replace("-", "_") for flag in flags}
    typed = error.option_name
    negations = [flag for parameter in parameters for flag in parameter.secondary_opts]
    hint = ""
    if typed.startswith(("--no-", "--no_")):
        hint = did_you_mean(near_words(typed, negations, whole=True))
    meant = [ours for ours, theirs in _FLAGS_ELSEWHERE.items() if typed.replace("_", "-") in theirs.split()]
    if not hint:
        hint = did_you_mean([ours for ours in meant if ours in flags])
    # One letter says too little, and is all that click reports of a word with a single dash.
    if typed.startswith("--") and not hint:
        hint = suggest_flag(typed, names)
    return f"No such option: {typed}{hint}."
