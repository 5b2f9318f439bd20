import pytest

from launcher.cli.main import COMMANDS
from launcher.job.options import GROUPS, OPTIONS, WITHOUT_FLAG
from launcher.problems import flag
from tests.support.commands import call, dry_run

NAMES = [name for commands in COMMANDS.values() for name in commands]
FLAGS = [flag(name) for name in OPTIONS if name not in WITHOUT_FLAG]


def flags_in(text):
    """Those that begin a row."""
    rows = [line[2:].partition("  ")[0] for line in text.splitlines() if line.startswith("  -")]
    return {word.rstrip(",") for row in rows for word in row.split() if word.startswith("--")}


@pytest.mark.parametrize("command", ["", *NAMES])
def test_help_fits_a_screen(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = call(command, "--help")
    assert result.code == 0
    assert len(result.out.splitlines()) <= 40
    assert max(map(len, result.out.splitlines())) <= 80


def test_h_is_help_wherever_it_is_not_the_hidden_size():
    assert call("-h") == call("--help")
    assert all(f"  {name} " in call("-h").out for name in NAMES)
    assert call("status -h") == call("status --help")
    assert dry_run("-h 64")["job"]["hidden"] == 64


def test_every_option_is_in_one_group_and_in_all():
    summary = " ".join(call("run --help").out.split())
    shown = [flags_in(call("run --help", group).out) for group in GROUPS]
    assert all(group in summary for group in GROUPS)
    assert [sum(name in group for group in shown) for name in FLAGS] == [1] * len(FLAGS)
    assert flags_in(call("plan --help all").out) >= {*FLAGS, "--preset", "--job", "--search"}


@pytest.mark.parametrize("command", ["run", "plan", "init"])
def test_the_common_options_exist(command):
    own = {"--help", "--preset", "--job", "--dry-run", "--json", "--search", "--top"}
    assert flags_in(call(command, "--help").out) <= {*FLAGS, *own}


def test_a_topic_may_be_a_scheduler_or_an_option_and_an_unknown_one_still_gets_help():
    assert {"--partition", "--memory"} <= flags_in(call("run --help slurm").out)
    assert flags_in(call("run --help min-lr").out) == {"--min-lr"}
    for topic, shown in (("memory", "--memory"), ("kubernetes", "--image"), ("preset", "--preset"), ("job", "--job")):
        result = call("run --help", topic)
        assert (shown in flags_in(result.out), result.err) == (True, "")
    unknown = call("run --help optimiser")
    assert (unknown.code, unknown.out) == (0, call("run --help").out)
    assert "did you mean optimizer" in unknown.err
    assert call("run --help --gpus 8").out == call("run --gpus 8 --help").out == unknown.out
