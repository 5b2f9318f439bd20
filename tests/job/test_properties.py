import json

from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.job.options import OPTIONS
from launcher.job.settings import Settings, Source
from launcher.job.sources import saved_job_source
from launcher.render.files import Site, render
from launcher.rules.resolve import resolve
from launcher.schedulers.local import Local
from launcher.store.run.saved_job import RunInputs, SavedJob

CHOICES = {
    "gpus": [1, 2, 3, 4, 6, 8],
    "nodes": [1, 2, 3],
    "mp": [1, 2, 3, 4],
    "pp": [1, 2, 4],
    "interleave": [1, 2],
    "sequence_parallel": [True, False],
    "shard_size": [1, 2, 3],
    "batch": [1, 2, 3, 4],
    "accum": [1, 2, 4, 6],
    "global_batch": [7, 24, 96, 256],
    "layers": [2, 5, 8, 16],
    "hidden": [96, 100, 192],
    "heads": [3, 4, 12],
    "seq": [30, 64],
    "max_positions": [32, 2048],
    "zero": [0, 1, 2, 3],
    "ckpt_layers": [1, 3],
    "min_lr": [0, 0.5],
}
CHOICES |= {
    name: OPTIONS[name].kind.metavar.split("|")
    for name in ("backend", "precision", "grad_dtype", "offload", "placement", "optimizer", "recompute")
}
jobs = st.lists(st.sampled_from(sorted(CHOICES)), unique=True, max_size=9).flatmap(
    lambda names: st.fixed_dictionaries({name: st.sampled_from(CHOICES[name]) for name in names})
)


def resolved(flags):
    return resolve(Settings([Source("the command line", "flags", flags)]))


@settings(max_examples=800)
@given(jobs)
def test_an_accepted_job_renders_and_a_refusal_offers_what_clears_it(flags):
    job, problems, _, derived = resolved(flags)
    for problem in problems:
        assert problem.fixes, problem.message
        for fix in problem.fixes:
            assert problem.rule not in {other.rule for other in resolved(flags | fix).problems}
    if not problems:
        assert job.batch * job.accum * job.dp == job.global_batch
        assert job.mp * job.pp * job.dp == job.world_size
        assert all(getattr(job, name) == value for name, value in flags.items() if name != "offload")
        files = render(job, Site("python", 2, Local({}))).files
        assert all(json.loads(text) for name, text in files.items() if name.endswith(".json"))
        saved = json.loads(json.dumps(SavedJob.of(job, derived, RunInputs()).document))
        assert resolve(Settings([saved_job_source(saved, "job.json")])).job.to_json() == job.to_json()
