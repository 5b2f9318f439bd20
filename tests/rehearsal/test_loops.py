"""`rehearse` with plain loops: its figures, and how it tells a job's failure from its own."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.commands import ROOT, call, refusal
from tests.support.rehearsals import GIB, ONE_GPU, rehearsed, script

full, wide = pytest.mark.full, pytest.mark.wide
WIDTH = 2**15
LOOP = f"""
    import torch
    model = torch.nn.Linear({WIDTH}, {WIDTH}, bias=False, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    def step(rows=8):
        loss = model(torch.randn(rows, {WIDTH}, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()
"""
FOR_EVER = "while True: step()"
EPOCH = "for number, _ in enumerate(torch.utils.data.DataLoader(torch.zeros(1000))):\n    step()"


@wide
def test_a_loop_that_never_ends_is_measured_after_two_steps():
    found = rehearsed(ONE_GPU, "--junit out.xml", script(LOOP, FOR_EVER))
    assert [found["memory_bytes"][part] / GIB for part in ("parameters", "gradients", "optimizer")] == pytest.approx(
        [4, 4, 8]
    )
    assert 16 * GIB < found["peak_bytes"] < 16.1 * GIB and found["needed_bytes"] > found["peak_bytes"] + GIB
    assert found["parameters"] == found["trainable_parameters"] == WIDTH**2
    assert found["flops_per_step"] == 2 * 2 * 8 * WIDTH**2 and found["step_time_s"] > 0
    assert found["peak_at"]["own_line"].endswith("train.py:7")
    assert any("train.py:10" in item for item in found["made_up"])
    assert ElementTree.parse("out.xml").getroot().get("failures") == "0"


@full
def test_tensors_that_fit_the_card_do_not_fit_beside_the_context():
    Path("card.toml").write_text('base = "a100-80gb"\nmemory_gib = 16.5')
    result = call("rehearse --backend fsdp --hardware card.toml --junit out.xml", script(LOOP, FOR_EVER))
    assert result.code == 1 and "DOES NOT FIT: it needs 17.0 GiB" in result.out
    assert ElementTree.parse("out.xml").getroot().get("failures") == "1"


MISTAKES = {
    "different devices": f"model(torch.ones(1, {WIDTH}))",
    "one dtype": f"model(torch.ones(1, {WIDTH}, device='cuda').half())",
    "same reduction dim": "model(torch.ones(1, 7, device='cuda'))",
    "9 is out of range for the 9 rows": "torch.nn.Embedding(9, 4).cuda()(torch.tensor([9]).cuda())",
    "5 is out of range for the 5 classes": "torch.nn.functional.cross_entropy(torch.ones(1, 5), torch.tensor([5]))",
    "invalid device ordinal": "torch.ones(1, device='cuda:3')",
    "ValueError: its own": "for number in range(2):\n    loss = step()\n    if number: raise ValueError('its own')",
    "empty_cach": f"{EPOCH}\ntorch.cuda.empty_cach()",
    "NameError": f"{EPOCH}\nundefined()",
}


@wide
@pytest.mark.thinned("full", keep_every=8)
@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_fails_the_job_at_its_line(words):
    found = rehearsed(ONE_GPU, script(LOOP, MISTAKES[words]), outcome="fails")
    assert words in found["error"] and "train.py:1" in found["error"]
    assert found["peak_bytes"] is None


DOUBTS = {
    "made up": "loss = step()\nassert loss > 2.5",
    "depends on values": "model.weight.unique()",
    "SIGSEGV": "import ctypes; ctypes.string_at(0)",
    "without a step": "",
    "needs a real GPU": "torch.cuda.CUDAGraph()",
    "'nvidia-smi'": "import subprocess; subprocess.run(['nvidia-smi'], env={'PATH': '/nowhere'})",
    "'logged' is not defined": f"{EPOCH}\n    if number == 99: logged = 1\nprint(logged)",
    "IndexError": f"best = []\n{EPOCH}\n    if number == 99: best.append(1)\nprint(best[-1])",
    "FileNotFoundError": f"{EPOCH}\n    if number == 99: open('best', 'w')\nopen('best')",
}


@wide
@pytest.mark.thinned("full", keep_every=8)
@pytest.mark.parametrize("words", DOUBTS)
def test_what_only_the_rehearsal_cannot_do_is_unknown(words):
    assert words in rehearsed(ONE_GPU, script(LOOP, DOUBTS[words]), outcome="unknown")["error"]


@full
def test_without_a_compiler_it_says_what_to_install(monkeypatch):
    Path("bin").mkdir()
    Path("bin/true").symlink_to("/bin/true")
    Path("bin/env").symlink_to("/usr/bin/env")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert "Install g++" in rehearsed(ONE_GPU, script(LOOP, FOR_EVER), outcome="unknown")["error"]


@full
def test_an_epochs_longest_rows_its_evaluation_and_its_save_are_seen():
    body = """
        from torch.utils.data import DataLoader
        from torch.nn.utils.rnn import pad_sequence
        def loader(longest):
            rows = [torch.ones(longest if place == 777 else 5) for place in range(1000)]
            return DataLoader(rows, 4, shuffle=True, num_workers=2, collate_fn=lambda rows: pad_sequence(rows, True))
        for epoch in range(100):
            for batch in loader(100):
                step(batch.numel())
            model.eval()
            with torch.no_grad():
                for batch in loader(2**15):
                    model(torch.randn(batch.numel(), model.in_features, device="cuda"))
            model.train()
            torch.save(model.state_dict(), "weights.pt")
    """
    found = rehearsed(ONE_GPU, script(LOOP, body))
    assert found["batch_shapes"] == {"batch": [4, 100]}
    assert found["peak_at"]["phase"] == "evaluation"
    assert found["peak_bytes"] / GIB == pytest.approx(12 + 2 * 16, abs=0.1)
    assert not Path("weights.pt").exists()


@full
def test_the_search_gives_a_sharded_loop_more_gpus():
    body = """
        import torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("nccl")
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(24)))
        for module in (*model, model):
            fully_shard(module)
        optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters(), fused=True)
        while True:
            model(torch.ones(1, 2**14, device="cuda")).sum().backward()
            optimizer.step()
    """
    found = rehearsed("--search --backend fsdp --hardware a100-40gb", script(body), outcome="does not fit")
    assert [(one["settings"].get("gpus"), one["outcome"]) for one in found["candidates"]] == [
        (4, "fits"),
        (2, "does not fit"),
        (None, "does not fit"),
    ]


@full
@pytest.mark.parametrize(
    "example",
    [
        "--backend fsdp --script plain_torch.py",
        "--backend fsdp --script lightning_trainer.py",
        "--zero 2 --script-args hf --script hf_trainer.py",
        "--backend fsdp --zero 0 --script-args hf --script trl_lora_chat.py",
    ],
)
def test_each_example_is_rehearsed(example):
    *options, name = example.split()
    found = rehearsed("--gpus 2 --hardware l4", options, ROOT / "examples" / name)
    assert found["trainable_parameters"] > 0 and found["phase_peak_bytes"]["backward"] > 0
    assert list(Path().iterdir()) == []


@wide
@pytest.mark.thinned("full", keep_every=3)
@pytest.mark.parametrize("backend", ["fsdp", "deepspeed", "colossalai"])
def test_the_built_in_trainer_is_rehearsed_on_the_fullest_stage(backend):
    job = f"--backend {backend} --hardware h100-80gb --preset llama3.2-1b -l 2 -g 4 --pp 2 -b 1 --accum 2 --seq 128"
    found = rehearsed(job, "--no-tie-embeddings --layers 3")
    plan = call("plan --json", job, "--no-tie-embeddings --layers 3").json
    assert found["parameters"] == plan["parameters"]
    assert found["memory_bytes"]["parameters"] == pytest.approx(plan["memory_bytes"]["parameters"], rel=0.01)


def test_bad_limits_and_a_job_on_cpus_are_refused():
    assert "--script-time must be" in refusal("--script-time soon", command="rehearse")
    assert "--script-memory must be" in refusal("--script-memory 5", command="rehearse")
    assert "a job on GPUs" in refusal("--device cpu", command="rehearse")


def test_a_refusal_is_written_to_the_junit_file_and_other_files_are_left_alone():
    Path("notes.xml").write_text(json.dumps("mine"))
    assert "only an earlier rehearsal's" in refusal("--junit notes.xml", command="rehearse")
    refusal("--junit out.xml --mp 3", command="rehearse")
    assert ElementTree.parse("out.xml").getroot().get("failures") == "1"


@full
def test_results_that_pile_up_in_a_loops_evaluation_are_counted():
    body = """
        step(); model.eval()
        with torch.no_grad():
            rows = torch.utils.data.DataLoader(torch.zeros(1000, 2))
            kept = [model(torch.ones(2**11, model.in_features, device="cuda")) for _ in rows]
    """
    found = rehearsed(ONE_GPU, script(LOOP, body), outcome="does not fit")
    assert found["memory_bytes"]["evaluation"] / GIB == pytest.approx(250, abs=1)


@full
def test_samplers_workers_texts_and_saves_to_a_stream_work_as_in_the_real_job():
    body = """
        import datasets, io
        from torch.utils import data
        class Stream(data.IterableDataset):
            def __iter__(self):
                yield from [torch.tensor([data.get_worker_info().num_workers, self.opened])] * 4
        def begin(worker):
            data.get_worker_info().dataset.opened = 7
        assert next(iter(data.DataLoader(Stream(), num_workers=2, worker_init_fn=begin))).tolist() == [[2, 7]]
        rows = [torch.ones(9 if place == 3 else 2) for place in range(6)]
        assert next(iter(data.DataLoader(rows, 2, sampler=data.SubsetRandomSampler([0, 1, 2])))).shape == (2, 2)
        texts = datasets.Dataset.from_dict({"text": ["a", "b" * 99, "c"], "labels": [[1, 2], [1], [1]]})
        assert next(iter(data.DataLoader(texts, collate_fn=list)))[0]["text"] == "b" * 99
        stream = io.BytesIO()
        torch.save({"model": model.state_dict(), "epoch": 3}, stream)
        stream.seek(0)
        saved = torch.load(stream)
        assert saved["epoch"] == 3 and saved["model"]["weight"].is_cuda
    """
    found = rehearsed(ONE_GPU, "--script-memory 2G", script(LOOP, body, FOR_EVER))
    assert found["peak_bytes"] / GIB == pytest.approx(20, abs=0.1)


@full
def test_a_missing_file_after_a_first_evaluation_is_the_jobs_fault():
    body = """
        with torch.no_grad():
            for row in torch.utils.data.DataLoader(torch.zeros(9, 2)):
                model(torch.ones(1, model.in_features, device="cuda"))
        open("train.jsonl")
    """
    assert "train.jsonl" in rehearsed(ONE_GPU, script(LOOP, body), outcome="fails")["error"]


@full
@pytest.mark.parametrize("accum", [1, 4])
def test_an_accelerate_loops_evaluation_and_save_follow_its_epoch(accum):
    body = f"""
        import accelerate, torch
        accelerator = accelerate.Accelerator(gradient_accumulation_steps={accum})
        model = torch.nn.Linear(8, 2**24)
        loaders = [torch.utils.data.DataLoader(torch.ones(2000, 8), 4) for _ in range(2)]
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, training, held_out = accelerator.prepare(model, optimizer, *loaders)
        while True:
            model.train()
            for rows in training:
                with accelerator.accumulate(model):
                    accelerator.backward(model(rows).sum()); optimizer.step(); optimizer.zero_grad()
            model.eval()
            with torch.no_grad():
                kept = [model(rows) for rows in held_out]
            accelerator.save_state("state")
    """
    found = rehearsed("--backend fsdp --gpus 2 --hardware l4", script(body), outcome="does not fit")
    assert found["memory_bytes"]["evaluation"] / GIB == pytest.approx(1000 / 16, abs=1) and found["error"] is None


@full
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_lightning_saves_under_fsdp(kind):
    body = f"""
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
            def training_step(self, rows):
                return self.layers(rows).sum()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        strategy = lightning.pytorch.strategies.FSDPStrategy(state_dict_type="{kind}")
        lightning.Trainer(devices=4, strategy=strategy).fit(Model(), torch.utils.data.DataLoader(torch.ones(99, 4096)))
    """
    found = rehearsed("--backend fsdp --gpus 4 --hardware l4", script(body))
    assert found["parameters"] == 4 * 4096 * 4097 and found["phase_peak_bytes"]["saving"] > 8 * found["parameters"]


@full
@pytest.mark.parametrize(
    ("keeps", "steps", "outcome", "words"),
    [
        ("kept.append(out)", 1000, "unknown", "128.0 MiB more on the GPU"),
        ("kept.append(out[:2].clone())", 10**6, "unknown", "0.2 MiB more on the GPU"),
        ("kept.append(out)", 20, "fits", "memory after about 4"),
        ("kept = out", 1000, "fits", None),
    ],
)
def test_results_that_pile_up_over_the_steps_are_named(keeps, steps, outcome, words):
    body = f"""
        kept = []
        for _ in torch.utils.data.DataLoader(torch.zeros({steps})):
            out = model(torch.ones(2**10, model.in_features, device="cuda")).detach()
            step()
            {keeps}
    """
    found = rehearsed(ONE_GPU, script(LOOP, body), outcome=outcome)
    said = " ".join([found["error"] or "", *found["warnings"]])
    assert words in said if words else "more on the GPU" not in said
    assert found["not_rehearsed"] == ["what the loop does only after its first 3 steps. No evaluation was seen"]


@full
def test_an_error_after_a_loader_that_reads_ahead_is_doubted_too():
    body = """
        import accelerate
        logged = []
        for number, _ in enumerate(accelerate.Accelerator().prepare(torch.utils.data.DataLoader(torch.zeros(99)))):
            step()
            if number == 50: logged.append(1)
        1 / len(logged)
    """
    assert "cut the training short" in rehearsed(ONE_GPU, script(LOOP, body), outcome="unknown")["error"]


@full
def test_what_the_setup_may_provide_is_no_fault_of_the_job():
    job = ONE_GPU, script("import os; os.environ['DATA_DIR']")
    fails = rehearsed(*job, outcome="fails")
    assert "--setup" in rehearsed("--setup true", *job, outcome="unknown")["error"]
    assert fails.keys() == rehearsed(ONE_GPU, script(LOOP, FOR_EVER)).keys()


@full
def test_the_search_skips_sizes_that_the_job_cannot_have():
    Path("card.toml").write_text('base = "a100-80gb"\nmemory_gib = 8')
    job = "--search --global-batch 1 --backend fsdp --hardware card.toml"
    found = rehearsed(job, script(LOOP, FOR_EVER), outcome="does not fit")
    assert [one["settings"] for one in found["candidates"]] == [{}]
