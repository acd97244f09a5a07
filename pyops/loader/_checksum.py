"""A digest of weights, to tell whether two processes hold the same ones."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from pyops.loader._parameters import is_dtensor

_CHUNK_BYTES = 1 << 20


def compute_weights_checksum(
    named_params: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor], *, strict: bool = False
) -> str:
    """The hex SHA-256 of each name in UTF-8 and then its tensor's bytes in row-major order, in the order of the names.

    A DTensor counts as its local shard. With `strict`, each name is preceded by a line of ASCII such as
    "6 bfloat16 [2, 3] 12\\n": the name's length in bytes, the dtype, the shape and the tensor's length in bytes.
    """
    pairs = named_params.items() if isinstance(named_params, Mapping) else named_params
    return checksum_in_order(sorted(pairs, key=lambda pair: pair[0]), strict=strict)


def checksum_in_order(pairs: Iterable[tuple[str, torch.Tensor]], *, strict: bool = False) -> str:
    """The same for pairs that are already sorted, of which it holds one at a time."""
    digest = hashlib.sha256()
    for name, tensor in pairs:
        tensor = (tensor.to_local() if is_dtensor(tensor) else tensor).detach()
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to take a checksum of")
        encoded = name.encode()
        if strict:
            dtype = str(tensor.dtype).removeprefix("torch.")
            digest.update(f"{len(encoded)} {dtype} {list(tensor.shape)} {tensor.nbytes}\n".encode())
        digest.update(encoded)
        for chunk in _chunks(tensor):
            digest.update(chunk)
        del tensor
    return digest.hexdigest()


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    if tensor.dtype == torch.float4_e2m1fn_x2:  # which torch cannot transpose
        tensor = tensor.view(torch.uint8)
    values = tensor.reshape(-1)
    step = _CHUNK_BYTES // tensor.element_size()
    for first in range(0, values.numel(), step):
        chunk = values[first : first + step].resolve_conj().resolve_neg()  # A copy between devices may miss these.
        yield torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk).view(torch.uint8).numpy().data
