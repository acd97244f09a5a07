"""Drives one GPT-OSS layer as an engine would: a paged cache, chunked prefill, and decodes mixed in.

python examples/engine_step.py          # a small layer with random weights
python examples/engine_step.py FOLDER   # the first layer of a checkpoint

It runs in bf16 on a GPU if there is one, and otherwise in fp32 on the CPU.
"""

import sys
from itertools import accumulate

import torch

from pyops.gpt_oss import GptOssConfig, GptOssLayer, PagedBatch

PAGE_SIZE, NUM_PAGES = 16, 64
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def random_layer() -> GptOssLayer:
    config = GptOssConfig(hidden_size=256, intermediate_size=128, num_local_experts=8, mxfp4=False)
    layer = GptOssLayer(config, index=0, dtype=DTYPE).to(DEVICE)
    layer.load_state_dict({name: torch.randn_like(tensor) / 16 for name, tensor in layer.state_dict().items()})
    return layer


def int32(values: list[int] | list[list[int]]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Engine:
    """Owns the cache and its pages. The layer keeps nothing between steps."""

    def __init__(self, layer: GptOssLayer) -> None:
        self.layer = layer
        shape = NUM_PAGES, PAGE_SIZE, layer.num_kv_heads, layer.config.head_dim
        self.k_cache, self.v_cache = torch.empty(2, *shape, dtype=DTYPE, device=DEVICE)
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
            positions=int32(positions),
            slots=int32(slots),
            page_table=int32(tables),
            kv_lens=int32([self.lengths[name] for name in new_tokens]),
            q_offsets=int32([0, *accumulate(counts)]),
            max_q_len=max(counts),
        )
        # With more layers, each takes the pair that the last returned, and caches of its own.
        x, residual = self.layer(torch.cat(list(new_tokens.values())), None, batch, self.k_cache, self.v_cache)
        return dict(zip(new_tokens, (x + residual).split(counts), strict=True))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    layer = GptOssLayer.from_pretrained(sys.argv[1], 0, device=DEVICE, dtype=DTYPE) if sys.argv[1:] else random_layer()
    long, short = (torch.randn(length, layer.config.hidden_size).to(DEVICE, DTYPE) for length in (201, 12))

    engine = Engine(layer)
    engine.step({"long": long[:150], "short": short[:10]})  # two prefills, one of them only a chunk
    engine.step({"long": long[150:200], "short": short[10:11]})  # the next chunk beside a decode
    decoded = engine.step({"long": long[200:], "short": short[11:]})

    for name, embeddings in ("long", long), ("short", short):
        at_once = Engine(layer).step({name: embeddings})[name][-1]
        difference = (decoded[name] - at_once).norm() / at_once.norm()
        print(f"{name}, on {DEVICE}: decoding differs from one prefill by a fraction of {difference:.1e}")


if __name__ == "__main__":
    main()
