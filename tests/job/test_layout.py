import itertools

import numpy as np
import pytest

from launcher.layout import Layout

LAYOUTS = [
    Layout(gpus=mp * pp * shards * replicas, mp=mp, pp=pp, shard_size=shards)
    for mp, pp, shards, replicas in itertools.product((1, 2), (1, 3), (1, 2), (1, 3))
]


def test_each_axis_groups_the_ranks_as_a_device_mesh_does():
    for layout in LAYOUTS:
        axes = (layout.pipeline, layout.replica, layout.shard, layout.tensor)
        mesh = np.arange(layout.world_size).reshape([axis.size for axis in axes])
        for index, axis in enumerate(axes):
            groups = np.moveaxis(mesh, index, -1).reshape(-1, axis.size).tolist()
            assert sorted(layout.groups(axis)) == sorted(groups)
            for group in groups:
                assert [axis.coordinate(rank) for rank in group] == list(range(axis.size))
                assert list(axis.group_of(group[-1])) == group


@pytest.mark.parametrize(("pp", "interleave"), [(1, 1), (2, 1), (3, 1), (2, 3)])
def test_the_stages_hold_every_layer_once_and_nearly_equally_many(pp, interleave):
    layout = Layout(gpus=pp, pp=pp, interleave=interleave)
    for layers in range(layout.chunks, 20):
        spans = [span for stage in range(pp) for span in layout.chunks_of_stage(stage, layers)]
        assert sorted(itertools.chain(*spans)) == list(range(layers))
        assert max(map(len, spans)) - min(map(len, spans)) <= 1
