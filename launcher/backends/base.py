"""What a backend tells the renderer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from launcher.job.spec import Job


class FromShell(str):
    """A word that `launch.sh` works out as it runs. It reads as its value where that is known in advance."""

    expression: str

    def __new__(cls, value: str, expression: str) -> "FromShell":
        word = super().__new__(cls, value)
        word.expression = expression
        return word


def variable(name: str, known: object) -> FromShell:
    return FromShell(f"${name}" if known is None else str(known), f'"${{{name}:?set it on each node}}"')


def in_run_folder(job: Job, name: str) -> FromShell:
    """Follows the script, so that a copied run folder never writes to the original."""
    return FromShell(f"{job.out}/{name}", f'"$run/{name}"')


class Backend(NamedTuple):
    config_name: str
    template_values: Callable[[Job], dict[str, Any]]
    # The launcher and its options, up to the program that it starts.
    command: Callable[[Job], list[str]]
    # Files that the launcher needs besides the config.
    extra_files: Callable[[Job], dict[str, str]] = lambda job: {}
    # Has the last word on the config's text.
    finish_config: Callable[[Job, str], str] = lambda job, text: text
    # Protects a word from being rewritten by the launcher on its way to the ranks.
    escape: Callable[[str], str] = lambda word: word


def escape_for_torchrun(word: str) -> str:
    """It treats each argument as a template, in which `$$` stands for a dollar."""
    return word.replace("$", "$$")


def rendezvous(job: Job) -> tuple[str, str, str]:
    """The node's rank, and the master's address and port. On a cluster, each node is told them as it starts."""
    port = str(job.port) if job.launcher == "local" else FromShell(str(job.port), f'"${{GPTLAUNCH_PORT:-{job.port}}}"')
    if job.nodes == 1:
        return "0", "127.0.0.1", port
    return variable("NODE_RANK", job.node_rank), variable("MASTER_ADDR", job.master_addr), port


def torchrun(job: Job) -> list[str]:
    node_rank, master, port = rendezvous(job)
    return [
        "torchrun",
        *("--nnodes", str(job.nodes), "--nproc_per_node", str(job.gpus), "--node_rank", node_rank),
        *("--master_addr", master, "--master_port", port),
        "--no_python",
    ]
