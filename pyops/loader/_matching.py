"""Which stored tensor goes where in a module, going by the names."""

import re
import warnings
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from pyops._utils.messages import examples, quoted
from pyops.loader._files import CheckpointError
from pyops.loader._fill import Destination, Target, unwrapped

_Renamed = str | tuple[Any, ...] | None
Rename = Callable[[str], _Renamed] | Mapping[str, _Renamed]

# The names that checkpoints give to an FP8 KV cache's scales.
_SCALE = re.compile(r"(?P<owner>.*)\.(?P<of>k|v|kv)_scale")
_MODELOPT_SCALE = re.compile(r"(?P<owner>(.*\.)?self_attn)\.(?P<of>[kv])_proj\.(?P=of)_scale")
_KV_SCALE_IS_DEPRECATED = "kv_scale in a checkpoint is deprecated: store a k_scale and a v_scale instead"

_reported: set[str] = set()


class Match(NamedTuple):
    stored: str
    target: Target
    destination: Destination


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
        candidates = [name] if name in targets else _scale_targets(name)
        if not candidates:
            unexpected.append(stored)
        elif candidates[0] not in targets:
            homeless_scales.append(stored)
        else:
            found = by_name if len(candidates) == 1 else shared_scales
            for candidate in filter(targets.__contains__, candidates):
                destination = Destination(candidate, arguments)
                found.setdefault(candidate, []).append(Match(stored, targets[candidate], destination))
    if shared_scales:
        warnings.warn(_KV_SCALE_IS_DEPRECATED, DeprecationWarning, stacklevel=3)
    if homeless_scales:
        warnings.warn(f"the module has no place for these KV cache scales: {examples(homeless_scales)}", stacklevel=3)

    groups: dict[Hashable, dict[str, Match]] = {}
    for name, matches in (shared_scales | by_name).items():  # A scale of its own wins over a kv_scale.
        if (len(matches) > 1 or matches[0].destination.arguments) and not targets[name].weight_loader:
            pieces = examples([each.stored for each in matches])
            raise CheckpointError(f"{name!r} has no weight_loader of its own to put it together from {pieces}")
        for position, each in enumerate(matches):
            piece = repr(each.destination.arguments) if each.destination.arguments else position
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


def maybe_remap_kv_scale_name(name: str, params_dict: Container[str]) -> str | None:
    """The name of the parameter for a checkpoint's KV cache scale, or None, with one warning, if there is none.

    `.k_scale` and the deprecated `.kv_scale` become `.attn.k_scale`, and ModelOpt's `.self_attn.k_proj.k_scale` becomes
    `.self_attn.attn.k_scale`; likewise for v. A name that is in `params_dict`, or is no scale, is returned as it is.
    """
    if name in params_dict or not (targets := _scale_targets(name)):
        return name
    if name.endswith(".kv_scale"):
        warnings.warn(_KV_SCALE_IS_DEPRECATED, DeprecationWarning, stacklevel=2)
    if targets[0] in params_dict:
        return targets[0]
    if name not in _reported:
        _reported.add(name)
        warnings.warn(f"{name} is not loaded: the model has no {targets[0]}", stacklevel=2)
    return None


def _scale_targets(name: str) -> list[str]:
    """The parameters that a stored scale is for, a key's first; none if the name is not a scale's."""
    found = _MODELOPT_SCALE.fullmatch(name) or _SCALE.fullmatch(name)
    return [f"{found['owner']}.attn.{letter}_scale" for letter in found["of"]] if found else []
