"""The names that checkpoints give to an FP8 KV cache's scales, and those that engines' modules do."""

import re
import warnings
from collections.abc import Container

_SCALE = re.compile(r"(?P<owner>.*)\.(?P<of>k|v|kv)_scale")
_MODELOPT_SCALE = re.compile(r"(?P<owner>(.*\.)?self_attn)\.(?P<of>[kv])_proj\.(?P=of)_scale")

_reported: set[str] = set()


def scale_targets(name: str) -> list[str]:
    """The parameters that a stored scale is for, a key's first; none if the name is not a scale's."""
    match = _MODELOPT_SCALE.fullmatch(name) or _SCALE.fullmatch(name)
    if match is None:
        return []
    return [f"{match['owner']}.attn.{letter}_scale" for letter in match["of"]]


def warn_of_kv_scale(stacklevel: int) -> None:
    message = "kv_scale in a checkpoint is deprecated: store a k_scale and a v_scale instead"
    warnings.warn(message, DeprecationWarning, stacklevel=stacklevel + 1)


def maybe_remap_kv_scale_name(name: str, params_dict: Container[str]) -> str | None:
    """The name of the parameter for a checkpoint's KV cache scale, or None, with one warning, if there is none.

    `.k_scale` and the deprecated `.kv_scale` become `.attn.k_scale`, and ModelOpt's `.self_attn.k_proj.k_scale` becomes
    `.self_attn.attn.k_scale`; likewise for v. A name that is in `params_dict`, or is no scale, is returned as it is.
    """
    if name in params_dict or not (targets := scale_targets(name)):
        return name
    if name.endswith(".kv_scale"):
        warn_of_kv_scale(stacklevel=2)
    if targets[0] in params_dict:
        return targets[0]
    if name not in _reported:
        _reported.add(name)
        warnings.warn(f"{name} is not loaded: the model has no {targets[0]}", stacklevel=2)
    return None
