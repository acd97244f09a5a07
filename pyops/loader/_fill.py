"""Fills a module: its parameters and buffers, which of them are tied, and streaming tensors into them."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from pyops.loader._parameters import check_range, default_weight_loader, why_unfit, writing_to
from pyops.loader._plan import TensorSlice
from pyops.loader._stream import Streamer

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile's, and activation checkpointing's


class Destination(NamedTuple):
    """A parameter or buffer, and how a tensor goes into it: by `loader(param, tensor, *arguments)`."""

    name: str
    arguments: tuple[Any, ...] = ()
    loader: Callable[..., object] | None = None  # by default the parameter's own `weight_loader`, or else a copy


def fill(module: torch.nn.Module, streamer: Streamer, plan: Mapping[TensorSlice, Sequence[Destination]]) -> None:
    """Reads each slice, in this order, into its destinations. Those on the meta device get memory on the streamer's."""
    targets = find_targets(module)
    # What is read may become a parameter that is trained.
    with torch.inference_mode(False), closing(streamer.read([part for part in plan if plan[part]])) as tensors:
        for part, tensor in tensors:
            try:
                for each in plan[part]:
                    targets[each.name].fill(tensor if each is plan[part][-1] else tensor.clone(), each)
            except Exception as error:  # A parameter's loader is not told the name.
                if sys.version_info >= (3, 11):
                    error.add_note(f"while loading {part.info.name!r} from {part.info.shard.path}")
                raise
            del tensor


@dataclasses.dataclass(eq=False)
class Target:
    """A parameter or buffer, under one of its names."""

    holder: dict[str, Any]
    key: str
    tied: list["Target"]  # all that share its memory, itself included

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self.holder[self.key]
        return tensor

    @property
    def weight_loader(self) -> Callable[..., object] | None:
        loader = getattr(self.tensor, "weight_loader", None)
        return None if loader is default_weight_loader else loader

    def why_unfit(self, shape: Sequence[int], dtype: torch.dtype) -> str | None:
        can_allocate = not self.weight_loader if is_lazy(self.tensor) else _has_own_memory(self.tensor)
        if self.tensor.is_meta and not can_allocate:
            return f"into this {type(self.tensor).__name__} on the meta device: give it a real one, as to_empty does"
        return None if self.weight_loader else why_unfit(self.tensor, shape, dtype)

    def fill(self, loaded: torch.Tensor, destination: Destination) -> None:
        """`loaded` may become the tensor's own memory."""
        with writing_to(self.tensor):
            if self.tensor.is_meta:
                like = loaded if is_lazy(self.tensor) else self.tensor
                if not (destination.loader or self.weight_loader) and loaded.stride() == like.stride():
                    check_range(loaded, self.tensor.dtype)
                    self._materialise(loaded.to(self.tensor.dtype))
                    return
                self._materialise(torch.empty_like(like, dtype=self.tensor.dtype, device=loaded.device))
                # A loader may leave padding unwritten. By bytes, since not every dtype has a zero.
                self.tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
            loader = destination.loader or self.weight_loader or default_weight_loader
            loader(self.tensor, loaded, *destination.arguments)

    def _materialise(self, data: torch.Tensor) -> None:
        """Gives this memory to each tied tensor, which keeps its class and attributes."""
        for old in {id(target.tensor): target.tensor for target in self.tied}.values():
            new = torch.Tensor._make_subclass(getattr(old, "cls_to_become", type(old)), data, old.requires_grad)
            new.__dict__.update(old.__dict__)
            try:
                torch.utils.swap_tensors(old, new)  # So that an optimizer or a loader that holds `old` sees the data.
            except RuntimeError:  # It has a view, or a weak reference as an RNN's weights do.
                for target in self.tied:
                    if target.tensor is old:
                        target.holder[target.key] = new


def find_targets(module: torch.nn.Module) -> dict[str, Target]:
    """By their names without wrappers. Not from `state_dict`, whose hooks may give copies."""
    targets: dict[str, Target] = {}
    by_memory: dict[Hashable, list[Target]] = {}
    for prefix, child in module.named_modules(remove_duplicate=False):
        holders: tuple[dict[str, Any], ...] = (child._parameters, child._buffers)
        for holder in holders:
            for key, tensor in holder.items():
                if tensor is None:
                    continue
                target = Target(holder, key, by_memory.setdefault(_memory_of(tensor), []))
                target.tied.append(target)
                if key not in child._non_persistent_buffers_set:
                    targets[unwrapped(f"{prefix}.{key}" if prefix else key)] = target
    return targets


def unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def _has_own_memory(tensor: torch.Tensor) -> bool:
    """Unlike a lazy or sparse tensor, or one that wraps others as a DTensor does."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or is_lazy(tensor)) and tensor.layout == torch.strided


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Weights are tied by being one object, or by `b.data = a.data`. On the meta device, addresses do not show that."""
    if not _has_own_memory(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
