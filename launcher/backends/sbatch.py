"""The values of `job.sbatch`."""

import math
import re
from pathlib import Path
from typing import Any

from launcher.job.spec import Job


def sbatch_word(text: str) -> str:
    """#SBATCH lines are not read by a shell, but have quotes and backslashes of their own."""
    text = re.sub(r"[\x00-\x1f\x7f]", "_", text)
    return text if re.fullmatch(r"[\w./:,@%+=-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _with_quoted_value(line: str) -> str:
    """`--comment=my job` means one value. A line that has quotes or further options of its own is left as it is."""
    option, has_value, value = line.partition("=")
    return f"{option}={sbatch_word(value)}" if has_value and not re.search(r"[\"']| -", value) else line


def sbatch_values(job: Job, own_python: str, port_is_fixed: bool) -> dict[str, Any]:
    own_lines = " ".join(job.sbatch)
    # Slurm's file name patterns cannot spell a backslash or a control character. The script redirects itself anyway.
    can_name_log = not re.search(r"[\\\x00-\x1f\x7f]", job.out)
    return {
        "job": job,
        "name": job.name or Path(job.out).name,
        "log": f"{job.out.replace('%', '%%')}/logs/slurm.log" if can_name_log else "/dev/null",
        "own_lines": [_with_quoted_value(line) for line in job.sbatch],
        "asks_for_gpus": job.device == "cuda" and not re.search(r"--gpus|--gres=gpu|(^| )-G", own_lines),
        "asks_for_cpus": not re.search(r"--cpus-per-|--exclusive|(^| )-c", own_lines),
        "warning_s": min(65535, max(1, math.ceil(job.grace))),
        "command": [
            *(own_python, "-P", "-m", "launcher", "run", "--resume", "auto", "--out", job.out, "--launcher", "slurm"),
            *(("--port", str(job.port)) if port_is_fixed else ()),
        ],
    }
