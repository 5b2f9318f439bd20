"""Finds the fp32 master weights in each of DeepSpeed's optimizer wrappers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from launcher.worker.slabs import Piece, Slab


class Masters(NamedTuple):
    slabs: list[Slab]
    publish: Callable[[], None]


def masters_of(wrapper: Any, named: Mapping[str, Any], data_rank: int) -> Masters:
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return _zero_3(wrapper, named, data_rank)
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        return _zero_1_2(wrapper, named)
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return Masters(by_deepspeeds_own_map(wrapper.fp32_groups_flat_partition, named), wrapper.update_lp_params)
    return _unsharded(wrapper, named)


def _unsharded(wrapper: Any, named: Mapping[str, Tensor]) -> Masters:
    groups = zip(getattr(wrapper, "fp16_groups", ()), getattr(wrapper, "fp32_groups", ()), strict=True)
    copies = {working: master for narrow, wide in groups for working, master in zip(narrow, wide, strict=True)}

    def publish() -> None:
        for working, master in copies.items():
            working.data.copy_(master.data)

    masters = {name: copies.get(parameter, parameter) for name, parameter in named.items()}
    return Masters([Slab(m, m.data, [Piece(name, 0, m.numel())]) for name, m in masters.items()], publish)


def _zero_1_2(wrapper: Any, named: Mapping[str, Any]) -> Masters:
    """Map the partitions of ZeRO 1 and 2. DeepSpeed's own map overlooks the order of `round_robin_gradients`."""
    names = {id(parameter): name for name, parameter in named.items()}
    slabs = []
    for group, partition in enumerate(wrapper.single_partition_of_fp32_groups):
        size = int(wrapper.partition_size[group])
        # Experts have a group of ranks of their own.
        own = wrapper.real_dp_process_group[group].rank()
        begin, end = own * size, (own + 1) * size
        pieces = []
        places = zip(wrapper.round_robin_bit16_groups[group], wrapper.round_robin_bit16_offsets[group], strict=True)
        for parameter, offset in places:
            first, last = max(begin, offset), min(end, offset + parameter.numel())
            if first < last:
                pieces.append(Piece(names[id(parameter)], first - offset, last - first, first - begin))
        slabs.append(Slab(partition, partition.data, pieces))
    return Masters(slabs, wrapper.update_lp_params)


def by_deepspeeds_own_map(partitions: list[Tensor], named: Mapping[str, Any]) -> list[Slab]:
    slabs = [Slab(partition, partition.data, []) for partition in partitions]
    for name, parameter in named.items():
        if (mapping := parameter._hp_mapping) is not None:
            in_parameter, in_slab = mapping.lp_fragment_address, mapping.hp_fragment_address
            slabs[mapping.param_group_index].pieces.append(
                Piece(name, in_parameter.start, in_slab.numel, in_slab.start)
            )
    return slabs


def _zero_3(wrapper: Any, named: Mapping[str, Any], data_rank: int) -> Masters:
    slabs = [Slab(partition, partition.data, []) for partition in wrapper.fp32_partitioned_groups_flat]
    for name, parameter in named.items():
        group, offset, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
        start = data_rank * size
        if start < parameter.ds_numel:
            slabs[group].pieces.append(Piece(name, start, min(size, parameter.ds_numel - start), offset))

    def publish() -> None:
        wrapper._partition_all_parameters()
        for group in range(len(slabs)):
            wrapper._reassign_or_swap_out_partitioned_parameters(group)
        # With zero_hpz_partition_size, each node keeps a second copy of the weights as they were.
        wrapper.invalidate_secondary_tensor()

    return Masters(slabs, publish)
