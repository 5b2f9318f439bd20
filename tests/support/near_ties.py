"""Rounding can send a token to the other of two nearly tied experts, and the gradient then jumps.

That is no error of arithmetic, so the reference decides such ties as the run did, and nothing else.
"""

import os
import pickle
from pathlib import Path
from unittest import mock

import torch

from launcher.worker.model.decoder import Decoder
from launcher.worker.model.mixture import Mixture
from tests.support.faults import ahead_of, own_run, replace

# In probability.
WIDEST_TIE = 0.02
# Most tokens are that near a tie in an untrained router, but rounding moves few: up to 7% in a layer.
MOST_MOVED_SHARE = 0.15


def note_choices():
    from launcher.worker.engines.base import Engine

    steps = []

    def noted(mixture, x):
        weights, chosen, counts = route(mixture, x)
        if mixture.training:
            with (own_run().path / f"choices-{steps[-1]}-{os.environ['RANK']}").open("ab") as file:
                pickle.dump((x.detach().float().cpu().numpy(), chosen.cpu().numpy()), file)
        return weights, chosen, counts

    ahead_of(Engine, "set_learning_rate", lambda _, step: steps.append(step))
    route = replace(Mixture, "_route", noted)


def _noted_in(run, step):
    for path in Path(run).glob(f"choices-{step}-*"):
        with path.open("rb") as file:
            while file.peek():
                yield map(torch.from_numpy, pickle.load(file))


def follow_choices(run):
    steps = []

    def as_noted(mixture, x):
        inputs, choices = map(torch.cat, zip(*_noted_in(run, len(steps)), strict=True))
        vectors = inputs.unique(dim=0)
        decisions = torch.cat([inputs, choices], 1).unique(dim=0)
        assert len(decisions) == len(vectors), "ranks that hold the same token chose differently"
        # A token is known by its vector, whichever rank and micro-batch had it.
        chosen = choices[torch.cdist(x.detach(), inputs).argmin(1)]

        def top(probabilities, k):
            weights = probabilities.gather(1, chosen)
            best, own_choice = (ranked[:, :k] for ranked in probabilities.sort(descending=True))
            moved = (own_choice.sort().values != chosen.sort().values).any(1)
            assert moved.float().mean() <= MOST_MOVED_SHARE, "the run chose other experts for too many tokens"
            assert (best - weights).abs().max() < WIDEST_TIE, "the run chose an expert that was not nearly tied"
            return weights, chosen

        with mock.patch.object(torch.Tensor, "topk", top):
            return route(mixture, x)

    ahead_of(Decoder, "begin_step", lambda *_: steps.append(1))
    route = replace(Mixture, "_route", as_noted)
