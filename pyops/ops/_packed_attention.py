"""Self-attention over documents laid end to end."""

from typing import Literal, overload

from torch import Tensor

from pyops.ops._attention import _fake
from pyops.ops._registration import register
from pyops.reference import attention as reference

_packed_sink_attention = register("packed_sink_attention", reference.packed_sink_attention, _fake)


@overload
def packed_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None = None,
    *,
    max_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def packed_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None = None,
    *,
    max_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def packed_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None = None,
    *,
    max_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def packed_sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None = None,
    *,
    max_len: int | None = None,
    window: int | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal `sink_attention` within each of several documents, which lie end to end.

    Args:
        q: `[tokens, q_heads, dim]`, with the dtypes and strides that `sink_attention` takes.
        k: `[tokens, kv_heads, dim]`.
        v: like `k`.
        offsets: int32 `[documents + 1]`, ascending: document `d` has the tokens `offsets[d]:offsets[d + 1]`.
            Tokens that belong to no document give zeros, with an lse of `-inf`.
        sinks: as in `sink_attention`, like `window`, `scale` and `return_lse`.
        max_len: a bound on any document's length, across graph replays too. None means `tokens`.
            The CPU refuses a longer document; a GPU gives it the right result or NaN.
    """
    results = _packed_sink_attention((q, k, v, offsets, sinks, max_len, window, scale, bool(return_lse)))
    return results if return_lse else results[0]  # type: ignore[no-any-return]
