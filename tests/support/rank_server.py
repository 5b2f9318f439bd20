"""Imports a framework once, then forks the ranks of each job that it is sent, which spares each rank the import.

It reads one JSON request per line, and answers with the ranks' exit codes.
"""

import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback

PRELOADED = {
    "deepspeed": ["launcher.worker.engines.deepspeed", "launcher.worker.engines.fsdp", "torch.distributed.pipelining"],
    "colossalai": ["launcher.worker.engines.colossalai", "launcher.worker.engines.colossalai_cpu"],
}


def run_rank(request, rank):
    log = os.open(f"{request['folder']}/logs/rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"], RANK=str(rank), LOCAL_RANK=str(rank))
    try:
        exec(request["before"], {})
        importlib.import_module(request["module"]).main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run_job(request):
    pids = [os.fork() or run_rank(request, rank) for rank in range(int(request["env"]["WORLD_SIZE"]))]
    codes, deadline = {}, time.monotonic() + request["timeout"]
    while len(codes) < len(pids):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            codes[pid] = os.waitstatus_to_exitcode(status)
            if codes[pid]:
                deadline = min(deadline, time.monotonic() + 1)
            continue
        if time.monotonic() > deadline:
            for pid in set(pids) - set(codes):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    return [codes[pid] for pid in pids]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    common = ["launcher.worker.trainer", "launcher.worker.reference", "torch._dynamo", "bitsandbytes"]
    for name in common + PRELOADED[sys.argv[1]]:
        importlib.import_module(name)
    if sys.argv[1] == "deepspeed":
        # Each of its ranks would otherwise do this for itself.
        importlib.import_module("launcher.worker.engines.deepspeed_fixes").skip_compiler_start()
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run_job(json.loads(line))), file=answers, flush=True)
