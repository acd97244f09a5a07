"""Finds a checkpoint, checks it, and streams its tensors to a device or into a module. See docs/loader.md.

find    _places and _selection, for _checkpoint
check   _header and _pickle, which give a TensorInfo for each tensor
plan    _plan, which gives a TensorSlice for each
stream  _stream, from _native or _libraries
fill    _module, through _matching and _fill
"""

from pyops._utils.lock import get_lock
from pyops.loader._checkpoint import Checkpoint, Settings
from pyops.loader._checksum import checksum_in_order, compute_weights_checksum
from pyops.loader._engines import (
    filter_duplicate_safetensors_files,
    filter_files_not_needed_for_inference,
    pt_weights_iterator,
    safetensors_weights_iterator,
)
from pyops.loader._files import CheckpointError, StrPath, TensorInfo
from pyops.loader._fill import Destination, fill, unwrapped
from pyops.loader._matching import maybe_remap_kv_scale_name
from pyops.loader._module import LoadReport, load_weights
from pyops.loader._parameters import default_weight_loader
from pyops.loader._plan import slice_of
from pyops.loader._progress import DisabledTqdm
from pyops.loader._stream import Streamer, stream_weights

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
# The steps themselves, for pyops' own models and commands. They may change in any release.
__all__ += [
    "Checkpoint",
    "Destination",
    "Settings",
    "StrPath",
    "Streamer",
    "TensorInfo",
    "checksum_in_order",
    "fill",
    "slice_of",
    "unwrapped",
]
