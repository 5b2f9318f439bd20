"""Packs installed packages into wheels again, for a host that reaches no index."""

import re
import sysconfig
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def pack(requirements, folder):
    """Write the wheels of these requirements and of all that they need, unless the folder has them."""
    waiting, seen = [*map(Requirement, requirements)], set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        package = metadata.distribution(wanted.name)
        _pack_one(package, folder)
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(needed)


def _pack_one(package, folder):
    stem = f"{canonicalize_name(package.name).replace('-', '_')}-{package.version}"
    tag = re.findall(r"^Tag: (\S+)", package.read_text("WHEEL"), re.MULTILINE)[-1]
    path = folder / f"{stem}-{tag}.whl"
    if path.exists():
        return
    commands = {entry.name for entry in package.entry_points}
    (record,) = [str(file) for file in package.files if len(file.parts) == 2 and file.name == "RECORD"]
    pips_own = [record.replace("RECORD", name) for name in ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")]
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as wheel:
        for file in package.files:
            if file.parts[0] == ".." and file.parent.name == "bin" and file.name not in commands:
                name = f"{record.removesuffix('.dist-info/RECORD')}.data/scripts/{file.name}"
                wheel.writestr(name, re.sub(rb"\A#!.*python.*", b"#!python", file.read_binary()))
            elif file.parts[0] != ".." and file.suffix != ".pyc" and str(file) not in pips_own:
                wheel.write(file.locate(), str(file))
        wheel.writestr(record, "".join(f'"{name}",,\n' for name in (*wheel.namelist(), record)))


def write_tiny(folder, name, version):
    """It brings one module, and the packages of the tests' own environment after its own."""
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n")
        wheel.writestr(f"{name}.pth", sysconfig.get_path("purelib"))
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in (*wheel.namelist(), f"{info}/RECORD")))
