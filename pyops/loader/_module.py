"""`load_weights`: checks that a checkpoint fits a module, then fills it."""

import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from pyops.loader._checkpoint import Search, Source
from pyops.loader._errors import CheckpointError, count, examples, quoted
from pyops.loader._matching import Match, Rename, match
from pyops.loader._slices import Part
from pyops.loader._stream import Reading
from pyops.loader._targets import find_targets, unwrapped

_READING_OPTIONS = ("device", "slicer", "backend", "progress", "direct_io")


class LoadReport(NamedTuple):
    """What did not match, as `load_state_dict` reports it."""

    missing_keys: list[str]
    """The module's parameters and buffers that were not filled."""
    unexpected_keys: list[str]
    """The checkpoint's tensors that the module has no place for, by their stored names."""


def load_weights(
    module: torch.nn.Module, source: Source, *, rename: Rename | None = None, strict: bool = True, **stream_options: Any
) -> LoadReport:
    """Fills a module's parameters and persistent buffers from a checkpoint, and reports the names that did not match.

    Names, shapes and dtypes are checked before the module is touched. Tensors keep their dtype, and their device unless
    that is meta: those go to `device`. A parameter's own `weight_loader(param, tensor)` is called instead of a copy.
    Tied weights stay tied: one stored copy fills them, and several must be equal. KV cache scales go where
    `maybe_remap_kv_scale_name` says. The `_orig_mod.` that torch.compile puts in names is ignored on both sides.

    Args:
        rename: A function or mapping from a stored name to the module's, or to None to skip the tensor. For a piece of
            a fused parameter it may give `(name, shard_id)`, which calls `weight_loader(param, tensor, shard_id)`.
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

    targets = find_targets(module)
    devices = {target.tensor.device for target in targets.values() if not target.tensor.is_meta}
    stream_options.setdefault("device", devices.pop() if len(devices) == 1 else "cpu")
    reading = Reading(**{key: stream_options.pop(key) for key in _READING_OPTIONS if key in stream_options})
    if str(reading.device) == "meta":
        raise ValueError("device is where meta tensors get their memory, so it cannot be meta")
    entries = Search(**stream_options).find(source)

    groups, unexpected = match([entry.name for entry in entries], targets, rename)
    filled = {group[0].target.tied[0] for group in groups}
    report = LoadReport([name for name, target in targets.items() if target.tied[0] not in filled], unexpected)
    wanted = {each.stored for group in groups for each in group}
    parts = {part.entry.name: part for part in reading.plan([entry for entry in entries if entry.name in wanted])}

    problems = {"misfit": list(_misfits(groups, parts))}
    if strict:
        problems |= {"missing tensor": report.missing_keys, "unexpected tensor": report.unexpected_keys}
    if not any(problems.values()):
        problems["broken tie"] = list(_broken_ties(groups, parts, reading))
    if found := [f"{count(len(items), noun)}: {examples(items)}" for noun, items in problems.items() if items]:
        files = examples(dict.fromkeys(str(entry.shard.path) for entry in entries)) or "the checkpoint"
        if strict and any(report):
            found.append("`rename` maps or skips names, and strict=False loads those that match")
        raise CheckpointError(f"{type(module).__name__} does not match {files}. {'. '.join(found)}")

    _fill([group[0] for group in groups], parts, reading)
    if stranded := [name for name, each in module.named_buffers() if each.is_meta and unwrapped(name) not in targets]:
        message = f"these buffers are still meta, since checkpoints do not hold them: {examples(stranded)}"
        warnings.warn(message, stacklevel=2)
    return report


def _misfits(groups: Sequence[list[Match]], parts: Mapping[str, Part]) -> Iterator[str]:
    for group in groups:
        for stored, target, _ in group:
            if why := target.why_unfit(parts[stored].shape, parts[stored].entry.dtype):
                yield f"{stored} (cannot load {why})"


def _broken_ties(groups: Sequence[list[Match]], parts: Mapping[str, Part], reading: Reading) -> Iterator[str]:
    """Reads the tensors that are stored more than once, and holds each only until its copies have come."""
    waiting: dict[str, list[tuple[list[Match], list[torch.Tensor]]]] = {}
    for group in (group for group in groups if len(group) > 1):
        copies: list[torch.Tensor] = []
        for each in group:
            waiting.setdefault(each.stored, []).append((group, copies))
    quietly = dataclasses.replace(reading, device="cpu", progress=False)
    with closing(quietly.stream([parts[name] for name in waiting])) as tensors:
        for name, tensor in tensors:
            for group, copies in waiting.pop(name):
                target = group[0].target
                copies.append(tensor if target.weight_loader else tensor.to(target.tensor.dtype).reshape(-1))
                if len(copies) == len(group) and not all(_same_bits(copies[0], other) for other in copies[1:]):
                    names = examples([each.stored for each in group])
                    yield f"{names} (one tensor in the module, but stored unequal: untie them, or use key_filter)"


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, true of NaNs, and defined for every dtype."""
    word = getattr(torch, f"int{8 * min(a.itemsize, 8)}")
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a.reshape(-1).view(word), b.reshape(-1).view(word))


def _fill(matches: Sequence[Match], parts: Mapping[str, Part], reading: Reading) -> None:
    by_stored: dict[str, list[Match]] = {}
    for each in matches:
        by_stored.setdefault(each.stored, []).append(each)
    stream = reading.stream([part for name, part in parts.items() if name in by_stored])
    with torch.inference_mode(False), closing(stream):  # What is read may become a parameter that is trained.
        for name, tensor in stream:
            try:
                for each in by_stored[name]:
                    each.target.fill(tensor if each is by_stored[name][-1] else tensor.clone(), each.arguments)
            except Exception as error:  # A parameter's loader is not told the name.
                if sys.version_info >= (3, 11):
                    error.add_note(f"while loading {name!r} from {parts[name].entry.shard.path}")
                raise
            del tensor
