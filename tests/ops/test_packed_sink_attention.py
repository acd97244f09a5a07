"""Self-attention over documents laid end to end."""

import pytest

import pyops

from .attention_cases import VARIANTS
from .packed_cases import Packed
from .support import assert_same_bits, grid, int32, laid_out, poisoned_allocations


def check(case, device):
    arguments = case.build(device)
    with poisoned_allocations():
        case.verify(arguments, *case.op(**arguments, return_lse=True))


@grid("dtype, dim", VARIANTS)
@grid("window, sinks", [(None, "none"), (None, "bfloat16"), (128, "float32")])
def test_documents(device, dtype, dim, window, sinks):
    check(Packed([1, 300, 0, 24, 129, 7], dtype=dtype, dim=dim, window=window, sinks=sinks), device)


@grid("lengths", [[], [0], [1, 1, 1], [3, 5], [70, 200]])
@grid("margins", [(0, 0), (2, 5)])
@grid("max_len", ["tight", None])
def test_tokens_outside_the_documents(device, lengths, margins, max_len):
    check(Packed(lengths, margins, max_len), device)


def test_strided_offsets(device):
    arguments = Packed([40, 0, 90]).build(device)
    strided = arguments | {"offsets": laid_out(arguments["offsets"], "every_other")}
    assert_same_bits(pyops.packed_sink_attention(**strided), pyops.packed_sink_attention(**arguments))


@grid(
    "changes, match",
    [
        ({"offsets": int32([0, 9, 5], "cpu")}, "^offsets must ascend"),
        ({"offsets": int32([0, 5, 13], "cpu")}, "^offsets must ascend from 0 to at most the 12 tokens"),
        ({"offsets": int32([], "cpu")}, "offsets must have shape"),
        ({"max_len": 6}, "^max_len must bound .* one has 7"),
    ],
)
def test_the_cpu_refuses_bad_offsets(changes, match):
    with pytest.raises(ValueError, match=match):
        pyops.packed_sink_attention(**Packed([5, 7]).build("cpu") | changes)
