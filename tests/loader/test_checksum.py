"""`compute_weights_checksum`, against digests that hashlib gives for bytes put together here."""

import hashlib
import itertools
import struct

import pytest
import torch

from pyops.loader import _checksum, compute_weights_checksum, stream_weights
from tests.loader.support import DTYPES, bytes_of, random_tensor, save


def sha256(*pieces):
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def floats(*values):
    return struct.pack(f"<{len(values)}f", *values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_digest_is_of_the_bytes_in_row_major_order(dtype, device):
    base = random_tensor((64, 65), dtype)  # Large enough for torch's blocked transpose.
    cells = bytes_of(base).numpy().reshape(64, 65, dtype.itemsize)
    base = base.to(device)
    for index in [..., (2, 3), slice(0), (slice(1, 9, 2), slice(3, 7)), (slice(None), 4), (slice(1), 4)]:
        assert compute_weights_checksum([("w", base[index])]) == sha256(b"w", cells[index].tobytes()), index
    assert compute_weights_checksum([("w", base.T)]) == sha256(b"w", cells.swapaxes(0, 1).tobytes())


@pytest.mark.parametrize(
    ("view", "values"),
    [
        (lambda z: z.conj(), (1, -2, 3, -4)),
        (lambda z: z.repeat_interleave(2).conj()[::2], (1, -2, 3, -4)),
        (lambda z: z.conj().imag, (-2, -4)),
        (lambda z: z.real[:1].expand(3), (1, 1, 1)),
        (lambda z: torch.nn.Parameter(z.real) * 2, (2, 6)),
    ],
    ids=["conjugate", "strided conjugate", "negated", "expanded", "in a graph"],
)
def test_a_view_counts_as_the_values_it_shows(view, values, device):
    tensor = view(torch.tensor([1 + 2j, 3 + 4j], device=device))
    assert compute_weights_checksum({"z": tensor}) == sha256(b"z", floats(*values))


@pytest.mark.parametrize("length", [3, 4, 5, 8, 9])
def test_chunk_boundaries_do_not_show(length, monkeypatch, device):
    monkeypatch.setattr(_checksum, "_CHUNK_BYTES", 16)
    tensor = torch.arange(float(length), device=device)
    assert compute_weights_checksum({"w": tensor}) == sha256(b"w", floats(*range(length)))


@pytest.mark.parametrize("container", [list, dict, iter])
def test_names_are_taken_in_code_point_order_and_as_utf8(container):
    pairs = [(name, torch.tensor(float(value))) for value, name in enumerate(["Z", "a.10", "a.2", "é"])]
    expected = sha256(b"Z", floats(0), b"a.10", floats(1), b"a.2", floats(2), b"\xc3\xa9", floats(3))
    assert {compute_weights_checksum(container(order)) for order in itertools.permutations(pairs)} == {expected}
    assert compute_weights_checksum(container([])) == sha256()


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_and_its_checkpoint_agree(strict, tmp_path, device):
    module = torch.nn.Linear(3, 2)
    stored = stream_weights(save(tmp_path / "model.safetensors", module.state_dict()))
    digest = compute_weights_checksum(module.to(device).named_parameters(), strict=strict)
    assert digest == compute_weights_checksum(stored, strict=strict)


def test_strict_digest_has_a_line_before_each_name():
    tensors = {"é": torch.ones(1, 2), "s": torch.tensor(True)}
    expected = sha256(b"1 bool [] 1\ns\x01", b"2 float32 [1, 2] 8\n\xc3\xa9", floats(1, 1))
    assert compute_weights_checksum(tensors, strict=True) == expected


def text(data):
    return torch.tensor(list(data), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"w": torch.zeros(2, 3)}, {"w": torch.zeros(3, 2)}),
        ({"w": torch.zeros(())}, {"w": torch.zeros(1)}),
        ({"w": torch.zeros(2, dtype=torch.float16)}, {"w": torch.zeros(2, dtype=torch.bfloat16)}),
        ({"a": text(b"bc")}, {"ab": text(b"c")}),
        ({"a": text(b"1b2")}, {"a": text(b"1"), "b": text(b"2")}),
    ],
    ids=["shape", "scalar", "dtype", "end of the name", "end of the tensor"],
)
def test_strict_tells_apart_what_the_plain_digest_cannot(one, other):
    assert compute_weights_checksum(one) == compute_weights_checksum(other)
    assert compute_weights_checksum(one, strict=True) != compute_weights_checksum(other, strict=True)


def test_a_dtensor_counts_as_its_local_shard(tmp_path):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    distributed = torch.distributed
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        # The stated shape is that of two shards, which tells the local one from the whole.
        tensor = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Shard(0)], shape=(4,), stride=(1,))
        weights = {"w": torch.nn.Parameter(tensor)}
        assert compute_weights_checksum(weights) == sha256(b"w", floats(1, 1))
        assert compute_weights_checksum(weights, strict=True) == sha256(b"1 float32 [2] 8\nw", floats(1, 1))
    finally:
        distributed.destroy_process_group()


def test_a_meta_tensor_is_refused_by_name():
    with pytest.raises(ValueError, match="bias is on the meta device"):
        compute_weights_checksum(torch.nn.Linear(2, 2, device="meta").named_parameters())
