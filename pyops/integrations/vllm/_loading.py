"""`--load-format pyops`, which streams any model's checkpoint straight to its device."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

import pyops
from pyops.integrations._support import refuse
from pyops.integrations.vllm._support import warn_if_untested


class PyopsLoader(DefaultModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        self._stream(self.Source(model_config.model, model_config.revision), model_config, "cpu").close()

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        device = self.load_config.device or current_platform.device_type  # During a reload, the model is on none.
        sources = self.Source(model_config.model, model_config.revision), *getattr(model, "secondary_weights", ())
        names_files = any(getattr(each, "allow_patterns_overrides", None) for each in (model, *sources))
        refuse("--load-format pyops", {f"{type(model).__name__}, which chooses its own files": names_files})
        self.counter_before_loading_weights = time.perf_counter()  # for vLLM's log
        for source in sources:
            with closing(self._stream(source, model_config, device)) as tensors:
                yield from ((source.prefix + name, tensor) for name, tensor in tensors)

    def _stream(self, source: DefaultModelLoader.Source, model_config: ModelConfig, device: Any) -> Any:
        warn_if_untested()
        return pyops.stream_weights(
            source.model_or_path,
            device=device,
            revision=source.revision,
            subfolder=source.subfolder,
            token=model_config.hf_token,
            cache_dir=self.load_config.download_dir,
            progress=None if self.load_config.use_tqdm_on_load else False,
        )
