import contextlib
import zlib
from collections import Counter

import pytest

from launcher.hosts.gpus import find_gpus
from launcher.store import objects
from tests.support.training import Trainer

# The tests that need a GPU do without it.
with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU seldom has a browser, or the other libraries that only some tests import."""
    if config.getoption("markexpr") == "gpu" and collection_path.is_file():
        return not collection_path.match("gpu/test_real_*.py")
    return None


def pytest_addoption(parser):
    parser.addoption(
        "--fail-skipped", action="store_true", help="fail a test that skips, unless it is one of the GPU's"
    )
    parser.addoption("--part", metavar="K/N", help="run only the Kth of N parts of the tests")


# It adds marks, so it has to come before `-m` selects by them.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    seen = Counter()
    for item in items:
        marks = sorted(item.iter_markers("thinned"), key=lambda mark: -mark.kwargs["keep_every"])
        if marks and not item.get_closest_marker("full"):
            for mark in marks:
                if seen[item.function] % mark.kwargs["keep_every"] == 0:
                    break
                item.add_marker(mark.args[0])
            seen[item.function] += 1
    if part := config.getoption("part"):
        number, count = map(int, part.split("/"))
        if not 1 <= number <= count:
            raise pytest.UsageError(f"--part {part} is none of the parts 1 to {count}.")
        # By its name, a test stays in its part when others are added.
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == number - 1]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("fail_skipped") and item.path.parent.name != "gpu":
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}, and no test may skip under --fail-skipped"
    return report


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, request):
    """Tests leave nothing in the checkout, and see no GPU unless they are marked for one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ".data"))
    # A storage client that has keys and an endpoint looks for no others.
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "none")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    objects._client.cache_clear()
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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.cluster import require
    from tests.support.s3 import S3

    require("ip", "weed")
    with contextlib.ExitStack() as stack:
        yield S3(tmp_path_factory.mktemp("s3"), stack)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """This process and its children reach the server. This process has a fifth of the usual patience."""
    from launcher.store.bucket import lease

    for module, name in ((objects, "RETRY_S"), (lease, "RENEW_S"), (lease, "SILENCE_S")):
        monkeypatch.setattr(module, name, getattr(module, name) / 5)
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    yield s3_server
    s3_server.reset()
