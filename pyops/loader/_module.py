"""`load_weights`: checks that a checkpoint fits a module, then fills it."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from pyops._utils.messages import examples, quoted, summary
from pyops.loader._checkpoint import Checkpoint
from pyops.loader._files import CheckpointError
from pyops.loader._fill import Destination, fill, find_targets, unwrapped
from pyops.loader._matching import Match, Rename, match
from pyops.loader._places import Source
from pyops.loader._plan import TensorSlice
from pyops.loader._stream import Streamer

_STREAMER_OPTIONS = ("device", "slicer", "backend", "progress", "direct_io")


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

    targets = find_targets(module)
    devices = {target.tensor.device for target in targets.values() if not target.tensor.is_meta}
    stream_options.setdefault("device", devices.pop() if len(devices) == 1 else "cpu")
    streamer = Streamer(**{key: stream_options.pop(key) for key in _STREAMER_OPTIONS if key in stream_options})
    if streamer.torch_device.type == "meta":
        raise ValueError("device is where meta tensors get their memory, so it cannot be meta")
    infos = Checkpoint(source, **stream_options).find()

    groups, unexpected = match([info.name for info in infos], targets, rename)
    filled = {group[0].target.tied[0] for group in groups}
    report = LoadReport([name for name, target in targets.items() if target.tied[0] not in filled], unexpected)
    wanted = {each.stored for group in groups for each in group}
    parts = {part.info.name: part for part in streamer.plan(info for info in infos if info.name in wanted)}

    problems: dict[str, list[str]] = {"misfit": []}
    for stored, target, _ in itertools.chain.from_iterable(groups):
        if why := target.why_unfit(parts[stored].shape, parts[stored].info.dtype):
            problems["misfit"].append(f"{stored} (cannot load {why})")
    if strict:
        problems |= {"missing tensor": report.missing_keys, "unexpected tensor": report.unexpected_keys}
    if not any(problems.values()):
        problems["broken tie"] = list(_broken_ties(groups, parts, streamer))
    if found := summary(problems):
        files = examples(dict.fromkeys(str(info.shard.path) for info in infos)) or "the checkpoint"
        if strict and any(report):
            found += ". `rename` maps or skips names, and strict=False loads those that match"
        raise CheckpointError(f"{type(module).__name__} does not match {files}. {found}")

    plan: dict[TensorSlice, list[Destination]] = {part: [] for part in parts.values()}
    for first, *_ in groups:
        plan[parts[first.stored]].append(first.destination)
    fill(module, streamer, plan)
    if stranded := [name for name, each in module.named_buffers() if each.is_meta and unwrapped(name) not in targets]:
        message = f"these buffers are still meta, since checkpoints do not hold them: {examples(stranded)}"
        warnings.warn(message, stacklevel=2)
    return report


def _broken_ties(groups: Sequence[list[Match]], parts: Mapping[str, TensorSlice], streamer: Streamer) -> Iterator[str]:
    """Reads the tensors that are stored more than once, and holds each only until its copies have come."""
    waiting: dict[str, list[tuple[list[Match], list[torch.Tensor]]]] = {}
    for group in (group for group in groups if len(group) > 1):
        copies: list[torch.Tensor] = []
        for each in group:
            waiting.setdefault(each.stored, []).append((group, copies))
    quietly = dataclasses.replace(streamer, device="cpu", progress=False)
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
