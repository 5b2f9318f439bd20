"""Shows a run as it goes: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from launcher.cli import output
from launcher.job.spec import Job
from launcher.store.events import Event, Noted, Saved, Started, Tested, Warned


def _number(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)


class Lines:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.first: dict[str, Any] | None = None
        self.last: dict[str, Any] | None = None
        self.checkpoint: str | None = None

    def say(self, text: str) -> None:
        output.say(text)

    def warn(self, text: str) -> None:
        output.warn(text)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Warned):
            self.warn(event.text)
        elif isinstance(event, Noted):
            self.say(event.text)
        elif isinstance(event, Saved):
            self.checkpoint = event.path
            self.say(f"saved {event.path}")
        elif isinstance(event, Tested):
            loss = event.loss
            self.say(
                f" validation loss at the end of training for test data | LM loss: {loss:.6E} | "
                f"LM PPL: {math.exp(min(20, loss)):.6E}"
            )
        elif isinstance(event, Started) and event.step:
            self.say(f"continuing after step {event.step}")

    def on_output(self, text: str) -> None:
        output.say_log(text)

    def on_step(self, record: dict[str, Any]) -> None:
        if "loss" not in record:
            return
        self.first, self.last = self.first or record, record
        self.show(record)
        if "val_loss" in record:
            self.say(f"step {record['step']}: val loss {_number(record['val_loss'], '.4f')}")

    def show(self, record: dict[str, Any]) -> None:
        step, steps = record["step"], self.job.steps
        if step % self.job.log_every and step != steps:
            return
        if self.job.log_format == "megatron":
            loss = math.nan if record["loss"] is None else record["loss"]
            self.say(
                f" iteration {step:8}/{steps:8} | "
                f"elapsed time per iteration (ms): {1000 * record['step_time_s']:.1f} | "
                f"learning rate {record['lr']:.3E} | lm loss {loss:.6E} |"
            )
        else:
            self.say(
                f"step {step:{len(str(steps))}}/{steps}  loss {_number(record['loss'], '.4f')}  lr {record['lr']:.2e}  "
                f"grad norm {_number(record['grad_norm'], '.3f')}  {record['tokens_per_s']:,.0f} tokens/s"
            )


class _Bar(Lines):
    def __init__(self, job: Job) -> None:
        from rich import progress

        super().__init__(job)
        self.bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=output.console(),
        )
        self._task = self.bar.add_task(f"starting {output.counted(job.world_size, 'rank')}", total=job.steps)
        self._step_s: float | None = None

    def say(self, text: str) -> None:
        self.bar.console.print(output.printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def show(self, record: dict[str, Any]) -> None:
        seconds = record["step_time_s"]
        # The first step includes warm-up costs, so it does not enter the running mean.
        self._step_s = None if record is self.first else 0.9 * (self._step_s or seconds) + 0.1 * seconds
        minutes, rest = divmod(round((self._step_s or seconds) * (self.job.steps - record["step"])), 60)
        text = (
            f"loss {_number(record['loss'], '.4f')}  {record['tokens_per_s']:,.0f} tokens/s  "
            f"{minutes // 60}:{minutes % 60:02}:{rest:02} left"
        )
        self.bar.update(self._task, completed=record["step"], description=text)


@contextlib.contextmanager
def showing_progress(job: Job) -> Iterator[Lines]:
    if not output.stream().isatty() or not job.program.reports_steps or job.log_format != "plain":
        yield Lines(job)
        return
    shown = _Bar(job)
    with shown.bar:
        yield shown
