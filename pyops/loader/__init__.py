"""Finds a checkpoint, checks it, and streams its tensors to a device or into a module. See docs/loader.md."""

from pyops._utils.lock import get_lock
from pyops.loader._checksum import compute_weights_checksum
from pyops.loader._engines import (
    filter_duplicate_safetensors_files,
    filter_files_not_needed_for_inference,
    pt_weights_iterator,
    safetensors_weights_iterator,
)
from pyops.loader._errors import CheckpointError
from pyops.loader._module import LoadReport, load_weights
from pyops.loader._parameters import default_weight_loader
from pyops.loader._progress import DisabledTqdm
from pyops.loader._scales import maybe_remap_kv_scale_name
from pyops.loader._stream import stream_weights

__all__ = [
    "CheckpointError",
    "DisabledTqdm",
    "LoadReport",
    "compute_weights_checksum",
    "default_weight_loader",
    "filter_duplicate_safetensors_files",
    "filter_files_not_needed_for_inference",
    "get_lock",
    "load_weights",
    "maybe_remap_kv_scale_name",
    "pt_weights_iterator",
    "safetensors_weights_iterator",
    "stream_weights",
]
