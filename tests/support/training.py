"""Real training on real frameworks, with ranks forked from a warm server instead of started by a launcher."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from launcher.backends.render import render
from launcher.cli.run import run
from launcher.cluster import side_packages
from launcher.job.parity import allowed, largest_differences
from launcher.job.spec import Job
from launcher.launch.preflight import check_job
from launcher.launch.stage import staged
from launcher.store.run_folder import RunFolder
from tests.support.commands import words

# An odd vocabulary needs padding, and five layers split unevenly. Clipping acts on every step, and the large
# epsilon keeps Adam from hiding the size of a gradient, so that a wrong one shows in the loss.
PARITY = (
    "-l 5 -h 64 -e 4 -q 16 --vocab 259 --global-batch 8 --accum 2 -s 10 --lr 4e-3 --eps 1e-3 --clip 0.5 --eval-steps 1"
)


class Trainer:
    def __init__(self, scratch):
        self._scratch, self._numbers = scratch, itertools.count()
        self._servers, self._references = {}, {}

    def close(self):
        for server in self._servers.values():
            server.communicate()

    def _server(self, backend):
        kind = "colossalai" if backend == "colossalai" else "deepspeed"
        if kind not in self._servers:
            env = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
            if kind == "colossalai":
                assert side_packages.is_installed(), "run `gptlaunch setup colossalai`, as `make test` does"
                env["PYTHONPATH"] = os.pathsep.join(
                    filter(None, [str(side_packages.side_folder()), env.get("PYTHONPATH")])
                )
            command = [sys.executable, "-P", str(Path(__file__).with_name("rank_server.py")), kind]
            self._servers[kind] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
            )
        return self._servers[kind]

    def attempt(self, *options, before="", edit=None, module="launcher.worker.trainer"):
        """Returns the run folder and the ranks' exit codes. `before` is code that each rank runs first."""
        arguments = words("--device cpu", *options)
        if "--out" not in arguments and "--resume" not in arguments:
            arguments += ["--out", str(self._scratch / f"run-{next(self._numbers)}")]
        return self.launch(run.request_from(arguments), before=before, edit=edit, module=module)

    def launch(self, request, *, module, before="", edit=None):
        checked = check_job(request, "run")
        job, rendered = checked.job, render(checked.job, checked.site)
        with checked, staged(checked, rendered) as folder:
            folder.logs.mkdir(exist_ok=True)
            folder.clear_control()
            if edit:
                edit(folder)
            ranks = 1 if module.endswith("reference") else job.world_size
            place = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(job.port)}
            env = rendered.env | place | {"GPTLAUNCH_SUPERVISED": "1"}
            server = self._server(job.backend)
            order = {"folder": job.out, "env": env, "before": before, "module": module, "timeout": 120}
            print(json.dumps(order), file=server.stdin, flush=True)
            return folder, json.loads(server.stdout.readline())

    def __call__(self, *options, **settings):
        folder, codes = self.attempt(*options, **settings)
        logs = [folder.rank_log(rank).read_text()[-2500:] for rank, code in enumerate(codes) if code]
        assert not logs, f"{codes}\n" + min(logs, key=lambda log: ("Connection" in log, "Traceback" not in log))
        return folder

    def reference(self, *options):
        key = tuple(words(*options))
        if key not in self._references:
            folder = self(*options, module="launcher.worker.reference")
            self._references[key] = json.loads((folder.path / "reference.json").read_text())
        return self._references[key]

    def differences(self, options, base=PARITY, **settings):
        """From the single-process loop, and what is allowed."""
        folder = self(base, options, **settings)
        return largest_differences(folder.read_metrics(), self.reference(base)), allowed(job_of(folder))


def job_of(folder: RunFolder):
    return Job.from_json(folder.read_job())


def losses(folder):
    return [record["loss"] for record in folder.read_metrics()]
