"""Reads this machine's NVIDIA GPUs from the driver, without importing torch or starting a process."""

import contextlib
import ctypes
import glob
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from launcher.job.environment import GPUS_VARIABLE
from launcher.units import GIB, counted

_IDLE_BYTES = 2 * GIB
_FREEING_S = 3
# The driver may never answer about a card that is broken.
_ANSWER_S = 20


class Gpu(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    memory_bytes: int
    # True for a MIG slice, which has a share of its card's memory and speed.
    is_slice: bool = False
    used_bytes: int = 0
    # This is its number in nvidia-smi.
    index_on_host: int = 0
    # This ends a sentence about the card, and says why it cannot be trusted.
    fault: str | None = None

    @property
    def is_crowded(self) -> bool:
        """Return whether more of its memory is in use than the driver or a desktop would take."""
        return self.used_bytes > max(_IDLE_BYTES, self.memory_bytes / 10)

    def describe_fault(self) -> str:
        known = f" ({self.uuid})" if self.uuid else ""
        return f"GPU {self.index_on_host}{known} {self.fault}. Have it reset or taken out, or use another machine."

    def describe_crowding(self) -> str:
        used = f"{self.used_bytes / GIB:.1f} of the {self.memory_bytes / GIB:.0f} GiB of GPU {self.index_on_host}"
        return f"another process holds {used}. `nvidia-smi` names it."


class Driver(NamedTuple):
    version: str
    # The newest CUDA that it runs, with a compatibility package if one is in use.
    cuda: tuple[int, int]


class Gpus(NamedTuple):
    visible: tuple[Gpu, ...] = ()
    # The value of CUDA_VISIBLE_DEVICES, if it is set.
    selection: str | None = None
    # Why GPUs that are there cannot be used.
    fault: str | None = None
    driver: Driver | None = None


def troubled_gpus(count: int, environment: Mapping[str, str]) -> list[Gpu]:
    """Return those of the first cards that are faulty or crowded."""
    found: list[Gpu] = []
    selection = environment.get(GPUS_VARIABLE, environment.get("CUDA_VISIBLE_DEVICES"))

    def ask() -> None:
        # The driver may take a moment to free what our own ranks held.
        for _ in range(_FREEING_S * 2):
            found[:] = [card for card in _find_gpus(selection).visible[:count] if card.fault or card.is_crowded]
            if not any(card.is_crowded for card in found):
                return
            time.sleep(0.5)

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_ANSWER_S)
    return list(found)


def find_gpus() -> Gpus:
    return _find_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))


def _find_gpus(selection: str | None) -> Gpus:
    if selection is not None and selection.strip() in ("", "-1"):
        return Gpus(selection=selection)
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        has_devices = bool(glob.glob("/dev/nvidia[0-9]*"))
        return Gpus((), selection, "its library libnvidia-ml.so.1 is missing" if has_devices else None)
    import pynvml

    try:
        installed, slices, driver = _ask_driver()
    except pynvml.NVMLError as error:
        # CUDA images ship the library on machines that have no card at all.
        is_absent = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card()
        return Gpus((), selection, None if is_absent else str(error))
    visible = select(installed, selection, slices)
    fault = None
    if installed and not visible:
        fault = f"CUDA_VISIBLE_DEVICES={selection} names none of the {len(installed)} GPUs"
    return Gpus(tuple(visible), selection, fault, driver)


def select(installed: list[Gpu], selection: str | None, slices: Mapping[str, Gpu] | None = None) -> list[Gpu]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES selects.

    As in CUDA, the value lists indices or UUID prefixes, and is read up to the first that names nothing. `slices` holds
    the MIG slices by name.
    """
    if selection is None:
        chosen = list(installed)
    else:
        chosen = []
        for word in map(str.strip, selection.split(",")):
            if word.startswith("MIG-"):
                matches = list({gpu for name, gpu in (slices or {}).items() if name.startswith(word)})
            else:
                numbered = enumerate(installed)
                matches = [gpu for index, gpu in numbered if word == str(index) or (word and gpu.uuid.startswith(word))]
            if word.startswith("GPU-") and not matches:
                # A card that is lost no longer tells its UUID.
                matches = [gpu for gpu in installed if not gpu.uuid and gpu not in chosen][:1]
            if len(matches) != 1 or matches[0] in chosen:
                break
            chosen += matches
    # A process can use only one slice, and then sees no other GPU.
    for gpu in chosen:
        if gpu.is_slice:
            return [gpu]
    return chosen


def _ask_driver() -> tuple[list[Gpu], dict[str, Gpu], Driver]:
    import pynvml

    pynvml.nvmlInit()
    try:
        installed: list[Gpu] = []
        slices: dict[str, Gpu] = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                card = _card(handle, index)
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN):
                    raise
                is_lost = error.value == pynvml.NVML_ERROR_GPU_IS_LOST
                fault = "has fallen off the bus" if is_lost else "does not answer the driver"
                installed.append(Gpu("lost card", "", (0, 0), 0, index_on_host=index, fault=fault))
                continue
            own_slices = _slices_of(card, handle)
            slices |= own_slices
            # Asking for a card that is split by MIG gives its first slice.
            installed.append(next((gpu._replace(uuid=card.uuid) for gpu in own_slices.values()), card))
        return installed, slices, _driver()
    finally:
        pynvml.nvmlShutdown()


def _card(handle: object, index: int) -> Gpu:
    import pynvml

    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    capability, used = pynvml.nvmlDeviceGetCudaComputeCapability(handle), _memory_bytes(handle, "used")
    return Gpu(name, uuid, capability, _memory_bytes(handle), False, used, index, _fault_of(handle))


def _fault_of(handle: object) -> str | None:
    """Return what is wrong with a card's memory. Each question is one that only some cards answer."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        _, _, is_pending, has_failed = pynvml.nvmlDeviceGetRemappedRows(handle)
        if has_failed:
            return "has bad memory that could not be remapped"
        if is_pending:
            return "has bad memory whose remapping waits for a reset"
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle):
            return "has bad memory whose retirement waits for a reset"
    with contextlib.suppress(pynvml.NVMLError):
        kind, since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if count := pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, since_reset):
            return f"has had {counted(count, 'uncorrected memory error')} since its last reset"
    return None


def _slices_of(card: Gpu, handle: object) -> dict[str, Gpu]:
    """Return a card's MIG slices, each under both of the names that CUDA_VISIBLE_DEVICES takes."""
    import pynvml

    slices: dict[str, Gpu] = {}
    # A card without MIG raises an error, and so does each place on it that holds no slice.
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):
                part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                name, uuid = pynvml.nvmlDeviceGetName(part), pynvml.nvmlDeviceGetUUID(part)
                place = f"{pynvml.nvmlDeviceGetGpuInstanceId(part)}/{pynvml.nvmlDeviceGetComputeInstanceId(part)}"
                gpu = Gpu(name, uuid, card.capability, _memory_bytes(part), True, _memory_bytes(part, "used"))
                gpu = gpu._replace(index_on_host=card.index_on_host, fault=card.fault)
                slices |= {uuid: gpu, f"MIG-{card.uuid}/{place}": gpu}
    return slices


def _driver() -> Driver:
    import pynvml

    try:
        # The _v2 call asks libcuda, and so sees a container's compatibility package.
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    except pynvml.NVMLError:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))


def _memory_bytes(handle: object, kind: str = "total") -> int:
    """Return a GPU's memory, or 0 if the driver does not say, as for a MIG parent or memory shared with the host."""
    import pynvml

    try:
        return int(getattr(pynvml.nvmlDeviceGetMemoryInfo(handle), kind))
    except pynvml.NVMLError:
        return 0


def _has_nvidia_card() -> bool:
    return any(Path(path).read_text().strip() == "0x10de" for path in glob.glob("/sys/bus/pci/devices/*/vendor"))
