"""The GPUs here are made up: only their properties are needed."""

import json
import socket
import sys
from pathlib import Path

import pynvml
import pytest

from launcher.hosts import facts, gpus
from launcher.hosts.gpus import Driver, Gpu, Gpus, find_gpus, select
from launcher.hosts.machine import Machine, package_versions
from launcher.hosts.ports import reserve_port
from tests.support.commands import call, dry_run, refusal

GIB = 2**30
A100 = Gpu("NVIDIA A100", "GPU-aa", (8, 0), 80 * GIB)
V100 = Gpu("Tesla V100", "GPU-vv", (7, 0), 32 * GIB)


@pytest.fixture
def machine(monkeypatch):
    def pretend(*cards, fault=None, selection=None, driver=None, memory=512 * GIB, shared=64 * GIB):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if selection:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        monkeypatch.setattr(
            facts, "look_at_machine", lambda: Machine(Gpus(cards, selection, fault, driver), 32, memory, shared)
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


def test_a_port_that_is_written_down_for_later_is_none_that_the_system_hands_to_other_programs():
    ports = [dry_run(f"--out run-{number}")["job"]["port"] for number in range(10)]
    assert all(1024 <= port < 32768 for port in ports)
    assert len(set(ports)) > 5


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


B200 = Gpu("NVIDIA B200", "GPU-bb", (10, 0), 180 * GIB)
OLD_DRIVER, NEW_DRIVER = Driver("550.54.15", (12, 4)), Driver("580.65.06", (13, 0))


@pytest.fixture
def torch_build(monkeypatch, tmp_path):
    """Only its files are there, in a folder that the checks see first."""

    def install(version, cuda):
        Path("site/torch").mkdir(parents=True)
        Path(f"site/torch-{version.partition('+')[0]}.dist-info").mkdir()
        Path("site/torch/version.py").write_text(f"__version__ = '{version}'\ncuda: Optional[str] = '{cuda}'\n")
        monkeypatch.setattr(facts, "look_at_interpreter", lambda _: own._replace(search_path=[site, *sys.path]))

    own, site = facts.look_at_interpreter(None), str(tmp_path / "site")
    return install


def findings(options):
    rows = call("doctor --json", options).json["checks"]
    return " ".join(f"{row['level']}: {row['detail']}" for row in rows if row["level"] != "ok")


@pytest.mark.parametrize(
    ("build", "card", "driver", "expected"),
    [
        (("2.13.0+cu130", "13.0"), A100, OLD_DRIVER, ["driver 580 or newer", "550.54.15", "torch==2.13.0+cu126"]),
        (("2.13.0+cu130", "13.0"), V100, NEW_DRIVER, ["no code for a Tesla V100", "torch==2.13.0+cu126"]),
        (("2.11.0+cu128", "12.8"), V100, NEW_DRIVER, ["no code for a Tesla V100"]),
        (("2.13.0+cu126", "12.6"), B200, NEW_DRIVER, ["no code for a NVIDIA B200", "torch==2.13.0+cu130"]),
        (("2.15.0+cu132", "13.2"), V100, NEW_DRIVER, ["torch==2.14.0+cu126"]),
        (("2.6.0+cu124", "12.4"), B200, NEW_DRIVER, ["torch==2.9.0+cu130"]),
        (("2.13.0+cu126", "12.6"), V100, OLD_DRIVER, []),
        (("2.14.1+cu132", "13.2"), B200, NEW_DRIVER, []),
    ],
)
def test_torchs_build_is_held_against_the_driver_and_the_card(machine, torch_build, build, card, driver, expected):
    machine(card, driver=driver)
    torch_build(*build)
    found = findings("--backend fsdp")
    assert ("failure" in found) == bool(expected)
    assert all(text in found for text in expected)


@pytest.fixture
def toolkit(machine, torch_build, monkeypatch):
    """A GPU host with a CUDA 13 torch, and the toolkit of the given version, or none."""
    machine(A100, driver=NEW_DRIVER)
    torch_build("2.13.0+cu130", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(Path("cuda").absolute()))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")

    def install(number):
        for name, text in {"bin/nvcc": "", "include/cuda.h": f"#define CUDA_VERSION {number}\n"}.items():
            Path("cuda", name).parent.mkdir(parents=True)
            Path("cuda", name).write_text(text)

    return install


def adam_parameters(options):
    result = dry_run("--script json.tool", options)
    return json.loads(result["files"]["ds_config.json"])["optimizer"]["params"], " ".join(result["warnings"])


@pytest.mark.parametrize(("number", "lacks"), [(None, "nvcc (install"), (12040, "the nvcc of CUDA 13"), (13000, None)])
def test_a_script_gets_torchs_adam_where_deepspeed_could_not_build_its_own(toolkit, number, lacks):
    if number:
        toolkit(number)
    parameters, warnings = adam_parameters("")
    assert parameters.get("torch_adam", False) == bool(lacks) == ("torch's own Adam" in warnings)
    assert (lacks or "") in warnings
    # The one for the host needs no nvcc.
    assert "torch_adam" not in adam_parameters("--zero 2 --offload optimizer")[0]


def test_an_optimizer_that_cannot_be_built_or_replaced_is_refused(toolkit):
    Path("ds.json").write_text('{"optimizer": {"type": "Lion"}}')
    assert "failure: DeepSpeed builds its fused_lion" in findings("-d ds.json")
    assert "nvcc" not in " ".join(dry_run("-d ds.json --python python3")["warnings"])
    assert "failure" not in findings("-d ds.json --setup 'module load cuda'")


def test_compiling_needs_pythons_headers(toolkit, monkeypatch):
    assert "Python.h" not in findings("--compile")
    without = facts.look_at_interpreter(None)._replace(headers="nowhere")
    monkeypatch.setattr(facts, "look_at_interpreter", lambda _: without)
    assert "failure: --compile needs Python.h" in findings("--compile")


@pytest.fixture
def sliced_card(monkeypatch):
    """The driver's answers for a whole card, and for one with slices of 10 and 40 GiB."""

    def slice_at(card, index):
        if card == "whole" or index not in (0, 2):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return {0: "small", 2: "large"}[index]

    sizes = {"whole": 80, "cut": 80, "small": 10, "large": 40}
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlSystemGetCudaDriverVersion_v2": lambda: 13000,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": ["whole", "cut"].__getitem__,
        "nvmlDeviceGetName": lambda handle: "NVIDIA A100-SXM4-80GB",
        "nvmlDeviceGetUUID": lambda handle: f"{'GPU' if sizes[handle] == 80 else 'MIG'}-{handle}",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=sizes[handle] * GIB),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": slice_at,
        "nvmlDeviceGetGpuInstanceId": {"small": 9, "large": 2}.get,
        "nvmlDeviceGetComputeInstanceId": lambda handle: 0,
    }
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: None)
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


@pytest.mark.parametrize(
    ("selection", "sizes"),
    [
        ("MIG-large", [40]),
        ("MIG-small,MIG-large", [10]),
        ("MIG-GPU-cut/2/0", [40]),
        ("1", [10]),
        ("0", [80]),
        ("MIG-x", []),
    ],
)
def test_a_mig_slice_has_its_own_memory(sliced_card, monkeypatch, selection, sizes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert [gpu.memory_bytes // GIB for gpu in find_gpus().visible] == sizes
    assert find_gpus().driver == NEW_DRIVER
    assert call("plan --json --preset gpt3-1.3b -b 1 --device cuda").json["fits"] == (sizes != [10])


def test_a_hosts_facts_arrive_as_they_were_gathered(machine):
    machine(A100._replace(is_slice=True), driver=NEW_DRIVER)
    gathered = facts.gather_facts(facts.Questions(None, None, [], [], []), {})
    assert facts.Facts.from_json(json.loads(json.dumps(gathered))).machine == gathered.machine


@pytest.mark.parametrize(
    ("options", "fix"),
    [("--cp 4", "--gpus 2 --mp 1 --pp 1 --cp 1"), ("--experts 8 --ep 8", "--gpus 2 --ep 2")],
)
def test_the_fix_for_too_few_gpus_is_a_layout_that_adds_up(machine, options, fix):
    machine(A100, A100)
    assert f"Use {fix}," in refusal("-g 8", options, command="run")
    assert dry_run(options, fix)["job"]["gpus"] == 2


@pytest.mark.parametrize("way", ["--accelerate-config offload.yaml", "--script-args hf --zero 2 --offload optimizer"])
def test_the_compiler_is_checked_where_accelerate_swaps_in_deepspeeds_adam(toolkit, monkeypatch, way):
    block = "deepspeed_config: {zero_stage: 2, offload_optimizer_device: cpu}"
    Path("offload.yaml").write_text(f"distributed_type: DEEPSPEED\n{block}")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "builds its cpu_adam extension at first use, and lacks g++" in refusal(
        "--script json.tool", way, command="run"
    )
