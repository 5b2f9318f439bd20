"""Notes where a script saves a model or an adapter, and what a sharded checkpoint lacks to become one."""

import functools
import os
from typing import Any

from ....store.scripts.result import MODEL_FILES, has_weights, is_described
from ..link import Guard, Link

_LOSS = "gptlaunch cannot note where the model is saved"


def follow_saves(module: Any, link: Link) -> None:
    owner = module.PeftModel if module.__name__.startswith("peft") else module.PreTrainedModel
    save = owner.save_pretrained

    @functools.wraps(save)
    def save_and_note(model: Any, save_directory: Any, *given: Any, **named: Any) -> Any:
        result = save(model, save_directory, *given, **named)
        with Guard(link, _LOSS)():
            note_origin(model, link)
            # A checkpoint has its seal.
            if not link.is_at_own_work and is_described(save_directory):
                link.report({"$result": os.path.abspath(save_directory)})
        return result

    owner.save_pretrained = save_and_note


def note_origin(model: Any, link: Link) -> None:
    if name := getattr(getattr(model, "config", None), "_name_or_path", None):
        link.report({"$origin": os.path.abspath(name) if os.path.isdir(name) else str(name)})


def keep_model_files(trainer: Any, checkpoint: Any, link: Link) -> None:
    """Keep the model's config and tokenizer in the run, if the Trainer has saved a checkpoint without them."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if has_weights(checkpoint) or not (link.keeps_records and hasattr(getattr(model, "config", None), "to_json_file")):
        return
    with Guard(link, _LOSS)(), link.own_work():
        folder = link.folder / MODEL_FILES
        note_origin(model, link)
        # FSDP 2 gives a model a class of its own.
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        base.config.architectures = [type(base).__name__.removeprefix("FSDP")]
        base.config.save_pretrained(folder)
        for config in list(getattr(model, "peft_config", {}).values())[:1]:
            config.save_pretrained(folder)
        if hasattr(trainer.processing_class, "save_pretrained"):
            trainer.processing_class.save_pretrained(folder)
