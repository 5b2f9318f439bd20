"""Writes the verdicts of `smoke` or `rehearse` as JUnit XML, for CI."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree as xml

from launcher.cli.terminal import output
from launcher.problems import Refusal
from launcher.smoke.verdicts import Verdict

_RESULTS = {"smoke": "smoke test", "rehearse": "rehearsal"}


def check_junit_path(path: Path, command: str) -> None:
    """Refuse to overwrite any file but the same command's earlier one or an empty one, such as mktemp makes."""
    if path.is_file() and path.stat().st_size and not _is_ours(path, command):
        earlier = _RESULTS[command]
        raise Refusal(f"--junit {path} exists, and only an earlier {earlier}'s is ever overwritten. Name a new file.")


def _is_ours(path: Path, command: str) -> bool:
    try:
        return [suite.get("name") for suite in xml.parse(path).getroot()] == [f"gptlaunch {command}"]
    except (xml.ParseError, ValueError, LookupError):
        return False


def write_junit(path: Path, command: str, verdicts: Sequence[Verdict], notes: Sequence[str], seconds: float) -> None:
    counts = {
        "tests": str(len(verdicts)),
        "failures": str(sum(not verdict.passed for verdict in verdicts)),
        "errors": "0",
    }
    root = xml.Element("testsuites", counts)
    suite = xml.SubElement(root, "testsuite", counts, name=f"gptlaunch {command}", time=f"{seconds:.1f}")
    for verdict in verdicts:
        case = xml.SubElement(suite, "testcase", classname=f"gptlaunch.{command}", name=verdict.name)
        detail = output.printable(verdict.detail)
        if not verdict.passed:
            xml.SubElement(case, "failure", message=detail.partition("\n")[0]).text = detail
        xml.SubElement(case, "system-out").text = detail
    if notes:
        xml.SubElement(suite, "system-out").text = output.printable("\n".join(notes))
    path.parent.mkdir(parents=True, exist_ok=True)
    xml.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
