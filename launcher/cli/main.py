"""Defines the root command. Subcommands are imported only when they are used."""

import gc
import os
import signal
import sys
from importlib import import_module

import click

import launcher
from launcher.cli.options.usage import explain_usage, suggest_command
from launcher.cli.terminal import output
from launcher.problems import Failure, Refusal

COMMANDS = {
    "Start a job": {
        "run": "Check a job, launch it and see it through.",
        "init": "Write a commented job file.",
        "prepare": "Turn text, JSON, CSV or Parquet into token files.",
        "compare": "Run variants of a job side by side, and show which is best.",
    },
    "Follow a run": {
        "list": "List the runs below a folder.",
        "status": "Show how far a run has come.",
        "logs": "Print a run's output.",
        "stop": "Have a run save and end.",
        "stacks": "Show where each of a run's ranks is in its Python code.",
        "report": "Write an HTML page with the plots of one run or several.",
        "pull": "Bring a run's records and result from another machine.",
        "diff": "Show how two runs differ in settings, code, packages and data.",
    },
    "Use a model": {
        "generate": "Have a run or a model continue a prompt.",
        "eval": "Measure the loss of a run or a model on some data.",
        "export": "Write a checkpoint as a Hugging Face model folder.",
    },
    "Check before a large job": {
        "rehearse": "Run a job at full size without a GPU, and see whether it fits.",
        "plan": "Predict a job's memory and time, or find its best layout.",
        "smoke": "Run a miniature of a job here, and check its losses.",
        "doctor": "Show what this machine, or each host, can run.",
        "proxy": "Play a job's communication without its model.",
        "calibrate": "Measure this cluster into a hardware file for plan.",
    },
    "Set up": {
        "presets": "List the presets, or show one.",
        "templates": "Copy the built-in templates, to start your own from.",
        "setup": "Install ColossalAI beside the other backends.",
        "completion": "Print the completion script for bash, zsh or fish.",
    },
}
_NAMES = [name for commands in COMMANDS.values() for name in commands]
# Kubernetes runs the first of these, and a host that --on has reached runs the second.
_UNLISTED = ("pod", "serve")
# Any other command is the function of its own name, in the module of that name.
_FUNCTIONS = {"list": "list_command"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*_NAMES, *_UNLISTED):
            if ctx.resilient_parsing:
                return None
            raise click.UsageError(f"No such command {cmd_name!r}{suggest_command(cmd_name, _NAMES)}.", ctx)
        module = import_module(f"launcher.cli.commands.{cmd_name}")
        command: click.Command = getattr(module, _FUNCTIONS.get(cmd_name, cmd_name))
        return command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _NAMES))
        for title, commands in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), purpose) for name, purpose in commands.items()])
        formatter.write_paragraph()
        formatter.write_text("`gptlaunch COMMAND --help` says more, and --version shows the version.")


# In the commands that take a job, -h is the hidden size, and they have a --help of their own.
@click.group(cls=_LazyGroup, context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]})
@click.version_option(launcher.__version__, prog_name="gptlaunch")
def gptlaunch() -> None:
    """Launch language-model training. Try `gptlaunch run --mp 4 --gpus 8`."""


def run_command(arguments: list[str]) -> int:
    """Run a command line and return its exit code. Expected errors end here, without a traceback."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    output.reset(as_json="--json" in arguments[:end])
    try:
        return int(gptlaunch.main(arguments, "gptlaunch", standalone_mode=False, obj=run_command) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        output.say(error.format_message())
        return 0
    except click.UsageError as error:
        output.refuse(explain_usage(error, arguments))
    except Refusal as refusal:
        output.refuse([_placed(str(problem)) for problem in refusal.problems])
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except Failure as failure:
        output.fail(str(failure))
        return 1
    except OSError as error:
        output.fail(_placed(f"{error.filename}: {error.strerror}." if error.filename else str(error)))
        return 1
    return 2


def _placed(error: str) -> str:
    """Name this machine in an error that is going to be read on another."""
    from launcher.store.code import sent

    received = sent.received()
    return f"On {received.host}: {error}" if received else error


def main() -> None:
    # Unwinding lets commands remove their unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Imports make many long-lived objects, which the garbage collector would rescan often at its usual threshold.
    gc.set_threshold(100_000)
    code = run_command(sys.argv[1:])
    # Python would search all that was imported for garbage as it exits, which is a tenth of a dry run's time.
    gc.freeze()
    sys.exit(code)
