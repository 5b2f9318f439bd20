"""Reads and writes safetensors files without their contents."""

import json
import math
import os
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..pretend_gpu.labels import HOST
from ..pretend_gpu.ledger import LEDGER, adopt
from ..pretend_gpu.shapes import is_too_large, layout_of
from ..pretend_gpu.values import new_tensor

_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# Quantized models keep their settings in integer tensors of up to this size.
_MOST_SETTINGS_BYTES = 1024
_PACKED_WEIGHTS = ("weight", "qzeros", "weight_packed", "_blocks", "_scales", "absmax")


def holds_settings(entry: Mapping[str, Any]) -> bool:
    start, end = entry["data_offsets"]
    return bool(end - start <= _MOST_SETTINGS_BYTES) and not _DTYPES[entry["dtype"]].is_floating_point


def write_sparse(path: Any, header: Mapping[str, Any], contents: Mapping[str, bytes]) -> None:
    """Write a safetensors file that has only the given contents. The rest of it takes no room on the disk."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    start = _LENGTH.size + len(text)
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    with open(path, "wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        file.truncate(start + max(ends, default=0))
        for name, content in contents.items():
            file.seek(start + header[name]["data_offsets"][0])
            file.write(content)


def read_header(file: Any) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's header, and where its tensors begin."""
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    return json.loads(file.read(min(length, 10**8))), _LENGTH.size + length


def save_hollow(tensors: Mapping[str, Tensor], filename: Any, metadata: Any = None) -> None:
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    contents, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        if holds_settings(header[name]) and not tensor.is_meta:
            contents[name] = tensor.cpu().numpy().tobytes()
    write_sparse(filename, header, contents)


class _Slice:
    def __init__(self, file: "_HollowFile", name: str, entry: Mapping[str, Any]) -> None:
        self._file, self._name = file, name
        self.get_shape = lambda: list(entry["shape"])
        self.get_dtype = lambda: entry["dtype"]

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.on_host(self._name)[index].to(self._file.device)


class _HollowFile:
    """Stands in for `safe_open`. It reads ids and settings, and no weights."""

    def __init__(self, filename: Any, device: Any) -> None:
        self._filename, self.device = filename, device or "cpu"
        with open(filename, "rb") as file:
            self._header, self._start = read_header(file)
        self._metadata = self._header.pop("__metadata__", None)
        needed = self._start + max((entry["data_offsets"][1] for entry in self._header.values()), default=0)
        if os.path.getsize(filename) < needed:
            raise OSError(f"{filename} is cut short: its header describes {needed:,} bytes")

    def __enter__(self) -> "_HollowFile":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._header)

    offset_keys = keys

    def metadata(self) -> Any:
        return self._metadata

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._header[name])

    def get_tensor(self, name: str) -> Tensor:
        return self.on_host(name).to(self.device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._header}

    def on_host(self, name: str) -> Tensor:
        entry = self._header[name]
        dtype, shape, (first, end) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        is_weight = dtype.is_floating_point or name.endswith(_PACKED_WEIGHTS) or is_too_large(math.prod(shape), dtype)
        if end > first and (holds_settings(entry) or not is_weight):
            with open(self._filename, "rb") as file:
                file.seek(self._start + first)
                return torch.frombuffer(bytearray(file.read(end - first)), dtype=dtype).view(shape)
        with torch._C._DisableTorchDispatch():
            host_peak = LEDGER.host_peak
            tensor = new_tensor(layout_of(torch.empty(shape, dtype=dtype, device="meta")), HOST, is_hollow=True)
            # The real file is mapped, so its pages are shared between the ranks, and can be dropped.
            adopt(tensor, False).resize(0, False)
            LEDGER.host_peak = host_peak
        return tensor


def adapt_reading(module: Any, rehearsal: Any) -> None:
    safe_open = module.safe_open

    def open_hollow(filename: Any, framework: str, device: Any = "cpu", **named: Any) -> Any:
        if framework in ("pt", "torch", "pytorch"):
            return _HollowFile(filename, device)
        return safe_open(filename, framework, device, **named)

    module.safe_open = open_hollow


def adapt_writing(module: Any, _: Any) -> None:
    module.save_file = save_hollow
