"""Defines the kinds of value that the options for Slurm, containers and Kubernetes take."""

import math
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from launcher.job.values import LINE, PATH, SECONDS, Kind, repeated

# This asks for a node's whole memory, which Slurm writes as 0.
ALL_MEMORY = "all"
_MIB_IN = {"M": 1, "G": 2**10, "T": 2**20}
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL}){{0,3}}"
_LABEL_VALUE = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def slurm_seconds(text: str) -> int:
    found = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?", text)
    if found is None:
        raise ValueError("a Slurm time such as 90, 4:00:00 or 2-12, or one such as 4h")
    days, *fields = found.groups()
    # A lone number is minutes, and two are minutes and seconds, unless days come first.
    units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(unit * int(field or 0) for unit, field in zip(units, fields, strict=True))


def _slurm_time(raw: Any) -> str:
    text = str(raw).strip()
    if re.fullmatch(r"[\d.]+[smh]", text):
        text = str(math.ceil(SECONDS.parse(text) / 60))
    slurm_seconds(text)
    return text


def _sbatch_line(raw: Any) -> str:
    line: str = LINE.parse(raw).removeprefix("#SBATCH").strip()
    if not line.startswith("-"):
        raise ValueError("an option of sbatch, such as --qos=high")
    return line


def _srun_option(raw: Any) -> str:
    line: str = LINE.parse(raw).strip()
    try:
        is_option = bool(shlex.split(line)) and line.startswith("-")
    except ValueError:
        is_option = False
    if not is_option:
        raise ValueError("an option of srun with its quotes closed, such as --mpi=pmix")
    return line


def mebibytes(memory: str) -> int:
    return int(memory[:-1]) * _MIB_IN[memory[-1]]


def as_memory(mib: int) -> str:
    return f"{mib // 2**10}G" if mib % 2**10 == 0 else f"{mib}M"


def _memory(raw: Any) -> str:
    text = str(raw).strip()
    if text.lower() == ALL_MEMORY:
        return ALL_MEMORY
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([MGT])i?B?", text, re.IGNORECASE)
    if not found or not float(found[1]):
        raise ValueError("a size with its unit, such as 200G or 512M")
    return as_memory(math.ceil(float(found[1]) * _MIB_IN[found[2].upper()]))


def _image(raw: Any) -> str:
    """Parse a path if the text is spelt as one. Otherwise it is a registry's name, even if a folder has that name."""
    text: str = LINE.parse(raw)
    if text.startswith(("/", ".", "~")) or (text.endswith((".sif", ".sqsh")) and "://" not in text):
        return str(PATH.parse(text))
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@#+-]{0,511}", text):
        raise ValueError("a path such as ./train.sif, or a name such as registry.example.com/team/train:1.0")
    return text


class Mount(NamedTuple):
    source: str
    target: str
    is_read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount":
        paths = text.split(":")
        mode = paths.pop() if len(paths) > 1 and paths[-1] in ("ro", "rw") else "rw"
        has_target = len(paths) == 2
        if len(paths) > 2 or not paths[0] or (has_target and not paths[1].startswith("/")):
            raise ValueError("SRC, SRC:DST or SRC:DST:ro, with an absolute DST and no other colon")
        source = PATH.parse(paths[0])
        target = os.path.normpath(paths[1]) if has_target else source
        if target == "/":
            raise ValueError("a mount that does not hide the whole image")
        return cls(source, target, mode == "ro")

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.is_read_only else ''}"


class Volume(NamedTuple):
    claim: str
    path: str

    @classmethod
    def parse(cls, text: str) -> "Volume":
        claim, _, path = text.partition(":")
        if not re.fullmatch(_DNS_NAME, claim) or not path.startswith("/") or ":" in path or not path.strip("/."):
            raise ValueError("a claim's name and where to mount it, such as shared:/mnt/shared")
        return cls(claim, os.path.normpath(path))

    def __str__(self) -> str:
        return f"{self.claim}:{self.path}"


def volumes_of(texts: Iterable[str]) -> list[Volume]:
    return [Volume.parse(text) for text in texts]


def volume_holding(path: str, texts: Iterable[str]) -> Volume | None:
    holding = [volume for volume in volumes_of(texts) if Path(path).is_relative_to(volume.path)]
    return max(holding, key=lambda volume: len(volume.path), default=None)


def _matching(pattern: str, wanted: str, raw: Any) -> str:
    text: str = LINE.parse(raw)
    if not re.fullmatch(pattern, text):
        raise ValueError(wanted)
    return text


def _namespace(raw: Any) -> str:
    return _matching(_DNS_LABEL, "at most 63 lower-case letters, digits and hyphens", raw)


def _label(raw: Any) -> str:
    return _matching(_LABEL_VALUE, "at most 63 letters, digits, dots, hyphens and underscores", raw)


def _secret(raw: Any) -> str:
    return _matching(_DNS_NAME, "the name of a Secret in the namespace, in lower case", raw)


def _service_account(raw: Any) -> str:
    return _matching(_DNS_NAME, "the name of a service account in the namespace, in lower case", raw)


def _node_selector(raw: Any) -> str:
    return _matching(rf"({_DNS_NAME}/)?{_LABEL_VALUE}=({_LABEL_VALUE})?", "LABEL=VALUE, such as pool=h100", raw)


def _toleration(raw: Any) -> str:
    pattern = rf"({_DNS_NAME}/)?{_LABEL_VALUE}(={_LABEL_VALUE})?(:(NoSchedule|PreferNoSchedule|NoExecute))?"
    return _matching(pattern, "KEY[=VALUE][:EFFECT], such as spot=true:NoSchedule", raw)


def _resource(raw: Any) -> str:
    pattern = rf"({_DNS_NAME}/)?{_LABEL_VALUE}=\d{{1,12}}([kMGT]|[KMGT]i)?"
    text = _matching(pattern, "NAME=N, such as rdma/ib=1 or hugepages-2Mi=5120Mi", raw)
    if text.partition("=")[0] in ("cpu", "memory"):
        raise ValueError("a resource other than those of --cpus and --memory")
    return text


def split_destination(text: str) -> tuple[str, str]:
    """Split [USER@]HOST[:FOLDER] into what ssh takes and the folder, which may be empty."""
    found = re.fullmatch(r"((?:\w[\w.@-]*@)?)(?:(\w[\w.+-]*)|\[([0-9A-Fa-f:.]+)])(?::(.*))?", text, re.ASCII)
    if not found or (found[4] or "").isdecimal() or (found[4] or "").startswith("//"):
        raise ValueError("[USER@]HOST[:FOLDER], with a name that ssh knows (a port belongs in ssh's configuration)")
    return found[1] + (found[2] or found[3]), found[4] or ""


def _destination(raw: Any) -> str:
    split_destination(LINE.parse(raw))
    return str(raw)


SLURM_TIME = Kind("LIMIT", _slurm_time)
SBATCH_LINES = repeated('"OPTION"', _sbatch_line)
SRUN_OPTIONS = repeated('"OPTION"', _srun_option)
MEMORY = Kind("SIZE", _memory)
IMAGE = Kind("REF|PATH", _image)
MOUNTS = repeated("SRC[:DST]", lambda raw: str(Mount.parse(LINE.parse(raw))))
VOLUMES = repeated("CLAIM:PATH", lambda raw: str(Volume.parse(LINE.parse(raw))))
NAMESPACE = Kind("NAME", _namespace)
LABEL = Kind("NAME", _label)
SECRETS = repeated("NAME", _secret)
RESOURCES = repeated("NAME=N", _resource)
DESTINATION = Kind("HOST[:FOLDER]", _destination)
SERVICE_ACCOUNT = Kind("NAME", _service_account)
NODE_SELECTORS = repeated("LABEL=VALUE", _node_selector)
TOLERATIONS = repeated("KEY[=VALUE][:EFFECT]", _toleration)
