"""Drives one GPT-OSS layer as an engine would: a paged cache, chunked prefill, and decodes mixed in.

python examples/engine_step.py          # a small layer with random weights
python examples/engine_step.py FOLDER   # the first layer of a checkpoint
"""

import sys
from itertools import accumulate

import torch

from pyops.gpt_oss import GptOssConfig, GptOssLayer, PagedBatch

PAGE_SIZE, NUM_PAGES = 16, 64


def random_layer() -> GptOssLayer:
    config = GptOssConfig(hidden_size=256, intermediate_size=128, num_local_experts=8, mxfp4=False)
    layer = GptOssLayer(config, index=0, dtype=torch.float32)
    layer.load_state_dict({name: torch.randn_like(tensor) / 16 for name, tensor in layer.state_dict().items()})
    return layer


class Engine:
    """Owns the cache and its pages. The layer keeps nothing between steps."""

    def __init__(self, layer: GptOssLayer) -> None:
        self.layer = layer
        self.k_cache, self.v_cache = torch.empty(2, NUM_PAGES, PAGE_SIZE, layer.num_kv_heads, layer.config.head_dim)
        self.free_pages = torch.randperm(NUM_PAGES).tolist()
        self.pages: dict[str, list[int]] = {}
        self.lengths: dict[str, int] = {}

    def step(self, new_tokens: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Takes each request's new embeddings, and returns their hidden states."""
        positions, slots = [], []
        for name, embeddings in new_tokens.items():
            pages, start = self.pages.setdefault(name, []), self.lengths.get(name, 0)
            self.lengths[name] = start + len(embeddings)
            for position in range(start, self.lengths[name]):
                if position % PAGE_SIZE == 0:
                    pages.append(self.free_pages.pop())
                positions.append(position)
                slots.append(pages[-1] * PAGE_SIZE + position % PAGE_SIZE)

        counts = [len(embeddings) for embeddings in new_tokens.values()]
        tables = [self.pages[name] + [0] * (NUM_PAGES - len(self.pages[name])) for name in new_tokens]
        batch = PagedBatch(
            positions=torch.tensor(positions),
            slots=torch.tensor(slots),
            page_table=torch.tensor(tables, dtype=torch.int32),
            kv_lens=torch.tensor([self.lengths[name] for name in new_tokens], dtype=torch.int32),
            q_offsets=torch.tensor([0, *accumulate(counts)], dtype=torch.int32),
            max_q_len=max(counts),
        )
        # With more layers, each takes the pair that the last returned, and caches of its own.
        x, residual = self.layer(torch.cat(list(new_tokens.values())), None, batch, self.k_cache, self.v_cache)
        return dict(zip(new_tokens, (x + residual).split(counts), strict=True))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    layer = GptOssLayer.from_pretrained(sys.argv[1], 0, dtype=torch.float32) if sys.argv[1:] else random_layer()
    long, short = torch.randn(201, layer.config.hidden_size), torch.randn(12, layer.config.hidden_size)

    engine = Engine(layer)
    engine.step({"long": long[:150], "short": short[:10]})  # two prefills, one of them only a chunk
    engine.step({"long": long[150:200], "short": short[10:11]})  # the next chunk beside a decode
    decoded = engine.step({"long": long[200:], "short": short[11:]})

    for name, embeddings in ("long", long), ("short", short):
        at_once = Engine(layer).step({name: embeddings})[name]
        print(f"{name}: decoding differs from one prefill by {(decoded[name] - at_once[-1]).abs().max():.1e}")


if __name__ == "__main__":
    main()
