"""`pyops generate` with our own GPT-OSS."""

import argparse
from collections.abc import Callable

import torch

from pyops.gpt_oss import GptOss, GptOssConfig
from pyops.loader import Settings


class GptOssModel:
    def __init__(self, source: str, settings: Settings) -> None:
        self._source = source
        self._config = GptOssConfig.from_dict(settings.config)
        self.vocab_size = self._config.vocab_size
        self.context = self._config.max_position_embeddings

    def float32_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in GptOss(self._config, dtype=torch.float32).state_dict().values())

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self._model = GptOss.from_pretrained(self._source, device=device, dtype=dtype)

    def reply(self, prompt_ids: list[int], limit: int, args: argparse.Namespace, push: Callable[[int], None]) -> None:
        options = {"temperature": args.temperature, "top_p": args.top_p, "seed": args.seed}
        for token_id in self._model.stream(prompt_ids, limit, **options):
            push(token_id)
