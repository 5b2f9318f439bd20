"""Runs a command so that it changes no file outside a few folders: `confine.py RULES COMMAND...`.

In a mount namespace, everything is read-only, and the folders that a script may want to write to are covered with
overlays, so that its writes succeed and are thrown away. Where the system allows no namespace, Landlock refuses them.

It is run by path, with only the standard library, so that it starts in a few milliseconds.
"""

import contextlib
import ctypes
import glob
import json
import os
import re
import struct
import sys

CANNOT_CONFINE = 125
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_AT_CWD, _AT_RECURSIVE, _READ_ONLY = -100, 0x8000, 1
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
# These are writing, removing, making files of each kind, moving between folders, and truncating.
_LANDLOCK_WRITES = 0x7FF2
_LANDLOCK_WITH_TRUNCATION = 3
_NO_NEW_PRIVILEGES = 38
# A socket does not work through an overlay, and these hold those of the system's services.
_NEVER_COVERED = ("/proc", "/sys", "/dev", "/run", "/var", "/etc", "/boot")
_CACHED_NAME = r"(models|datasets|spaces|kernels)--.+|.+\.lock|version\w*\.txt|CACHEDIR\.TAG"
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in (number, *arguments)]
    return _checked(_libc.syscall(*words))


def _mount(source: str, target: str, kind: str | None, flags: int = 0, options: str = "") -> None:
    words = [word and os.fsencode(word) for word in (source, target, kind, options)]
    _checked(_libc.mount(words[0], words[1], words[2], ctypes.c_ulong(flags), words[3] or None))


def _set_read_only(path: str, is_read_only: bool) -> None:
    change = struct.pack("4Q", _READ_ONLY * is_read_only, _READ_ONLY * (not is_read_only), 0, 0)
    _call(_MOUNT_SETATTR, _AT_CWD, os.fsencode(path), _AT_RECURSIVE * is_read_only, change, len(change))


def _is_cached(path: str) -> bool:
    is_dataset = glob.glob(f"{glob.escape(path)}/*/[0-9]*.[0-9]*.[0-9]*/")
    return bool(re.fullmatch(_CACHED_NAME, os.path.basename(path)) or is_dataset)


def _caches() -> tuple[list[str], dict[str, str]]:
    """Return the caches that stay writable, and each variable that names a folder with other files in it too."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    usual = {
        "HF_HUB_CACHE": f"{hugging_face}/hub",
        "HF_DATASETS_CACHE": f"{hugging_face}/datasets",
        "HF_MODULES_CACHE": f"{hugging_face}/modules",
        "HF_XET_CACHE": f"{hugging_face}/xet",
        "TORCH_EXTENSIONS_DIR": f"{cache}/torch_extensions",
        "TRITON_CACHE_DIR": "~/.triton",
    }
    folders, mixed = [f"{cache}/gptlaunch", f"{os.environ.get('TORCH_HOME') or f'{cache}/torch'}/hub"], {}
    for name, default in usual.items():
        folder = os.path.expanduser(os.environ.get(name) or default)
        is_chosen = os.environ.get(name) or (name.startswith("HF_") and os.environ.get("HF_HOME"))
        entries = glob.glob(f"{glob.escape(folder)}/*") if is_chosen else []
        cached = list(filter(_is_cached, entries))
        if set(entries) <= {*cached, f"{folder}/downloads"} and (cached or not entries):
            folders.append(folder)
        else:
            mixed[name] = folder
            folders += filter(os.path.isdir, [*cached, f"{folder}/.locks"])
    folders = [os.path.expanduser(folder) for folder in folders]
    for folder in folders:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return [os.path.realpath(folder) for folder in folders if os.access(folder, os.W_OK)], mixed


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS):
        _checked(_libc.unshare(_NEW_MOUNTS | _NEW_USERS))
        for name, line in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(line)
    _mount("none", "/", None, _RECURSIVE | _PRIVATE)


def _mount_points() -> dict[str, str]:
    with open("/proc/self/mounts", "rb") as mounts:
        rows = [line.split() for line in mounts]
    return {os.fsdecode(row[1].decode("unicode_escape").encode("latin-1")): row[2].decode() for row in rows}


def _coverable(folder: str, mount_points: dict[str, str]) -> list[str]:
    """Return the folder, or else its parts on the same file system, since an overlay would hide what is mounted."""
    if mount_points.get(folder) == "autofs":
        return []
    if not any(point.startswith(folder.rstrip("/") + "/") and point != "/" for point in mount_points):
        return [folder]
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.path not in (*mount_points, *_NEVER_COVERED) and entry.is_dir(follow_symlinks=False):
                found += _coverable(entry.path, mount_points)
    return found


def _cover(writable: list[str], wanted: list[str], layers: str) -> None:
    """Make everything read-only but the writable folders, and lay overlays over the wanted ones."""
    mount_points = _mount_points()
    covered = {part for folder in wanted for part in _coverable(os.path.realpath(folder), mount_points)}
    covered = {folder for folder in covered if not any(f"{folder}/".startswith(f"{own}/") for own in writable)}
    _mount("tmpfs", layers, "tmpfs")
    # Each is opened now, since the mounts that follow may hide it.
    handles = {}
    for folder in {*covered, *writable, layers}:
        with contextlib.suppress(OSError):
            handles[folder] = f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"
    _set_read_only("/", True)
    _set_read_only(layers, False)
    for number, folder in enumerate(sorted(handles.keys() - {layers})):
        if folder in writable:
            _mount(handles[folder], folder, None, _BIND | _RECURSIVE)
            _set_read_only(folder, False)
            continue
        upper, work = (f"{handles[layers]}/{name}-{number}" for name in ("upper", "work"))
        # A folder that takes no overlay stays read-only.
        with contextlib.suppress(OSError):
            os.mkdir(upper)
            os.mkdir(work)
            os.chmod(upper, os.stat(handles[folder]).st_mode & 0o7777 if os.access(folder, os.R_OK) else 0o700)
            own_attributes = ",userxattr" if os.geteuid() else ""
            options = f"lowerdir={handles[folder]},upperdir={upper},workdir={work}{own_attributes}"
            _mount("overlay", folder, "overlay", options=options)
    with contextlib.suppress(OSError):
        _set_read_only("/proc", False)


def _hide_cards() -> None:
    for card in glob.glob("/dev/nvidia*"):
        with contextlib.suppress(OSError):
            _mount(os.devnull, card, None, _BIND)


def _landlock(writable: list[str]) -> None:
    if _call(_LANDLOCK_CREATE, None, 0, 1) < _LANDLOCK_WITH_TRUNCATION:
        raise OSError("its Landlock is too old")
    rules = _call(_LANDLOCK_CREATE, struct.pack("Q", _LANDLOCK_WRITES), 8, 0)
    for folder in writable:
        handle = os.open(folder, os.O_PATH)
        _call(_LANDLOCK_ADD, rules, 1, struct.pack("=Qi", _LANDLOCK_WRITES, handle), 0)
    _checked(_libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _call(_LANDLOCK_RESTRICT, rules, 0)


def _namespaces_work(scratch: str) -> bool:
    """Try in a child, since some systems hand out a namespace in which nothing may be mounted."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        _enter_namespace()
        _mount("tmpfs", scratch, "tmpfs")
        _set_read_only("/", True)
    except OSError:
        os._exit(1)
    os._exit(0)


def main() -> None:
    with open(sys.argv[1], "rb") as file:
        rules = json.load(file)
    scratch, workdir = os.path.join(os.path.dirname(sys.argv[1]), ".scratch"), os.getcwd()
    os.makedirs(scratch, exist_ok=True)
    caches, mixed = _caches()
    writable = [*map(os.path.realpath, rules["writable"]), *caches]
    if _namespaces_work(scratch):
        _enter_namespace()
        if rules["hides_cards"]:
            _hide_cards()
        temporary = os.environ.get("TMPDIR") or "/tmp"
        usual = ["/", os.path.expanduser("~"), temporary, "/tmp", "/var/tmp", "/dev/shm", workdir]
        layers = os.path.join(os.path.realpath(scratch), f"layers-{os.getpid()}")
        os.mkdir(layers)
        _cover(writable, [*usual, *mixed.values(), *rules["wanted"]], layers)
        os.chdir(workdir)
    else:
        os.environ["TMPDIR"] = scratch
        # What these hold can be made again, which is not so of downloads.
        for name in mixed.keys() - {"HF_HUB_CACHE", "HF_DATASETS_CACHE"}:
            os.environ[name] = os.path.join(scratch, name)
        try:
            _landlock([*writable, "/dev", "/proc"])
        except OSError:
            if not rules["is_optional"]:
                sys.exit(CANNOT_CONFINE)
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
