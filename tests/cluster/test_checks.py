"""The GPUs here are made up: only their properties are needed."""

import socket
import sys
from pathlib import Path

import pynvml
import pytest

from launcher.cluster import facts, gpus
from launcher.cluster.gpus import Gpu, Gpus, find_gpus, select
from launcher.cluster.machine import Machine, package_versions
from launcher.cluster.ports import reserve_port
from tests.support.commands import dry_run, refusal

GIB = 2**30
A100 = Gpu("NVIDIA A100", "GPU-aa", (8, 0), 80 * GIB)
V100 = Gpu("Tesla V100", "GPU-vv", (7, 0), 32 * GIB)


@pytest.fixture
def machine(monkeypatch):
    def pretend(*cards, fault=None, selection=None, memory=512 * GIB, shared=64 * GIB):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if selection:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        monkeypatch.setattr(
            facts, "look_at_machine", lambda: Machine(Gpus(cards, selection, fault), 32, memory, shared)
        )

    return pretend


def warnings_of(options):
    return " ".join(dry_run(options)["warnings"])


def test_without_a_gpu_ranks_are_cpu_processes():
    assert "CPU process" in warnings_of("-g 2")
    assert "0 GPUs are visible" in refusal("--device cuda", command="run")


def test_too_few_gpus_is_refused_with_both_counts_but_only_a_warning_in_a_dry_run(machine):
    machine(A100)
    assert "--gpus is 4, and 1 GPU is visible. Use --gpus 1" in refusal("-g 4", command="run")
    assert "--gpus is 4" in warnings_of("-g 4")


def test_a_broken_driver_is_an_error_and_not_a_cpu_run(machine):
    machine(fault="Driver/library version mismatch")
    assert "version mismatch" in refusal("", command="run")


def test_bf16_on_an_old_card_is_refused_if_asked_for_and_replaced_if_not(machine):
    machine(V100)
    message = refusal("--precision bf16", command="run")
    assert "Tesla V100" in message
    assert "--precision fp16" in message
    assert dry_run("")["job"]["precision"] == "fp16"
    assert "has no bf16" in warnings_of("")


def test_the_gpu_path_renders_overlap_pinning_and_the_chosen_devices(machine):
    machine(A100, A100, selection="4,5")
    result = dry_run("-g 2 --zero 2 --offload optimizer")
    assert (result["env"]["CUDA_VISIBLE_DEVICES"], result["env"]["DS_ACCELERATOR"]) == ("4,5", "cuda")
    assert '"overlap_comm": true' in result["files"]["ds_config.json"]
    assert '"pin_memory": true' in result["files"]["ds_config.json"]


def test_little_memory_is_warned_of(machine):
    machine(A100, A100, memory=16 * GIB, shared=64 * 2**20)
    warnings = warnings_of("--preset gpt3-6.7b -g 2 --zero 3 --offload all")
    assert "SIGKILL" in warnings
    assert "--shm-size" in warnings


def test_a_framework_that_is_too_old_or_missing_is_named(monkeypatch, tmp_path):
    Path("site/deepspeed-0.5.10.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "bf16 needs deepspeed 0.6.0 or newer, and 0.5.10 is installed" in refusal("", command="run")
    monkeypatch.setenv("GPTLAUNCH_COLOSSALAI_DIR", str(tmp_path / "nowhere"))
    assert "`gptlaunch setup colossalai`" in refusal("--backend colossalai", command="run")
    assert "does not run as Python" in refusal("--python /bin/false", command="run")


def test_versions_are_those_that_python_reports():
    from importlib.metadata import version

    found = package_versions(sys.path)
    assert found["torch"] == version("torch")
    assert found["deepspeed"] == version("deepspeed")


def test_a_busy_port_is_refused_and_reserved_ports_differ():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"Port {port} cannot be used" in refusal("-p", port, command="run")
    held = [reserve_port() for _ in range(200)]
    assert len({holder.getsockname()[1] for holder in held}) == 200
    for holder in held:
        holder.close()


@pytest.mark.parametrize(
    ("selection", "expected"),
    [("1,0", [V100, A100]), ("GPU-v", [V100]), ("0,7,1", [A100]), ("GPU-", []), ("0,0", [A100])],
)
def test_visible_devices_are_read_as_cuda_reads_them(selection, expected):
    assert select([A100, V100], selection) == expected


@pytest.mark.parametrize(
    ("code", "has_card", "is_fault"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, False),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, True),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, True),
    ],
)
def test_a_driver_error_is_a_fault_only_where_there_is_a_card(monkeypatch, code, has_card, is_fault):
    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(gpus, "_has_nvidia_card", lambda: has_card)
    assert bool(find_gpus().fault) == is_fault
