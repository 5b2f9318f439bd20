"""A user's own script, which brings its own model, data and checkpoints."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.job.programs.base import Program
from launcher.job.requirements import Requirement
from launcher.job.spec import MODEL_OPTIONS, Job
from launcher.problems import Problem, flag

if TYPE_CHECKING:
    from launcher.job.settings import Settings

# Options that the built-in trainer acts on, and that reach a script only as the flags of --script-args.
_PASSED_AS_FLAGS = (
    *("layers", "hidden", "heads", "seq", "max_positions", "dropout", "recompute", "ckpt_layers", "steps", "schedule"),
    *("warmup_steps", "warmup_fraction", "decay_steps", "min_lr", "seed", "data", "tokenizer", "split", "log_every"),
    *("eval_every", "eval_steps", "save", "save_every", "checkpoint_dir", "load", "mp"),
    *("pp", "interleave", "sequence_parallel", "vocab"),
)
NEVER_PASSED = ("attention", "keep", "keep_every", "init_from", "log_format", "compile", "tf32", "tensorboard", "wandb")


class Script(Program):
    knows_model = False
    uses_our_data = False
    uses_our_engine = False
    uses_our_checkpoints = False
    reports_steps = False

    def __init__(self, target: str) -> None:
        # An absolute path, or a module's name.
        self.target = target

    def defaults(self, settings: "Settings") -> dict[str, Any]:
        return {"workdir": os.getcwd()}

    def check(self, job: Job) -> Iterator[Problem]:
        yield from ()

    def check_files(self, job: Job) -> Iterator[Problem]:
        """Neither imports nor runs it."""
        # Another interpreter has its own packages and its own syntax.
        is_our_python = job.python is None
        if not self.target.startswith("/"):
            if is_our_python and not _is_importable(self.target.partition(".")[0], job.workdir or ""):
                yield Problem(
                    f"--script {self.target} is neither a file in {job.workdir} nor a module. Check its name."
                )
        elif not os.path.isfile(self.target):
            yield Problem(f"--script {self.target} is not a file. Check the path.")
        elif is_our_python:
            try:
                with warnings.catch_warnings(action="ignore"):
                    compile(Path(self.target).read_bytes(), self.target, "exec")
            except (SyntaxError, ValueError, OSError) as error:
                yield Problem(f"--script {self.target} cannot be read as Python: {error}. Mend it first.")

    def advise(self, job: Job, settings: "Settings") -> Iterator[str]:
        given = [flag(name) for name in self.options_not_passed(job) if settings.origin(name) in ("file", "flags")]
        if given:
            yield f"{', '.join(given)} take effect only if the script reads them from the file in $GPTLAUNCH_JOB."

    def options_not_passed(self, job: Job) -> list[str]:
        names = [*_PASSED_AS_FLAGS, *NEVER_PASSED]
        names += [name for name in MODEL_OPTIONS if name not in names]
        if job.deepspeed_keys:
            from launcher.job.compat.deepspeed.rules import sets_tensor_size

            if sets_tensor_size(job):
                names.remove("mp")
        return names

    def paths_read(self, job: Job) -> list[str]:
        return [path for path in (self.target, job.workdir) if path and path.startswith("/")]

    def requirements(self, job: Job, lowest_torch: str) -> Iterator[Requirement]:
        yield Requirement("torch", "1.10", "--script")

    def arguments(self, job: Job) -> list[str]:
        return list(job.args)

    def boot_arguments(self, job: Job, config_path: str) -> list[str]:
        places = {"{config}": config_path, "{out}": job.out}
        filled = [re.sub(r"\{config}|\{out}", lambda found: places[found[0]], word) for word in self.arguments(job)]
        # After `--`, the launchers no longer mistake a script's flag for a shortened one of their own.
        return ["script", self.target, "--", *filled]

    def describe(self) -> list[str]:
        return [f"script  {self.target}"]


def _is_importable(package: str, workdir: str) -> bool:
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    # Editable installs are found by other finders than the path's.
    return bool(PathFinder.find_spec(package, [workdir, *sys.path]) or find_spec(package))
