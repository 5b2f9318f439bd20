"""Which hardware a job is planned for, and the verdict on whether it fits there."""

from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.cluster import checks
from launcher.cluster.examine import THIS_MACHINE, Finding
from launcher.cluster.machine import Machine
from launcher.job.problems import Problem, Refusal
from launcher.job.settings import Settings, Source
from launcher.launch.gather import Findings
from launcher.launch.placement import Placement
from launcher.plan.estimate import Estimate, fullness
from launcher.plan.hardware import GIB, Hardware, load_hardware

if TYPE_CHECKING:
    from launcher.plan.search import Search

_ASSUMED = "a100-80gb"
# The estimate is rarely off by this much, so past it a launch is refused and not just warned of.
_CLEARLY_TOO_FULL = 1.15


class Target(NamedTuple):
    hardware: Hardware
    # False if it is only assumed, for want of a machine to look at.
    is_known: bool
    # False if its speeds are guessed, or borrowed from another card.
    has_own_speeds: bool = False


def suit_hardware(
    settings: Settings, placement: Placement, machine: Machine | None, found: Findings, *, is_real: bool
) -> Target:
    """Also settles the device and the default precision. `machine` is one that will run ranks, if one was looked at."""
    named = None
    with found.collecting():
        named = load_hardware(settings["hardware"]) if settings["hardware"] not in (None, "cpu") else None
    is_elsewhere = settings["nodes"] > 1 or placement.mode != "local" or (named is not None and not is_real)
    asked = "cpu" if named and named.is_cpu and settings["device"] == "auto" else settings["device"]
    device = settings.defaults["device"] = checks.choose_device(asked, is_elsewhere, machine)
    if device == "cpu" and asked != "cpu":
        found.warnings.append("No GPU was found, so each rank runs as a CPU process.")
    if named and named.is_cpu != (device == "cpu"):
        found.warnings.append(f"--hardware {named.name} has no effect on a job whose device is {device}.")
        named = None
    if named:
        target = Target(named, True, has_own_speeds=True)
    elif machine and device == "cpu":
        target = _like_the_cpu(load_hardware("cpu"), machine, settings["gpus"])
    elif machine and machine.gpus.visible:
        target = _like_the_card(machine, found)
    else:
        target = Target(load_hardware("cpu" if device == "cpu" else _ASSUMED), False)
    if device != "cpu":
        _suit_precision(settings, named, machine, found)
    network = settings["network_gbps"] or target.hardware.network_gbps
    return target._replace(hardware=target.hardware._replace(network_gbps=network))


def _suit_precision(settings: Settings, named: Hardware | None, machine: Machine | None, found: Findings) -> None:
    card = checks.card_without_bf16(machine, settings["gpus"]) if machine else None
    if named and not named.has_bf16 and not card:
        card = named.name
        if settings.values.get("precision") == "bf16":
            found.problems.append(Problem(f"--precision bf16 does not run on a {card}.", ({"precision": "fp16"},)))
    if card and "precision" not in settings:
        settings.defaults["precision"] = "fp16"
        found.warnings.append(f"A {card} has no bf16, so --precision is fp16.")


def _like_the_cpu(core: Hardware, machine: Machine, ranks: int) -> Target:
    speeds: dict[str, Any] = {
        name: getattr(core, name) * machine.cores / ranks for name in ("peak_tflops", "fp32_tflops", "memory_gb_s")
    }
    memory = machine.memory_bytes / GIB
    return Target(core._replace(memory_gib=memory / ranks, host_memory_gib=memory, **speeds), True)


def _like_the_card(machine: Machine, found: Findings) -> Target:
    card = min(machine.gpus.visible, key=lambda gpu: gpu.memory_bytes)
    memory = card.memory_bytes / GIB
    ampere, hopper = "a100-80gb" if memory > 60 else "a100-40gb", "h200" if memory > 100 else "h100-80gb"
    like = load_hardware("v100" if card.capability < (8, 0) else ampere if card.capability < (9, 0) else hopper)
    is_that_card = like.name.partition("-")[0].upper() in card.name and not card.is_slice
    if not is_that_card:
        found.warnings.append(f"The speed of a {card.name} is not known, so predicted times are a {like.name}'s.")
    hardware = like._replace(memory_gib=memory or like.memory_gib, host_memory_gib=machine.memory_bytes / GIB)
    return Target(hardware, memory > 0, has_own_speeds=is_that_card)


def describe_need(estimate: Estimate) -> str:
    job, hardware, memory = estimate.job, estimate.hardware, estimate.memory
    on_host = sum(memory.host_parts.values()) / GIB
    if job.device == "cpu":
        needed = job.gpus * memory.needed / GIB + on_host
        return f"about {needed:,.1f} GiB of this machine's {hardware.host_memory_gib:,.0f}"
    host = f", and {on_host:,.0f} of the host's {hardware.host_memory_gib:,.0f}" if job.offload != "none" else ""
    return f"about {memory.needed / GIB:,.1f} GiB of each {hardware.name}'s {hardware.memory_gib:,.0f}{host}"


def judge_fit(estimate: Estimate, target: Target, settings: Settings) -> list[Finding]:
    job, hardware, memory = estimate.job, estimate.hardware, estimate.memory
    if estimate.fits or not target.is_known:
        return []
    is_host_alone = job.device != "cpu" and memory.needed <= hardware.memory_gib * GIB
    message = f"The job needs {describe_need(estimate)}."
    if is_host_alone:
        return [
            Finding((THIS_MACHINE,), "fit", "warning", Problem(f"{message} The system may end a rank with SIGKILL."))
        ]
    if job.force or fullness(job, hardware, memory) <= _CLEARLY_TOO_FULL:
        return [Finding((THIS_MACHINE,), "fit", "warning", Problem(f"{message} It may run out of memory."))]
    from launcher.plan.search import nearest_that_fits

    fix = nearest_that_fits(settings, job, hardware)
    elsewhere = " `gptlaunch smoke` runs a miniature of it here, and `gptlaunch plan --hardware` sizes a cluster."
    problem = Problem(message + elsewhere * (not fix) + " --force launches it anyway.", (fix,) if fix else ())
    return [Finding((THIS_MACHINE,), "fit", "failure", problem)]


def search_if_asked(
    settings: Settings, target: Target, found: Findings, *, lists_layouts: bool, must_fit: bool
) -> "Search | None":
    """Adds the best layout to the settings. Without a legal one they stay as they are, and the rules then say why."""
    if not (settings["auto"] or lists_layouts) or settings.problems or found.problems:
        return None
    if settings["script"] and not settings["script_args"]:
        raise Refusal("The script brings its own model, so no layout can be chosen for it. Leave --auto out.")
    from launcher.plan.search import Search

    search = Search(settings, target.hardware)
    layouts, nearest = search.ranked
    if nearest and must_fit and not lists_layouts and not settings["force"]:
        fix = search.on_fewest_nodes()
        message = f"--auto finds no layout that fits: the leanest needs {describe_need(nearest.estimate)}."
        raise Refusal(Problem(message, (fix,) if fix else ()))
    if best := layouts[0] if layouts else nearest:
        settings.add(Source("the search", "flags", best.choices))
    if not target.is_known and not lists_layouts:
        found.warnings.append(f"--auto chose for a {target.hardware.name}. Name the cluster's GPU with --hardware.")
    return search
