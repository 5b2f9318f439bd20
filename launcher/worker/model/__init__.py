"""Implements the models in torch. They know nothing of backends: a `LayerFactory` supplies their layers."""

from importlib import import_module

from launcher.job.spec import Job
from launcher.worker.model.decoder import Decoder
from launcher.worker.model.layers import LayerFactory


def make_decoder(job: Job, factory: LayerFactory | None = None, layers: range | None = None) -> Decoder:
    """Build the job's decoder, which by default is the whole model, unsharded."""
    family: type[Decoder] = import_module(f"{__name__}.{job.model_spec.family}").DECODER
    if layers is None:
        layers = range(job.model_spec.layers)
    return family(job, factory or LayerFactory(), layers)
