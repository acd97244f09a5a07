"""`load_weights`: matches a checkpoint's tensors to a module's, then fills them."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from pyops.loader._checkpoint import Search, Source
from pyops.loader._errors import CheckpointError, count, examples, quoted
from pyops.loader._parameters import default_weight_loader, why_unfit
from pyops.loader._scales import scale_targets, warn_of_kv_scale
from pyops.loader._slices import Part
from pyops.loader._stream import Reading

Rename = Callable[[str], str | None] | Mapping[str, str | None]

_READING_OPTIONS = ("device", "slicer", "backend", "progress")


class LoadReport(NamedTuple):
    """What did not match, as `load_state_dict` reports it."""

    missing_keys: list[str]
    """The module's parameters and buffers that were not filled."""
    unexpected_keys: list[str]
    """The checkpoint's tensors that the module has no place for, by their stored names."""


@dataclasses.dataclass(eq=False)
class _Target:
    """A tensor of the module, under all the names that it is tied to."""

    tensor: torch.Tensor
    holders: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    filled_from: str | None = None

    @property
    def weight_loader(self) -> Callable[[torch.Tensor, torch.Tensor], object] | None:
        loader = getattr(self.tensor, "weight_loader", None)
        return None if loader is default_weight_loader else loader

    def fill(self, name: str, loaded: torch.Tensor, *, may_keep: bool) -> None:
        if loader := self.weight_loader:
            if self.tensor.is_meta:
                self._materialise(torch.zeros_like(self.tensor.data, device=loaded.device))
            loader(self.tensor, loaded)
        elif self.filled_from is not None:
            if not _same_bits(loaded.to(self.tensor.device, self.tensor.dtype), self.tensor.data):
                raise CheckpointError(
                    f"{self.filled_from!r} and {name!r} differ in the checkpoint, and are one tied tensor in the "
                    "module: untie them, or leave one out with key_filter"
                )
        elif self.tensor.is_meta and may_keep and loaded.stride() == self.tensor.stride():
            self._materialise(loaded.to(self.tensor.dtype))
        else:
            if self.tensor.is_meta:
                self._materialise(torch.empty_like(self.tensor.data, device=loaded.device))
            default_weight_loader(self.tensor, loaded)
        self.filled_from = name

    def _materialise(self, data: torch.Tensor) -> None:
        """A meta tensor cannot be given memory, so another of its class and attributes takes all its places."""
        old = self.tensor
        self.tensor = torch.Tensor._make_subclass(type(old), data, old.requires_grad)
        self.tensor.__dict__.update(old.__dict__)
        for holder, key in self.holders:
            holder[key] = self.tensor


def load_weights(
    module: torch.nn.Module, source: Source, *, rename: Rename | None = None, strict: bool = True, **stream_options: Any
) -> LoadReport:
    """Fills a module's parameters and persistent buffers from a checkpoint, and reports the names that did not match.

    Names, shapes and dtypes are checked before the module is touched. Tensors keep their dtype, and their device unless
    that is meta: those go to `device`. A parameter's own `weight_loader(param, tensor)` is called instead of a copy.
    Tied weights stay tied, and one stored copy fills them. KV cache scales go where `maybe_remap_kv_scale_name` says.

    Args:
        rename: A function or mapping from a stored name to the module's, or to None to skip the tensor.
        strict: Whether a missing or unexpected name is an error.
        stream_options: As for `stream_weights`. `key_filter` and `slicer` see the stored names. `device` defaults to
            that of the module's tensors if they share one, and otherwise to the CPU.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename must be a function or a mapping of names, got {quoted(rename)}")
    known = {*_READING_OPTIONS, *(field.name for field in dataclasses.fields(Search))}
    if unknown := sorted(stream_options.keys() - known):
        raise TypeError(f"load_weights() got an unexpected keyword argument {unknown[0]!r}")

    targets = _find_targets(module)
    devices = {target.tensor.device for target in targets.values() if not target.tensor.is_meta}
    stream_options.setdefault("device", devices.pop() if len(devices) == 1 else "cpu")
    reading = Reading(**{key: stream_options.pop(key) for key in _READING_OPTIONS if key in stream_options})
    entries = Search(**stream_options).find(source)

    matches, unexpected = _match([entry.name for entry in entries], targets, rename)
    filled = {target for each in matches.values() for target in each}
    report = LoadReport([name for name, target in targets.items() if target not in filled], unexpected)
    parts = reading.plan([entry for entry in entries if entry.name in matches])
    problems = {"misfit": list(_misfits(parts, matches))}
    if strict:
        problems |= {"missing tensor": report.missing_keys, "unexpected tensor": report.unexpected_keys}
    if found := [f"{count(len(items), noun)}: {examples(items)}" for noun, items in problems.items() if items]:
        files = examples(dict.fromkeys(str(entry.shard.path) for entry in entries)) or "the checkpoint"
        raise CheckpointError(f"{type(module).__name__} does not match {files}. {'. '.join(found)}")

    with torch.no_grad(), closing(reading.stream(parts)) as tensors:
        for name, tensor in tensors:
            for position, target in enumerate(matches[name]):
                target.fill(name, tensor, may_keep=position == 0)
            del tensor
    if stranded := [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in targets]:
        warnings.warn(
            f"checkpoints do not hold these buffers, which are still meta: {examples(stranded)}", stacklevel=2
        )
    return report


def _find_targets(module: torch.nn.Module) -> dict[str, _Target]:
    """Not from `state_dict`, whose hooks may give copies."""
    targets: dict[str, _Target] = {}
    by_memory: dict[Hashable, _Target] = {}
    for prefix, child in module.named_modules(remove_duplicate=False):
        holders: tuple[dict[str, Any], ...] = (child._parameters, child._buffers)
        for holder in holders:
            for key, tensor in holder.items():
                if tensor is not None and key not in child._non_persistent_buffers_set:
                    target = by_memory.setdefault(_memory_of(tensor), _Target(tensor))
                    target.holders.append((holder, key))
                    targets[f"{prefix}.{key}" if prefix else key] = target
    return targets


def _memory_of(tensor: torch.Tensor) -> Hashable:
    """Weights are tied by being one object, or by `b.data = a.data`."""
    if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided or tensor.data_ptr() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _match(
    stored_names: Sequence[str], targets: Mapping[str, _Target], rename: Rename | None
) -> tuple[dict[str, list[_Target]], list[str]]:
    """The targets of each stored tensor that has any, and the names of the unexpected ones."""
    sources: dict[str, list[str]] = {}  # for each of the module's names
    shared_scales: dict[str, str] = {}
    unexpected, homeless_scales = [], []
    for stored in stored_names:
        name = (
            stored if rename is None else rename.get(stored, stored) if isinstance(rename, Mapping) else rename(stored)
        )
        if name is None:
            continue
        candidates = [name] if name in targets else scale_targets(name)
        if not candidates:
            unexpected.append(stored)
        elif candidates[0] not in targets:
            homeless_scales.append(stored)
        elif len(candidates) == 1:
            sources.setdefault(candidates[0], []).append(stored)
        else:
            shared_scales |= {candidate: stored for candidate in candidates if candidate in targets}
    if shared_scales:
        warn_of_kv_scale(stacklevel=3)
    if homeless_scales:
        warnings.warn(f"the module has no place for these KV cache scales: {examples(homeless_scales)}", stacklevel=3)

    matches: dict[str, list[_Target]] = {}
    for name, its_sources in ({name: [stored] for name, stored in shared_scales.items()} | sources).items():
        if len(its_sources) > 1 and not targets[name].weight_loader:
            raise CheckpointError(f"{name!r} would be filled from several tensors: {examples(its_sources)}")
        for stored in its_sources:
            matches.setdefault(stored, []).append(targets[name])
    return matches, unexpected


def _misfits(parts: Sequence[Part], matches: Mapping[str, list[_Target]]) -> Iterator[str]:
    for part in parts:
        for target in matches[part.entry.name]:
            if not target.weight_loader and (why := why_unfit(target.tensor, part.shape, part.entry.dtype)):
                yield f"{part.entry.name} (cannot load {why})"


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, true of NaNs, and defined for every dtype."""
    return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (a, b)))
