"""Imports a framework once, then forks the ranks of each job that it is sent, which spares each rank the import.

It reads one JSON request per line. It answers once when the ranks have started, and again with their exit codes.
SIGUSR1 ends the ranks.
"""

import gc
import importlib.util
import inspect
import json
import os
import signal
import sys
import time
import traceback

from launcher.worker import boot
from launcher.worker.parentage import die_with_parent
from tests.support import patches

PRELOADED = {
    "deepspeed": ["launcher.worker.engines.deepspeed", "launcher.worker.engines.fsdp", "torch.distributed.pipelining"],
    "scripts": ["deepspeed", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "lightning"],
    "colossalai": ["launcher.worker.engines.colossalai"],
}
ends_ranks = []


def run_rank(request, rank):
    die_with_parent()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    os.environ.update(request["env"], RANK=str(rank), LOCAL_RANK=str(rank))
    try:
        if request["script"]:
            run_script(request)
        if request["boots"]:
            run_through_boot(request)
        log = os.open(f"{request['folder']}/logs/rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        patches.apply(request["before"])
        importlib.import_module(request["module"]).main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run_through_boot(request):
    """As the launchers' ranks do."""
    rank = boot.Rank()
    if child := os.fork():
        os._exit(boot.watch(rank, boot.Child(child)))
    patches.apply(request["before"])
    die_with_parent()
    boot.attach(rank)
    boot.work(rank, [request["module"]])


def run_script(request):
    os.chdir(request["script"]["workdir"])
    patches.apply(request["before"])
    try:
        code = boot.run(request["script"]["arguments"])
    except SystemExit as leaving:
        code = leaving.code
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else 1)


def run_job(request, answer):
    ends_ranks.clear()
    # It closes when the last of the job's processes is gone.
    watched, held = os.pipe()
    pids = [os.fork() or run_rank(request, rank) for rank in range(int(request["env"]["WORLD_SIZE"]))]
    os.close(held)
    answer("started")
    codes, deadline = {}, time.monotonic() + request["timeout"]
    while len(codes) < len(pids):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            codes[pid] = os.waitstatus_to_exitcode(status)
            if codes[pid] and not request["boots"]:
                deadline = min(deadline, time.monotonic() + 5)
            continue
        if ends_ranks or time.monotonic() > deadline:
            for pid in set(pids) - set(codes):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    os.read(watched, 1)
    os.close(watched)
    answer([codes[pid] for pid in pids])


def preload(framework, device):
    if framework == "scripts":
        for name in (*PRELOADED[framework], "torch._dynamo", "torch.distributed.checkpoint.state_dict"):
            importlib.import_module(name)
        return
    modules = ["launcher.worker.trainer", "launcher.worker.probes.reference", "torch._dynamo", *PRELOADED[framework]]
    if device == "cuda":
        importlib.import_module("tests.support.pretend_gpu.over_gloo").install()
        modules += ["deepspeed.comm.torch"] if framework == "deepspeed" else []
    else:
        # It is an extra, which the tests on a real GPU do without.
        modules += ["bitsandbytes"] if importlib.util.find_spec("bitsandbytes") else []
        modules.append(f"launcher.worker.engines.{framework}_cpu")
    for name in modules:
        importlib.import_module(name)
    # Each rank would otherwise do the rest for itself, which takes longer than its training.
    if framework == "deepspeed":
        importlib.import_module("launcher.worker.engines.deepspeed_fixes").skip_compiler_start()
        for name in ("runtime.zero.muon.muon_optimizer", "runtime.quantization.config", "module_inject.auto_ep_layer"):
            importlib.import_module(f"deepspeed.{name}")
        assert sys.modules["deepspeed"].ops.__compatible_ops__
    else:
        # ColossalAI's logger does both for each line.
        importlib.import_module("rich.logging")
        inspect.stack()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    preload(*sys.argv[1:])
    gc.freeze()
    signal.signal(signal.SIGUSR1, lambda *_: ends_ranks.append(True))
    for line in sys.stdin:
        run_job(json.loads(line), lambda answer: print(json.dumps(answer), file=answers, flush=True))
