"""DeepSpeed: `ds_config.json` and the `deepspeed` launcher."""

from typing import Any

from launcher.backends.base import Backend, in_run_folder, rendezvous
from launcher.job.spec import Job
from launcher.plan.sizes import LARGEST_BUCKET, bucket_size


def _template_values(job: Job) -> dict[str, Any]:
    return {
        "bucket_size": bucket_size(job),
        "prefetch_size": min(LARGEST_BUCKET, 12 * job.hidden**2 // job.mp),
        "persistence_threshold": 10 * job.hidden,
        # A pipeline sums its tied gradients after the backward pass, so ZeRO must not reduce them during it.
        "overlap": job.device == "cuda" and job.pp == 1,
    }


def _command(job: Job) -> list[str]:
    node_rank, master, port = rendezvous(job)
    # Without a hostfile option, the launcher would pick up a site's /job/hostfile.
    place = ["--hostfile", "/dev/null"]
    if job.nodes > 1:
        place = ["--hostfile", in_run_folder(job, "hostfile"), "--no_ssh", "--node_rank", node_rank]
    return [
        "deepspeed",
        *("--num_nodes", str(job.nodes), "--num_gpus", str(job.gpus), *place),
        *("--master_addr", master, "--master_port", port, "--no_local_rank", "--no_python"),
    ]


def _hostfile(job: Job) -> dict[str, str]:
    """With --no_ssh the launcher only counts these lines; it never contacts the names."""
    lines = "".join(f"node{node} slots={job.gpus}\n" for node in range(job.nodes))
    return {"hostfile": lines} if job.nodes > 1 else {}


def _finish_config(job: Job, text: str) -> str:
    if job.deepspeed_config is None and not job.deepspeed_keys:
        return text
    from launcher.backends.deepspeed_merge import with_user_keys

    return with_user_keys(job, text)


BACKEND = Backend("ds_config.json", _template_values, _command, _hostfile, _finish_config)
