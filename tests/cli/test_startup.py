import subprocess
import sys

import pytest

from tests.support.commands import call, refusal, words

PROBE = """
import sys
from launcher.cli.main import run_command
def forbid(event, details):
    assert event not in ("subprocess.Popen", "os.fork", "os.posix_spawn", "socket.connect"), event
sys.addaudithook(forbid)
run_command(sys.argv[1:])
print("HEAVY", [name for name in ("torch", "deepspeed", "numpy", "rich") if name in sys.modules])
"""


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "run --help",
        "list",
        "run --dry-run -m 4 -g 8",
        "run -m 3",
        "presets",
        "plan --search --hardware h200 -g 8",
    ],
)
def test_help_dry_runs_and_refusals_import_nothing_heavy_and_start_nothing(command):
    done = subprocess.run([sys.executable, "-c", PROBE, *words(command)], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("HEAVY []\n")


def test_a_bare_h_points_to_help():
    assert "--help" in refusal("-h", command="run")


def test_usage_errors_are_refusals_with_the_nearest_word():
    assert "did you mean run" in refusal("", command="rnu")
    assert "--global-batch" in refusal("--global-bach 4")
    assert call("run --json --nonsense").json["errors"]
