"""Completion in real shells, and colour on a real terminal."""

import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import launcher
from launcher.backends import BACKEND_NAMES
from tests.support.commands import GPTLAUNCH, TINY, call, words

CASES = {
    "comp": ["compare", "completion"],
    "run --global": ["--global-batch"],
    "run --backend ": sorted(BACKEND_NAMES),
    "compare -g 2 --preset gpt2-": ["gpt2-large", "gpt2-medium", "gpt2-xl"],
    "plan --hardware a100": ["a100-40gb", "a100-80gb"],
}
# Each asks the shell for the words that Tab would offer after the line in $LINE.
SHELLS = {
    "bash": """eval "$(gptlaunch completion bash)"
        read -ra COMP_WORDS <<< "$LINE"; [[ $LINE == *' ' ]] && COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _gptlaunch_completion gptlaunch; printf '%s\\n' "${COMPREPLY[@]}" """,
    "fish": 'gptlaunch completion fish | source; complete --do-complete "$LINE" | cut -f1',
}


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(GPTLAUNCH).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("TERM", "xterm-256color")
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


def offered(shell, line):
    program = shutil.which(shell) or pytest.skip(f"needs {shell}")
    env = os.environ | {"LINE": f"gptlaunch {line}"}
    return sorted(subprocess.check_output([program, "-c", SHELLS[shell]], env=env, text=True).split())


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_commands_options_and_values(shell):
    assert {line: offered(shell, line) for line in CASES} == CASES


@pytest.mark.parametrize("line", ["run --job my", "run --data my", "status my", "report my"])
def test_paths_are_completed(line):
    Path("my-run").touch()
    assert offered("fish", line) == ["my-run"]


def test_zsh_registers_the_completion():
    program = shutil.which("zsh") or pytest.skip("needs zsh")
    script = 'autoload -U compinit; compinit -u; eval "$(gptlaunch completion zsh)"; print $_comps[gptlaunch]'
    assert subprocess.check_output([program, "-c", script], text=True) == "_gptlaunch_completion\n"


def on_a_terminal(command, **env):
    ours, theirs = pty.openpty()
    with subprocess.Popen([GPTLAUNCH, *words(command)], stdout=theirs, stderr=theirs, env=os.environ | env):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while chunk := terminal.read(4096):
                shown += chunk
    return shown.decode()


@pytest.mark.full
@pytest.mark.parametrize("command", ["run --mp 3", f"run {TINY} -s 2 --backend fsdp"], ids=["refusal", "live bar"])
def test_no_color_takes_every_colour_away(command):
    colour = r"\x1b\[(\d+;)*[349]\d(;\d+)*m"
    assert re.search(colour, on_a_terminal(command))
    plain = on_a_terminal(command, NO_COLOR="1")
    assert "error:" in plain or "Done: loss" in plain
    assert not re.search(colour, plain)


def test_the_version_is_the_packages():
    assert call("--version").out == f"gptlaunch, version {launcher.__version__}\n"
