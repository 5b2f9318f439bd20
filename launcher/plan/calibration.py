"""Turns a calibration's measurements into hardware that the planner can use."""

from typing import Any

from launcher.job.spec import Job
from launcher.migrations import Format
from launcher.plan.hardware import Hardware


def calibrated(nearest: Hardware, job: Job, measured: dict[str, Any]) -> tuple[Hardware, list[str]]:
    """Return `nearest` with the measured figures, and the parts that were not measured and so keep its figures."""
    # A card's published peak stays, since MFU is reckoned against it. A CPU has none.
    fastest = max(measured["matmul_flops"], measured["attention_flops"])
    if nearest.is_cpu:
        peak = fastest
        peaks = ["peak_tflops", "fp32_tflops"]
    else:
        peak = max(nearest.peak_flops(job.changed(tf32=False)), fastest)
        peaks = ["fp32_tflops" if job.precision == "fp32" else "peak_tflops"]
    changes: dict[str, Any] = {
        **dict.fromkeys(peaks, peak / 1e12),
        "gpus_per_node": job.gpus,
        "matmul_efficiency": measured["matmul_flops"] / peak,
        "matmul_knee": measured["matmul_knee"],
        "attention_efficiency": measured["attention_flops"] / peak,
        "memory_gb_s": measured["memory_bytes_s"] / 1e9,
        "memory_efficiency": 1,
        "optimizer_gb_s": measured["optimizer_bytes_s"] / 1e9,
    }
    if link := measured.get("link"):
        changes |= {
            "link_gb_s": link["bytes_s"] / 1e9,
            "link_efficiency": 1,
            "link_latency_us": 1e6 * link["latency_s"],
        }
    if network := measured.get("network"):
        gigabits = 8 * job.gpus * network["bytes_s"] / 1e9
        changes |= {"network_gbps": gigabits, "network_efficiency": 1, "network_latency_us": 1e6 * network["latency_s"]}
    return nearest._replace(**changes), [part for part in ("link", "network") if part not in measured]


def hardware_file(hardware: Hardware, not_measured: list[str]) -> str:
    kept = ", ".join([*not_measured, "host", "overlap", "runtime"])
    lines = [
        f"# Written by gptlaunch calibrate. The {kept} figures are those of {hardware.name}.",
        f"format = {Format.HARDWARE.version}",
    ]
    for name, value in list(hardware._asdict().items())[1:]:
        text = str(value).lower() if isinstance(value, int) else format(value, ".4g")
        lines.append(f"{name} = {text}")
    return "\n".join([*lines, ""])
