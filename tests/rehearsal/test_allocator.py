"""The model of torch's caching allocator."""

import itertools
import random

from launcher.worker.pretend_gpu.allocator import Block, most_mapped, most_reserved

MIB = 2**20
ROOMY = 2**40


def blocks(*sizes_mib, stream=0):
    return [Block(int(size * MIB), stream) for size in sizes_mib]


def test_segments_have_torchs_sizes():
    assert [most_reserved(blocks(size), ROOMY) // MIB for size in (0.5, 1, 1.5, 9, 10, 11)] == [2, 2, 20, 20, 10, 12]


def test_a_freed_block_is_split_and_joined_again():
    large, first, second, again = blocks(100, 40, 60, 100)
    assert most_reserved([large, large, first, second, first, second, again], ROOMY) == 100 * MIB


def test_cached_segments_are_given_up_only_when_room_runs_out_or_the_script_asks():
    small, large = blocks(100, 200)
    assert most_reserved([small, small, large], ROOMY) == 300 * MIB
    assert most_reserved([small, small, large], 250 * MIB) == 200 * MIB
    assert most_reserved([small, small, None, large], ROOMY) == 200 * MIB


def test_a_small_block_pins_a_large_segment_unless_segments_expand():
    first, pin, second = blocks(1000, 20, 1000)
    assert most_reserved([first, first, pin, second], 1500 * MIB) == 2000 * MIB
    assert most_mapped([first, first, pin, second]) < 1050 * MIB


def test_a_stream_does_not_take_another_streams_blocks():
    (own,), (other,) = blocks(100), blocks(100, stream=1)
    assert most_reserved([own, own, other], ROOMY) == 200 * MIB


def test_it_never_reserves_less_than_is_in_use():
    draw = random.Random(0)
    for _ in range(50):
        events = blocks(*(2 ** draw.randrange(-11, 9) * draw.randrange(1, 5) for _ in range(60))) * 2
        draw.shuffle(events)
        changes = [block.size if block not in events[:at] else -block.size for at, block in enumerate(events)]
        peak = max(itertools.accumulate(changes))
        assert most_reserved(events, peak) >= peak
