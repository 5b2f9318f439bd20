"""Reads hostfiles in their several dialects, and Slurm's node lists."""

import ipaddress
import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

from launcher.job.textfile import read_text_file
from launcher.problems import Refusal, brief

MAX_HOSTS = 16384
_MAX_HOSTFILE_BYTES = 4 * 2**20
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_FORMS = "HOST, HOST slots=N, HOST:N or HOST N, with user@ or port=N if needed"
_SETTINGS = {"slots": "slots", "slots-max": "", "max_slots": "", "max-slots": "", "port": "port", "user": "user"}


class Host(NamedTuple):
    name: str
    slots: int | None = None
    user: str | None = None
    port: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name}:{self.port}" if self.port else self.name


def is_host_name(name: str) -> bool:
    """Return whether this is a host name or an IP address, which neither a shell nor ssh can take for more."""
    if ":" not in name:
        return _NAME.fullmatch(name) is not None

    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return re.fullmatch(r"[\w:.%]+", name) is not None


def read_hostfile(path: Path) -> list[Host]:
    hosts: dict[tuple[str, int | None], Host] = {}
    faults = []
    for number, line in enumerate(read_text_file(path, "hostfile", _MAX_HOSTFILE_BYTES).split("\n"), 1):
        try:
            for host in _parse_line(line.partition("#")[0].strip()):
                # PBS repeats a name once per process, which says nothing about GPUs.
                if hosts.setdefault((host.name, host.port), host) != host:
                    raise ValueError(f"{host.name} is there twice, with different settings")
        except ValueError as fault:
            faults.append(f"{path}, line {number}: {fault}, in {brief(line.strip())}. Write {_FORMS}.")
        if len(hosts) > MAX_HOSTS:
            raise Refusal(f"{path} names more than the limit of {MAX_HOSTS:,} hosts.")
    if faults:
        raise Refusal(*faults[:10])
    if not hosts:
        raise Refusal(f"{path} names no host. Write one per line: {_FORMS}.")
    return list(hosts.values())


def _parse_line(line: str) -> list[Host]:
    if not line:
        return []
    if len(line) > 1000:
        raise ValueError("the line is longer than 1,000 characters")
    first, *words = re.sub(r"\s*=\s*", "=", line).split()
    user, _, name = first.rpartition("@")
    settings = {"user": user} if user else {}
    if counted := re.fullmatch(r"\[(.*:.*)\](?::(\d+))?|([^:]+):(\d+)", name):
        name = counted[1] or counted[3]
        if count := counted[2] or counted[4]:
            words.append(count)
    for word in words:
        assignment = f"slots={word}" if word.isdecimal() else word
        key, _, value = assignment.partition("=")
        setting = _SETTINGS.get(key.lower())
        if setting is None or not value or (setting and settings.setdefault(setting, value) != value):
            raise ValueError(f"{brief(word)} is not understood")
    if "user" in settings and not _NAME.fullmatch(settings["user"]):
        raise ValueError(f"{brief(settings['user'])} is not a user name")
    slots, port = (_count(settings, key, most) for key, most in (("slots", 4096), ("port", 65535)))
    return [Host(expanded, slots, settings.get("user"), port) for expanded in expand_node_list(name)]


def _count(settings: dict[str, str], key: str, most: int) -> int | None:
    if key not in settings:
        return None
    if not (settings[key].isdecimal() and 1 <= int(settings[key]) <= most):
        raise ValueError(f"{key} must be from 1 to {most}")
    return int(settings[key])


def expand_node_list(text: str) -> list[str]:
    """Expand a list such as `r[0-1]_n[08-09],head`. Past `MAX_HOSTS`, raise ValueError before doing the work."""
    names: list[str] = []
    for item in re.split(r",(?![^\[\]]*\])", text):
        parts = re.split(r"\[([^\[\]]*)\]", item)
        # The parts at odd positions were inside brackets.
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"it names more than the limit of {MAX_HOSTS:,} hosts")
        names += map("".join, itertools.product(*choices))
    for name in names:
        if not is_host_name(name):
            raise ValueError(f"{brief(name)} is not a host name")
    return names


def _numbers(group: str) -> list[str]:
    numbers: list[str] = []
    for span in group.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", span)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{brief(span)} is not a number or a rising range")
        values = range(int(found[1]), int(found[2] or found[1]) + 1)
        if len(numbers) + len(values) > MAX_HOSTS:
            raise ValueError(f"it names more than the limit of {MAX_HOSTS:,} hosts")
        numbers += (str(value).zfill(len(found[1])) for value in values)
    return numbers


def name_some(names: list[str]) -> str:
    shown = ", ".join(names[:4])
    if len(names) > 4:
        shown += f" and {len(names) - 4:,} more"
    return shown
