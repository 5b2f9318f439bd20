from dataclasses import replace

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from launcher.data.samples import Samples
from launcher.job.spec import Job
from launcher.models import FAMILIES
from launcher.store.huggingface.model_folder import from_theirs, to_theirs
from launcher.store.run.folder import RunFolder
from launcher.worker.checkpointing.start_weights import seeded_weights
from launcher.worker.model import make_decoder
from tests.support.commands import dry_run
from tests.support.training import PARITY, job_of

JOB = Job(layers=3, hidden=48, heads=4, seq=12, vocab=97, max_positions=20)
TOKENS = torch.randint(97, (2, 12), generator=torch.Generator().manual_seed(0))


def their_model(job, **settings):
    shape = {"n_layer": job.layers, "n_embd": job.hidden, "n_head": job.heads, "n_positions": job.max_positions}
    return GPT2LMHeadModel(GPT2Config(vocab_size=job.vocab, bos_token_id=0, eos_token_id=0, **shape, **settings)).eval()


def twins(job):
    torch.manual_seed(0)
    theirs, ours = their_model(job), make_decoder(job)
    for name, parameter in ours.named_parameters():
        # Biases and norms too, so that none can be misplaced unnoticed.
        spec = job.model_spec.tensors[name]
        values = theirs.get_parameter(spec.huggingface_name).data.normal_(0, 0.3)
        parameter.data = from_theirs(job.model_spec, spec, values).clone()
    return theirs, ours


@pytest.mark.parametrize("attention", ["flash", "plain"])
def test_logits_match_hugging_faces_gpt2(attention):
    theirs, ours = twins(replace(JOB, attention=attention))
    torch.testing.assert_close(ours(TOKENS).view(2, 12, -1), theirs(TOKENS).logits, atol=1e-5, rtol=1e-5)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters() == JOB.model_spec.parameters


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_decoder_has_the_tensors_that_its_spec_lists(family):
    job = JOB.changed(arch=family)
    decoder = make_decoder(job)
    listed = [(name, spec.shape) for name, spec in job.model_spec.tensors.items()]
    assert [(name, tuple(p.shape)) for name, p in decoder.named_parameters()] == listed
    assert sum(p.numel() for p in decoder.parameters()) == job.model_spec.parameters
    assert len(list(decoder.modules())) == 1 + job.model_spec.module_count


@pytest.mark.parametrize("attention", ["flash", "plain"])
def test_no_token_affects_an_earlier_position(attention):
    model = twins(replace(JOB, attention=attention))[1]
    before = model(TOKENS).view(2, 12, -1)
    for position in range(12):
        changed = TOKENS.clone()
        changed[0, position] = (changed[0, position] + 1) % 97
        after = model(changed).view(2, 12, -1)
        assert torch.equal(after[0, :position], before[0, :position])
        assert torch.equal(after[1], before[1])
        assert not torch.equal(after[0, position], before[0, position])


def test_the_reference_loop_is_what_hugging_faces_model_does_in_a_textbook_loop(train):
    dry_run(PARITY, "--schedule constant --warmup-steps 0 --out plain")
    folder = RunFolder("plain")
    job = job_of(folder)
    samples = Samples(job, folder.read_job().inputs.data, "training", folder.path)
    model = their_model(job)
    for name, spec in job.model_spec.tensors.items():
        values = seeded_weights(job)(name, 0, spec.size).view(spec.shape)
        model.get_parameter(spec.huggingface_name).data.copy_(to_theirs(job.model_spec, spec, values))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=4e-3, betas=(0.9, 0.95), eps=1e-3)
    for step, expected in enumerate(train.reference(PARITY, "--schedule constant --warmup-steps 0")):
        tokens = torch.from_numpy(samples.share(8 * step, 0)).flatten(0, 1)
        value = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        value.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        assert value.item() == pytest.approx(expected["loss"], abs=1e-5)


def test_any_stretch_of_a_seeded_tensor_is_the_same_as_in_the_whole():
    read = seeded_weights(JOB)
    whole = read("embedding.weight", 0, 200_000)
    assert torch.equal(read("embedding.weight", 65_000, 70_000), whole[65_000:135_000])
    assert whole.std().item() == pytest.approx(0.02, rel=0.02)
    assert not torch.equal(read("positions.weight", 0, 10), whole[:10])


def saved_activation_bytes(**settings):
    model, sizes = twins(replace(JOB, layers=4, **settings))[1], {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = (tensor.untyped_storage().nbytes(), tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(TOKENS)
    return sum(size for size, _ in sizes.values())


def test_each_kind_of_recompute_really_saves_less():
    kinds = [{}, {"recompute": "selective"}, {"recompute": "full"}, {"recompute": "full", "ckpt_layers": 2}]
    sizes = [saved_activation_bytes(attention="plain", **kind) for kind in kinds]
    assert sizes == sorted(set(sizes), reverse=True)
