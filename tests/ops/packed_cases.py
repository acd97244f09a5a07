"""Problems for packed_sink_attention, with NaN in the tokens that belong to no document."""

import itertools
import math
from dataclasses import dataclass

import pyops

from . import formulas
from .attention_cases import _Case
from .support import Random, int32


@dataclass(frozen=True)
class Packed(_Case):
    lengths: list[int]
    margins: tuple[int, int] = (0, 0)
    max_len: int | str | None = "tight"

    op = staticmethod(pyops.packed_sink_attention)

    @staticmethod
    def formula(q, k, v, offsets, sinks, window, scale, max_len):
        documents = [(begin, end, k[begin:end], v[begin:end]) for begin, end in itertools.pairwise(offsets.tolist())]
        return formulas._attend_all(q, documents, sinks, window, scale)

    def build(self, device):
        random, offsets = Random(device, self.seed), list(itertools.accumulate(self.lengths, initial=self.margins[0]))
        tokens = offsets[-1] + self.margins[1]
        tensors = {"q": self._queries(random, tokens), "k": self._keys(random, tokens), "v": self._keys(random, tokens)}
        for tensor in tensors.values():
            tensor[: offsets[0]] = tensor[offsets[-1] :] = math.nan
        return tensors | {
            "offsets": int32(offsets, device),
            "sinks": self._softmax_arguments(random)["sinks"],
            "max_len": max(self.lengths, default=0) if self.max_len == "tight" else self.max_len,
            "window": self.window,
            "scale": self.scale,
        }
