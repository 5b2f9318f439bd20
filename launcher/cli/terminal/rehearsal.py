"""Shows the result of a rehearsal or of a search."""

import shlex
from typing import Any

from launcher.cli.terminal import output
from launcher.cli.terminal.describe import duration
from launcher.job.secrets import masked_job
from launcher.preflight.request import Request, arguments_with
from launcher.problems import as_flags
from launcher.rehearsal.result import DOES_NOT_FIT, FAILS, FITS, Result
from launcher.rehearsal.search import ROOMY, Candidate
from launcher.rehearsal.session import Answer
from launcher.results.formats import gibibytes
from launcher.units import GIB, counted

_PHASES = {
    "set-up": "the set-up",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
    "between steps": "the script's own work after a step",
    "evaluation": "an evaluation",
    "saving": "a save",
}
_OVERHEADS = {"allocator": "allocator's waste", "cuda_context": "CUDA context", "nccl": "NCCL"}


def answer_as_json(answer: Answer) -> dict[str, Any]:
    shown = answer.on_own_gpus.result
    document = shown.to_json() | {"outcome": answer.outcome}
    if answer.candidates is not None:
        document["candidates"] = [candidate.to_json() for candidate in answer.candidates]
    return document | {"job": masked_job(shown.job).to_json(), "warnings": [*answer.warnings, *shown.warnings]}


def describe_verdict(answer: Answer) -> str:
    result = answer.result
    if not result.has_figures:
        return f"{'FAILS' if result.outcome == FAILS else 'UNKNOWN'}: {result.error}"
    need, fits = result.need, "fits" if result.fullness <= ROOMY else "fits narrowly"
    if result.outcome != FITS:
        return f"DOES NOT FIT: it needs {'at least ' if result.error else ''}{need}."
    if answer.needs_more_gpus:
        gpus = counted(answer.checked.job.world_size, "GPU")
        return f"DOES NOT FIT on {gpus}. On {result.job.world_size:,}, it {fits}: it needs {need}."
    return f"{fits.capitalize()}: it needs {need}."


def show_answer(answer: Answer, request: Request) -> None:
    result = answer.result
    if answer.candidates:
        _show_candidates(answer.candidates)
    if result.error and result.log:
        output.say("The end of its output:", bold=True)
        for line in result.log:
            output.say(f"  {output.as_last_drawn(line)}")
    if result.has_figures:
        _show_figures(result)
    elif result.record.get("steps"):
        output.say(f"\nUntil then, the job's tensors had peaked at {gibibytes(result.record['peak_bytes'])}.")
    for title, items in (("Made up", result.made_up), ("Not rehearsed", result.not_rehearsed)):
        if items:
            output.say("\n".join([f"\n{title}:", *(f"  - {item}" for item in items)]))
    if result.has_figures and result.error:
        output.say(f"\nThe rehearsal ended early: {result.error}")
    output.say(f"\n{describe_verdict(answer)}", bold=True)
    output.warn(*result.warnings)
    _advise(answer, request)


def _show_figures(result: Result) -> None:
    figures, job = result.to_json(), result.job
    facts = [f"rank {result.rank} of {job.world_size:,}"]
    if figures["parameters"]:
        facts.append(f"{figures['parameters']:,} parameters, {figures['trainable_parameters']:,} of them trained")
    for name, shape in list(figures["batch_shapes"].items())[:1]:
        facts.append(f"{name} of {' x '.join(map(str, shape))}")
    output.say(f"Rehearsed {'; '.join(facts)}.")
    parts = result.record["parts"] | {_OVERHEADS[name]: size for name, size in result.overheads.items()}
    output.bars(f"Memory of the fullest GPU: {gibibytes(result.needed_bytes)}", parts, result.needed_bytes, gibibytes)
    at = figures["peak_at"]
    where = f"in {_PHASES[at['phase']]}"
    if at["node"]:
        where += f" ({at['node']})"
    if lines := ", from ".join(dict.fromkeys(filter(None, (at["line"], at["own_line"])))):
        where += f", at {lines}"
    output.say(f"Its tensors peak at {gibibytes(figures['peak_bytes'])} {where}.")
    peaks = figures["phase_peak_bytes"]
    output.say(f"By phase: {', '.join(f'{name} {peaks[name] / GIB:,.1f}' for name in _PHASES if name in peaks)}.")
    output.say(f"Each host needs about {figures['host_memory_bytes']['total'] / GIB:,.0f} GiB.")
    if step_s := result.step_time_s:
        output.bars(f"One step: roughly {duration(step_s)}", result.seconds, step_s, duration)
        if steps := result.record["settings"].get("steps", 0 if job.script else job.steps):
            hours = steps * step_s * job.world_size / 3600
            output.say(f"{counted(steps, 'step')} of that length: {duration(steps * step_s)}, {hours:,.1f} GPU-hours.")


def _show_candidates(candidates: list[Candidate]) -> None:
    rows = []
    for settings, result in candidates:
        figures = ["-", "-"]
        if result.has_figures and result.step_time_s:
            figures = [f"{result.needed_bytes / GIB:,.1f}", f"{result.step_time_s:.3g}"]
        rows.append([result.outcome, *figures, as_flags(settings) or "as given"])
    output.say()
    output.table(("outcome", "GiB needed", "step s", "settings"), rows)
    output.say("Other settings were forecast not to fit, or to be no faster.\n")


def _advise(answer: Answer, request: Request) -> None:
    job = answer.checked.job
    if answer.candidates is None:
        if answer.result.outcome == DOES_NOT_FIT and answer.result.record["peak_at"]["phase"] == "evaluation":
            output.say("Evaluate in smaller batches, and move the results off the GPU as they come.")
        elif answer.result.outcome == DOES_NOT_FIT:
            output.say("--search looks for settings that fit.")
        return
    if job.script and job.script_args != "hf":
        output.say("Only the number of GPUs was open to the search. With --script-args hf, the rest is too.")
    if answer.candidates[0].fits:
        output.say(
            f"Run it with:\n  gptlaunch run {shlex.join(arguments_with(request, answer.candidates[0].settings))}"
        )
        if answer.batch_change:
            output.say(answer.batch_change)
    elif answer.result.outcome == FITS:
        output.say("Nothing that was tried fits the hosts as well as the GPUs.")
    elif answer.result.has_figures:
        output.say("Nothing that was tried fits. Try shorter sequences, LoRA, quantized weights or larger GPUs.")
