"""The README and the manual."""

import glob
import re
import runpy
import shlex
from functools import partial
from pathlib import Path

import click
import pytest
import yaml

from launcher.cli.main import gptlaunch
from launcher.job.parity import allowed
from launcher.job.spec import Job
from tests.support.commands import GPTLAUNCH, ROOT
from tests.support.manual import PAGES, README, WALKS, commands_in, follow, in_a_shell

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_walk = pytest.mark.parametrize("page", WALKS, ids=lambda page: page.name)


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_a_page_is_up_to_date_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"](text) == text, "run `make docs`"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_every_command_in_the_manual_has_only_flags_that_exist():
    lines = [line for page in PAGES for line in commands_in(page, "gptlaunch") if "[OPTIONS]" not in line]
    assert len(lines) > 80
    for line in lines:
        name, *arguments = shlex.split(line)[1:]
        context = click.Context(gptlaunch)
        command = gptlaunch.get_command(context, name)
        command.make_parser(click.Context(command, parent=context)).parse_args(arguments)


def test_the_manuals_tolerances_are_the_ones_in_use():
    text = (ROOT / "docs/measurements.md").read_text()
    stated = re.findall(r"(?m)^\| .* \| (\de-\d) \| ([\d.]+)% \|$", text)
    in_use = [allowed(Job(precision=precision)) for precision in ("fp32", "bf16")]
    assert [(float(loss), float(norm) / 100) for loss, norm in stated] == in_use


def test_the_github_workflow_ends_with_the_checks():
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    assert workflow["jobs"]["checks"]["steps"][-1] == {"run": ".ci/run"}


@pytest.mark.wide
@each_walk
def test_a_pages_commands_work(train, page):
    def with_warm_ranks_and_little_work(command):
        name, *arguments = [found for word in shlex.split(command)[1:] for found in sorted(glob.glob(word)) or [word]]
        if "--steps" in arguments:
            position = arguments.index("--steps") + 1
            arguments[position] = str(max(1, int(arguments[position]) // 50))
        elif name == "run" and "--job" not in arguments:
            arguments += ["--steps", "3"]
        if name in ("run", "compare") and "--script" not in arguments:
            arguments += ["--eval-steps", "1"]
        result = train.call([name, *arguments])
        return result.code, result.err

    follow(page, with_warm_ranks_and_little_work)


@pytest.mark.full
@each_walk
def test_a_pages_commands_run_as_written(page):
    follow(page, partial(in_a_shell, Path(GPTLAUNCH).parent))
