import pytest
from hypothesis import settings

from launcher.cluster.gpus import find_gpus
from tests.support.training import Trainer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, request):
    """Tests leave nothing in the checkout, and see no GPU unless they are marked for one."""
    monkeypatch.chdir(tmp_path)
    # Sums come out bitwise equal only with equal thread counts.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not find_gpus().visible:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    trainer = Trainer(tmp_path_factory.mktemp("runs"))
    yield trainer
    trainer.close()
