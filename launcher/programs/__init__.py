"""What runs on the ranks: the built-in trainer, a user's script, or one of our probes."""

from launcher.programs.base import Program
from launcher.programs.hugging_face import HuggingFaceScript
from launcher.programs.megatron import MegatronScript
from launcher.programs.probe import PROBES, Probe
from launcher.programs.script import Script
from launcher.programs.trainer import Trainer


def program_for(script: str | None, script_args: str | None = None, model: str | None = None) -> Program:
    """From the options of those names."""
    if not script:
        return Trainer()
    if script_args == "hf":
        return HuggingFaceScript(script, knows_model=bool(model))
    if script_args:
        return MegatronScript(script, script_args)
    if script in PROBES:
        return Probe(script)
    return Script(script, knows_model=bool(model))
