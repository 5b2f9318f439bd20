"""This machine's NVIDIA GPUs, read from the driver without importing torch or starting a process."""

import ctypes
import glob
import os
from pathlib import Path
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    memory_bytes: int


class Gpus(NamedTuple):
    visible: tuple[Gpu, ...] = ()
    # The value of CUDA_VISIBLE_DEVICES, if it is set.
    selection: str | None = None
    # Why GPUs that are there cannot be used.
    fault: str | None = None


def find_gpus() -> Gpus:
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is not None and selection.strip() in ("", "-1"):
        return Gpus(selection=selection)
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        has_devices = bool(glob.glob("/dev/nvidia[0-9]*"))
        return Gpus((), selection, "its library libnvidia-ml.so.1 is missing" if has_devices else None)
    import pynvml

    try:
        installed = _ask_driver()
    except pynvml.NVMLError as error:
        # CUDA images ship the library on machines that have no card at all.
        is_absent = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card()
        return Gpus((), selection, None if is_absent else str(error))
    visible = installed if selection is None else select(installed, selection)
    is_misselected = installed and not visible
    fault = f"CUDA_VISIBLE_DEVICES={selection} names none of the {len(installed)} GPUs" if is_misselected else None
    return Gpus(tuple(visible), selection, fault)


def select(installed: list[Gpu], selection: str) -> list[Gpu]:
    """CUDA's own reading: indices or UUID prefixes, up to the first that names nothing."""
    chosen = []
    for word in map(str.strip, selection.split(",")):
        if word.startswith("MIG-") and installed:
            # A process can use only one slice of a card.
            return installed[:1]
        matches = [
            gpu for index, gpu in enumerate(installed) if word == str(index) or (word and gpu.uuid.startswith(word))
        ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _ask_driver() -> list[Gpu]:
    import pynvml

    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetCudaComputeCapability(handle),
                _memory_bytes(handle),
            )
            for handle in handles
        ]
    finally:
        pynvml.nvmlShutdown()


def _memory_bytes(handle: object) -> int:
    """0 where the driver does not say, as for a MIG parent or memory shared with the host."""
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:
        return 0


def _has_nvidia_card() -> bool:
    return any(Path(path).read_text().strip() == "0x10de" for path in glob.glob("/sys/bus/pci/devices/*/vendor"))
