"""`--load-format pyops`, which streams any model's checkpoint straight to its device."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_device, get_model
from torch import Tensor

import pyops
from pyops.integrations._support import refuse
from pyops.integrations.sglang import _NAME
from pyops.integrations.sglang._support import warn_if_untested


class PyopsLoader(DefaultModelLoader):
    def _get_weights_iterator(self, source: Any, **prefetching: object) -> Iterator[tuple[str, Tensor]]:
        warn_if_untested()
        unsupported = {
            "a model that chooses its own files": source.allow_patterns_overrides,
            "a draft of several models": self.load_config.draft_model_idx is not None,
            "--model-checksum": get_model().model_checksum is not None,
        }
        refuse("--load-format pyops", unsupported)
        where = {"revision": source.revision, "cache_dir": self.load_config.download_dir}
        with closing(pyops.stream_weights(source.model_or_path, device=get_device().device, **where)) as tensors:
            yield from ((source.prefix + name, tensor) for name, tensor in tensors)


def resolve_load_format(server_args: Any, previous: Callable[[Any], None]) -> None:
    """SGLang's formats are a closed list, but it takes a class for one. So the name becomes the class at start-up."""
    previous(server_args)
    if resolving_view(server_args).load_format == _NAME:
        declare_resolution(server_args, _NAME, load_format=PyopsLoader)
