"""vLLM's arguments to the weight iterators. Its functions have the names of SGLang's, and other parameters."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pyops.loader._stream import Device, NamedTensors

_Iterator = Callable[..., NamedTensors]

_SAFETENSORS_KEYWORDS = {
    "safetensors_load_strategy",
    "local_expert_ids",
    "safetensors_prefetch_num_threads",
    "safetensors_prefetch_block_size",
    "shuffle_safetensors_files",
}
_EXPERT_WEIGHT = re.compile(r"\.experts\.(\d+)\.(.+\.)?weight(_packed)?$")


def or_positionally(
    *names: str, if_: Callable[[Sequence[object], Collection[str]], bool]
) -> Callable[[_Iterator], _Iterator]:
    """In a call that `if_(args, keywords)` finds to be vLLM's, the arguments after the files have these names."""

    def decorate(iterator: _Iterator) -> _Iterator:
        @functools.wraps(iterator)
        def call(hf_weights_files: Any, *args: Any, **kwargs: Any) -> NamedTensors:
            if len(args) <= len(names) and names[0] not in kwargs and if_(args, kwargs):
                return iterator(hf_weights_files, **dict(zip(names, args, strict=False)), **kwargs)
            return iterator(hf_weights_files, *args, **kwargs)

        return call

    return decorate


def is_safetensors_call(args: Sequence[object], keywords: Collection[str]) -> bool:
    strategy, expert_ids = [*args[1:], None, None][:2]
    has_keyword = not _SAFETENSORS_KEYWORDS.isdisjoint(keywords)
    return has_keyword or isinstance(strategy, str) or (isinstance(expert_ids, Collection) and not callable(expert_ids))


def is_pt_call(args: Sequence[object], keywords: Collection[str]) -> bool:
    return len(args) == 2 or "pt_load_map_location" in keywords


def is_local(name: str, expert_ids: Collection[int] | None) -> bool:
    """Whether a rank with these experts needs a tensor. Some of vLLM's backends want every expert's scales."""
    return expert_ids is None or not (weight := _EXPERT_WEIGHT.search(name)) or int(weight[1]) in expert_ids


def destination(map_location: Device | Mapping[str, str] | None) -> Device | None:
    if not isinstance(map_location, Mapping):
        return map_location
    if len(devices := set(map_location.values())) > 1:
        raise ValueError(f"pt_load_map_location must send all tensors to one device, got {map_location!r}")
    return next(iter(devices), None)
