"""Takes Hugging Face's Trainer through two steps, an evaluation and a save, and lets the script go on from there."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..covers import Covers
from ..pretend_gpu.costs import WORK
from ..pretend_gpu.ledger import LEDGER
from ..pretend_gpu.shapes import mapped
from ..pretend_gpu.values import note_made_up
from .batches import STEPS
from .watch import Watch

_MOST_PREDICTED_VALUES = 2**24


def adapt(module: Any, rehearsal: Any) -> None:
    watch: Watch = rehearsal.watch
    callback_type = type("RehearsalCallback", (_Steps, module.TrainerCallback), {})

    def train(method: Callable[..., Any], trainer: Any, *given: Any, **named: Any) -> Any:
        callback = callback_type(trainer, watch)
        trainer.add_callback(callback)
        covers = Covers()
        covers.add(trainer, "training_step", callback.micro_batch)
        watch.is_led = True
        try:
            result = method(trainer, *given, **named)
        finally:
            watch.is_led = False
            covers.remove_all()
            trainer.remove_callback(callback)
        watch.has_cut_training = trainer.state.global_step < trainer.state.max_steps
        return result

    def save(method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with watch.stage("saving"):
            return method(*given, **named)

    _wrap(module.Trainer, "train", train)
    _wrap(sys.modules["transformers.trainer_pt_utils"], "nested_numpify", _one_row_if_large)
    _wrap(module.Trainer, "evaluation_loop", functools.partial(_evaluate, watch))
    for name in ("_save_checkpoint", "save_model"):
        _wrap(module.Trainer, name, save)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *given, **named: wrapper(method, *given, **named)))


def _one_row_if_large(to_numpy: Callable[[Any], Any], tensors: Any) -> Any:
    """Cut hollow logits down on their way to numpy, which would really copy them."""
    values = to_numpy(tensors)
    return values[:1] if getattr(values, "size", 0) > _MOST_PREDICTED_VALUES else values


class _Steps:
    def __init__(self, trainer: Any, watch: Watch) -> None:
        self._trainer, self._watch = trainer, watch
        self._steps = self._micro_batches = 0
        self._last_loss: Any = None
        self._last_work: Counter[str] = Counter()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in self._trainer.model.modules())
        self._watch.settings = {
            "batch": args.per_device_train_batch_size,
            "accum": args.gradient_accumulation_steps,
            "recompute": "full" if recomputes else "none",
            "steps": state.max_steps,
        }
        if args.auto_find_batch_size:
            self._watch.not_rehearsed.add("the smaller batches that auto_find_batch_size would try")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._micro_batches = 0
        self._watch.begin_step()

    def micro_batch(self, step: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Run a step's first two micro-batches and its last. Each of the others would only repeat the second."""
        self._micro_batches += 1
        if self._micro_batches > 2 and not self._trainer.accelerator.sync_gradients:
            WORK.update(self._last_work)
            return self._last_loss
        before = WORK.copy()
        self._last_loss = step(*given, **named)
        self._last_work = WORK - before
        return self._last_loss

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._watch.end_step()
        self._steps += 1
        if self._steps < STEPS:
            control.should_evaluate = control.should_save = False
            return
        control.should_training_stop = True
        # A strategy of "epoch" does both anyway, as the epoch ends.
        control.should_evaluate = getattr(args, "eval_strategy", "no") == "steps"
        control.should_save = args.save_strategy == "steps"


def _evaluate(watch: Watch, loop: Callable[..., Any], trainer: Any, loader: Any, *given: Any, **named: Any) -> Any:
    gathering = _Gathering(trainer, loader, watch)
    covers = Covers()
    covers.add(trainer, "prediction_step", gathering.predict)
    if trainer.compute_metrics and not trainer.args.batch_eval_metrics:
        covers.add(trainer, "compute_metrics", gathering.measure)
    was_led, watch.is_led, watch.counts_predictions = watch.is_led, True, True
    try:
        with watch.stage("evaluation"):
            result = loop(trainer, loader, *given, **named)
            gathering.end()
    finally:
        watch.is_led, watch.counts_predictions = was_led, False
        covers.remove_all()
    if not was_led and result.predictions is not None:
        watch.doubt = "It came after the rehearsal had cut an evaluation short, and made its results up."
    return result


class _Gathering:
    """Accounts for the predictions that the Trainer would keep of the batches that the rehearsal leaves out."""

    def __init__(self, trainer: Any, loader: Any, watch: Watch) -> None:
        self._args, self._watch = trainer.args, watch
        self._keeps = not trainer.args.batch_eval_metrics
        self._preprocess = trainer.preprocess_logits_for_metrics
        try:
            self._batches = len(loader)
        except TypeError:
            self._batches = 0
        self._seen = self._batch_bytes = self._on_gpu = 0

    def predict(self, step: Callable[..., Any], *given: Any, **named: Any) -> Any:
        loss, logits, labels = step(*given, **named)
        self._seen += 1
        if self._seen == 1 and self._keeps and logits is not None:
            self._keep_the_rest(self._preprocess(logits, labels) if self._preprocess else logits, labels)
        return loss, logits, labels

    def _keep_the_rest(self, *kept: Any) -> None:
        sizes: list[int] = []
        mapped(lambda tensor: sizes.append(tensor.nbytes), kept)
        self._batch_bytes = sum(sizes) * self._args.world_size
        if not self._batches:
            self._watch.not_rehearsed.add("the predictions that pile up over a streamed evaluation set")
        elif self._batches > 1:
            note_made_up("the predictions of an evaluation, which are each as large as its longest batch's", "")
        self._on_gpu = min(self._batches, self._args.eval_accumulation_steps or self._batches)

    def measure(self, compute_metrics: Callable[..., Any], prediction: Any) -> Any:
        """Hand the script's metrics one row, since going through all the made-up logits could take minutes."""
        for name in ("predictions", "label_ids", "inputs", "losses"):
            if (values := getattr(prediction, name, None)) is not None:
                setattr(prediction, name, mapped(lambda array: array[:1], values, _array_type()))
        if hasattr(prediction, "elements"):
            prediction.elements = mapped(lambda array: array[:1], prediction.elements, _array_type())
        before, self._watch.doubt = self._watch.doubt, "That is in compute_metrics, which got made-up predictions."
        metrics = compute_metrics(prediction)
        self._watch.doubt = before
        return metrics

    def end(self) -> None:
        if not self._batch_bytes or self._batches <= self._seen:
            return
        kept = LEDGER.allocate(self._batch_bytes * self._on_gpu)
        if self._args.eval_do_concat_batches:
            # Each batch is joined to the earlier ones in a new tensor.
            LEDGER.pass_through(kept.size)
        LEDGER.free(kept)
        LEDGER.change_host(self._batch_bytes * self._batches)
        LEDGER.change_host(-self._batch_bytes * self._batches)


def _array_type() -> Any:
    import numpy

    return numpy.ndarray
