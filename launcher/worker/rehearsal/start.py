"""Prepares a process for a rehearsal, which begins once that process imports torch."""

import faulthandler
import gc
import importlib
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ...divergence import is_scripts_divergence
from ...store.files import write_whole
from ..imports import Adaptation, ImportWatcher
from ..pretend_gpu.errors import Unsupported
from ..pretend_gpu.places import is_plumbing
from .blame import blame

VARIABLE = "GPTLAUNCH_REHEARSAL"
# For each module that has to be adapted, this names our module and the function in it that does so.
_ADAPTED_BY = {
    "torch": "watch.begin",
    "torch.distributed.checkpoint.filesystem": "sharded_saves.adapt_files",
    "torch.distributed.checkpoint.default_planner": "sharded_saves.adapt_planner",
    "torch.distributed.fsdp._optim_utils": "sharded_saves.adapt_optimizer_state",
    "torch.distributed.tensor._sharding_prop": "shortcuts.adapt_sharding_propagation",
    "safetensors": "weight_files.adapt_reading",
    "safetensors.torch": "weight_files.adapt_writing",
    "huggingface_hub.file_download": "hub.adapt_downloads",
    "transformers.utils.hub": "hub.adapt_transformers",
    "transformers.modeling_utils": "pretrained.adapt",
    "transformers.trainer": "hugging_face.adapt",
    "datasets.arrow_dataset": "hub.adapt_datasets",
    "lightning.pytorch.trainer.trainer": "lightning.adapt",
    "pytorch_lightning.trainer.trainer": "lightning.adapt",
    "triton.runtime.jit": "kernels.adapt_triton",
    "triton.runtime.autotuner": "kernels.adapt_triton_tuner",
    "bitsandbytes.cuda_specs": "kernels.adapt_bitsandbytes_search",
    "bitsandbytes.cextension": "kernels.adapt_bitsandbytes_library",
    "bitsandbytes.functional": "kernels.adapt_bitsandbytes",
    "colossalai._analyzer._subclasses._meta_registration": "kernels.adapt_colossalai_shapes",
    "colossalai.pipeline.p2p": "kernels.adapt_colossalai",
    "deepspeed.ops.op_builder.builder": "kernels.adapt_deepspeed_builder",
    "deepspeed.accelerator.cuda_accelerator": "kernels.adapt_deepspeed_accelerator",
    "deepspeed.utils.nvtx": "shortcuts.adapt_deepspeed_ranges",
    "deepspeed.runtime.comm.coalesced_collectives": "shortcuts.adapt_deepspeed_collectives",
    "deepspeed.runtime.engine": "shortcuts.adapt_deepspeed_engine",
}


class Rehearsal:
    def __init__(self, *, is_rank: bool) -> None:
        """Take `is_rank`, which is False in a process that the script has started."""
        path = Path(os.environ[VARIABLE])
        self.folder = path.parent
        self.brief: dict[str, Any] = json.loads(path.read_bytes())
        self._is_rank, self._pid = is_rank, os.getpid()
        # This is set once torch has been imported.
        self.watch: Any = None

    def install(self) -> None:
        from .flash_attention import Finder

        adaptations = {name: self._adaptation(target) for name, target in _ADAPTED_BY.items()}
        # torch imports this module before its own native code, which then finds ours.
        adaptations["torch.torch_version"] = self._adaptation("start.load_device")
        ImportWatcher(adaptations, lambda: None).install()
        sys.meta_path.insert(0, Finder())
        # Imports take half as long without it. It comes back on with the model's first parameter.
        gc.disable()
        faulthandler.enable()
        timer = threading.Timer(self.brief["last_moment"] - time.time(), _show_stack)
        timer.daemon = True
        timer.start()

    def _adaptation(self, target: str) -> Adaptation:
        def adapt(module: Any) -> None:
            ours, _, function = target.partition(".")
            try:
                getattr(importlib.import_module(f".{ours}", __package__), function)(module, self)
            except Unsupported as error:
                self._conclude({"error": str(error), "is_jobs_fault": False})
            except Exception as error:
                traceback.print_exc()
                text = f"This version of {module.__name__.partition('.')[0]} cannot be rehearsed: {error!r}"
                self._conclude({"error": text, "is_jobs_fault": False})

        return adapt

    def end(self, error: BaseException | None = None) -> None:
        """Write the result and exit, unless this is a helper process with nothing to tell."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        if self.watch and self.watch.has_finished_by(error):
            error = None
        has_trained = self.watch is not None and self.watch.has_trained
        if os.getpid() != self._pid or not (self._is_rank or has_trained or error):
            return
        if error is None:
            self._conclude({})
        _show_error(error)
        result = blame(error, self.watch)._asdict()
        if self._is_rank or has_trained:
            self._conclude(result)
        # The script may get over a helper's failure.
        self._write("child", result)

    def refuse(self, message: str) -> NoReturn:
        """End with an error by which gptlaunch would end the real job."""
        # A rehearsal's losses and weights are made up.
        self._conclude({"error": message, "is_jobs_fault": not is_scripts_divergence(message)})

    def _conclude(self, result: dict[str, Any]) -> NoReturn:
        self._write("result", result)
        sys.stdout.flush()
        os._exit(0)

    def _write(self, kind: str, result: dict[str, Any]) -> None:
        figures = self.watch.figures() if self.watch else {}
        file = self.folder / f"{kind}-{self.brief['rank']}.json"
        if not file.exists():
            write_whole(file, json.dumps(figures | result).encode(), durably=False)


def _show_error(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not is_plumbing(frame.filename)] or shown.stack
    print(*shown.format(), sep="", end="", file=sys.stderr)


def _show_stack() -> None:
    """Show what the script is doing as its time runs out."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = traceback.format_list([frame for frame in frames if not is_plumbing(frame.filename)])
    print("\nThe rehearsal's time ran out here:\n", *own, sep="", file=sys.stderr, flush=True)


def load_device(*_: Any) -> None:
    importlib.import_module("..pretend_gpu.labels", __package__)
