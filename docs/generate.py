"""Rewrites the parts of the docs that come from declarations in the code. `make docs` runs it, and a test checks it."""

import re
from itertools import groupby
from pathlib import Path

from launcher.backends import all_backends
from launcher.job.spec import OPTIONS, WITHOUT_FLAG, describe_default
from launcher.problems import flag


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def options() -> str:
    sections = []
    flagged = [(name, option) for name, option in OPTIONS.items() if name not in WITHOUT_FLAG]
    for title, members in groupby(flagged, lambda item: item[1].section):
        rows = [
            (
                f"`{' '.join([*option.aliases, flag(name), option.kind.metavar]).strip()}`",
                option.help,
                describe_default(option),
            )
            for name, option in members
        ]
        sections.append(f"### {title}\n\n{table(('option', 'meaning', 'default'), rows)}")
    return "\n\n".join(sections)


def limits() -> str:
    rows = [(backend.title, limit.combination, limit.reason) for backend in all_backends() for limit in backend.limits]
    return table(("backend", "cannot run", "because"), rows)


def regenerated(text: str) -> str:
    parts = {"options": options, "limits": limits}
    marked = r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: f"{found[1]}{parts[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
