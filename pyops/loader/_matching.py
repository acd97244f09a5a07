"""Which stored tensor goes where in a module, going by the names."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from pyops.loader._errors import CheckpointError, examples, quoted
from pyops.loader._scales import scale_targets, warn_of_kv_scale
from pyops.loader._targets import Target, unwrapped

_Renamed = str | tuple[Any, ...] | None
Rename = Callable[[str], _Renamed] | Mapping[str, _Renamed]


class Match(NamedTuple):
    stored: str
    target: Target
    arguments: tuple[Any, ...] = ()  # for the target's weight_loader, after the tensor


def match(
    stored_names: Iterable[str], targets: Mapping[str, Target], rename: Rename | None
) -> tuple[list[list[Match]], list[str]]:
    """The matches, in groups that ties make copies of each other, and the stored names that are unexpected."""
    by_name: dict[str, list[Match]] = {}
    shared_scales: dict[str, list[Match]] = {}
    unexpected, homeless_scales = [], []
    for stored in stored_names:
        name, arguments = _renamed(stored, rename)
        if name is None:
            continue
        candidates = [name] if name in targets else scale_targets(name)
        if not candidates:
            unexpected.append(stored)
        elif candidates[0] not in targets:
            homeless_scales.append(stored)
        else:
            found = by_name if len(candidates) == 1 else shared_scales
            for candidate in filter(targets.__contains__, candidates):
                found.setdefault(candidate, []).append(Match(stored, targets[candidate], arguments))
    if shared_scales:
        warn_of_kv_scale(stacklevel=3)
    if homeless_scales:
        warnings.warn(f"the module has no place for these KV cache scales: {examples(homeless_scales)}", stacklevel=3)

    groups: dict[Hashable, dict[str, Match]] = {}
    for name, matches in (shared_scales | by_name).items():  # A scale of its own wins over a kv_scale.
        if (len(matches) > 1 or matches[0].arguments) and not targets[name].weight_loader:
            pieces = examples([each.stored for each in matches])
            raise CheckpointError(f"{name!r} has no weight_loader of its own to put it together from {pieces}")
        for position, each in enumerate(matches):
            piece = repr(each.arguments) if each.arguments else position
            groups.setdefault((each.target.tied[0], piece), {}).setdefault(each.stored, each)
    return [list(group.values()) for group in groups.values()], unexpected


def _renamed(stored: str, rename: Rename | None) -> tuple[str | None, tuple[Any, ...]]:
    result = stored if rename is None else rename.get(stored, stored) if isinstance(rename, Mapping) else rename(stored)
    if result is None:
        return None, ()
    name, *arguments = result if isinstance(result, tuple) and result else (result,)
    if not isinstance(name, str):
        raise TypeError(f"rename gave {quoted(result)} for {stored!r}, and must give a name, (name, shard_id) or None")
    return unwrapped(name), tuple(arguments)
