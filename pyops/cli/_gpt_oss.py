"""Replies from our own GPT-OSS."""

from collections.abc import Callable

import torch

from pyops.cli._sampling import Sampling
from pyops.gpt_oss import GptOss, GptOssConfig
from pyops.loader import Settings

# A request's cache is sized for its longest reply. One that may fill the context is asked for in parts, each of which
# resumes the last, so that it takes memory only as it grows.
_PART_TOKENS = 8192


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

    def reply(self, prompt_ids: list[int], limit: int, sampling: Sampling, push: Callable[[int], bool]) -> None:
        reply: list[int] = []
        for done in range(0, limit, _PART_TOKENS):
            count = min(_PART_TOKENS, limit - done)
            for token_id in self._model.stream(prompt_ids + reply, count, **sampling.varied(-done)._asdict()):
                reply.append(token_id)
                if not push(token_id):
                    return
            if len(reply) < done + count or reply[-1] in self._model.config.stop_ids:
                return
