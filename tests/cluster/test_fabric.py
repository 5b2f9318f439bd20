"""The warning that NCCL would not use a host's fast network. The devices are made up, as the kernel lists them."""

from pathlib import Path

import pytest

from launcher.hosts import fabric
from launcher.hosts.examine import examine
from launcher.hosts.facts import Questions, gather_facts
from launcher.job.spec import Job
from tests.support.commands import call


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(fabric, "DEVICES", Path("sys").absolute())
    monkeypatch.setattr(fabric, "VERBS", Path("dev").absolute())

    def with_device(name, driver, files, state="4: ACTIVE"):
        port = Path("sys", name, "ports/1")
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text("Unknown\n" if driver == "efa" else "InfiniBand\n")
        Path("sys", name, "device").mkdir()
        Path("sys", name, "device/driver").symlink_to(f"../../drivers/{driver}")
        for file in map(Path, files):
            file.parent.mkdir(exist_ok=True)
            file.touch()

    return with_device


def rows(env, nodes=2):
    facts = gather_facts(Questions(None, None, [], [], []), {"LD_LIBRARY_PATH": "lib", **env})
    found = examine(Job(nodes=nodes, device="cuda"), {"gpu01": facts}, facts)
    return [(row.level, row.detail.message) for row in found if row.check == "fast network"]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"NCCL_IB_DISABLE": "0", "NCCL_IB_HCA": "mlx5"}, None),
        ({"NCCL_IB_HCA": "^mlx5_1:1"}, None),
        ({"NCCL_IB_DISABLE": "1"}, "NCCL_IB_DISABLE is set"),
        ({"NCCL_NET": "Socket"}, "NCCL_NET is Socket"),
        ({"NCCL_IB_HCA": "=mlx5"}, "leaves none of them"),
        ({"NCCL_IB_HCA": "^mlx"}, "leaves none of them"),
    ],
)
def test_infiniband_that_a_variable_turns_off_is_warned_of(host, env, expected):
    host("mlx5_0", "mlx5_core", ["dev/uverbs0", "lib/libibverbs.so.1"])
    ((level, text),) = rows(env)
    assert level == ("warning" if expected else "ok")
    assert "InfiniBand (mlx5_0)" in text
    assert (expected or "") in text
    assert rows(env, nodes=1)[0][0] == "ok"


def test_efa_needs_its_plugin_and_its_device_files(host):
    host("rdmap16s27", "efa", ["lib/libnccl-net-ofi.so"])
    assert [level for level, _ in rows({})] == ["warning", "warning"]
    ((_, text),) = rows({"NCCL_NET_PLUGIN": "ofi"})
    assert "not EFA (rdmap16s27)" in text
    assert "--mount" in text


def test_a_port_that_is_down_does_not_count_and_doctor_lists_the_others(host):
    host("mlx5_0", "mlx5_core", [], state="1: DOWN")
    assert rows({}) == []
    host("mlx5_1", "mlx5_core", [])
    assert "InfiniBand (mlx5_1)" in call("doctor").out
