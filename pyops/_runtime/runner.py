"""The state that decoding keeps on the device, and queueing one step after another without waiting for any."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pyops._runtime.batch import PagedBatch
from pyops._runtime.cache import Batches, CachePlan, Caches, CacheShape, Integers
from pyops._runtime.device import Download, staged, upload, without_autocast
from pyops._runtime.graphs import Graphs
from pyops._runtime.prefix import Past
from pyops._runtime.sampling import Sampling, pack, sample

Forward = Callable[[Tensor, Batches, Caches, bool], Tensor]  # from tokens to their logits

# A step's inputs are the rows of one int32 matrix, so that one copy brings them all. The first two hold float64 draws,
# then come the sampling options, and each window has a row of slots.
_OPTIONS = 2
_POSITIONS, _KV_LENS, _SLOTS = (_OPTIONS + len(Sampling._fields) + row for row in range(3))


class Setup(NamedTuple):
    """What a runner's graphs and keys depend on, other than the weights and the cache's shape."""

    is_graphed: bool
    batch_invariant: bool
    stream: torch.cuda.Stream | None


class Leftover(NamedTuple):
    """What a request has left in its runner's caches."""

    stamp: object
    """The keys are good for a request that has an equal one."""
    plan: CachePlan
    pasts: list[Past]


class ModelRunner:
    """Serves one request at a time. Each step reads the tokens that the last left here, and puts its own over them.

    It does not hold its model, so that a model which keeps a spare one is still freed at once.
    """

    def __init__(self, shape: CacheShape, setup: Setup) -> None:
        self.shape, self.setup = shape, setup
        self._device = device = shape.spec.device
        self.caches = shape.allocate()
        self.leftover: Leftover | None = None
        self._max_rows, windows = shape.table[0], shape.num_pages
        self._tables = {window: torch.empty(shape.table, dtype=torch.int32, device=device) for window in windows}
        self._num_inputs = _SLOTS + len(windows)
        self._inputs = torch.empty(self._num_inputs * self._max_rows, dtype=torch.int32, device=device)
        self._tokens = torch.empty(self._max_rows, dtype=torch.int64, device=device)
        self._graphs = Graphs(device) if setup.is_graphed else None
        self._sequences: Integers = np.empty(0, np.int32)  # whose tokens the first rows hold
        self._options: Integers = np.empty(0, np.int32)  # a column for each of the request's sequences

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds every use, whatever modes and stream the caller has between one token and the next."""
        with (
            torch.inference_mode(),
            without_autocast(self._device),
            nullcontext() if self.setup.stream is None else torch.cuda.stream(self.setup.stream),
        ):
            yield

    def start(self, plan: CachePlan, logits: Tensor, samplings: list[Sampling], draws: NDArray[np.float64]) -> Download:
        """Samples every sequence's first token."""
        self._options = pack(samplings)
        self._seat(plan, np.arange(self._max_rows, dtype=np.int32))
        self._send(plan, self._max_rows, np.zeros(self._max_rows, np.int32), draws)
        self._sample(logits)
        return Download(self._tokens)

    def advance(
        self,
        model: nn.Module,
        forward: Forward,
        plan: CachePlan,
        sequences: Integers,
        positions: Integers,
        draws: NDArray[np.float64],
    ) -> Download:
        """Runs the last token of each of these sequences, which are some of the last step's, and samples the next."""
        count = len(sequences)
        if count < len(self._sequences):
            self._tokens[:count] = self._tokens[upload(self._sequences.searchsorted(sequences), self._device)]
            self._tokens[count:].zero_()  # Padding rows are then alike, and choose the same few experts.
            self._seat(plan, sequences)

        # So that a shrinking batch needs few graphs, it is padded with rows that write nothing and see no keys.
        rows = count if self._graphs is None else min(self._max_rows, 1 << (count - 1).bit_length())
        self._send(plan, rows, positions, draws)
        if self._graphs is None:
            self._step(forward, rows)
        else:
            self._graphs.run(rows, lambda: self._step(forward, rows), model)
        return Download(self._tokens[:count])

    def _seat(self, plan: CachePlan, sequences: Integers) -> None:
        self._sequences = sequences
        for window, table in self._tables.items():
            table[: len(sequences)].copy_(staged(plan.tables[window][sequences], self._device), non_blocking=True)

    def _send(self, plan: CachePlan, rows: int, positions: Integers, draws: NDArray[np.float64]) -> None:
        sequences, count = self._sequences, len(positions)
        inputs = np.zeros((self._num_inputs, rows), np.int32)
        inputs[:_OPTIONS].reshape(-1).view(np.float64)[:count] = draws
        inputs[_OPTIONS:_POSITIONS, :count] = self._options[:, sequences]
        inputs[_POSITIONS, :count], inputs[_KV_LENS, :count] = positions, positions + 1
        inputs[_SLOTS:, :count] = [plan.slots(window, sequences, positions) for window in self._tables]
        inputs[_SLOTS:, count:] = -1
        self._inputs[: inputs.size].copy_(staged(inputs.reshape(-1), self._device), non_blocking=True)

    def _step(self, forward: Forward, rows: int) -> None:
        """What a graph holds."""
        inputs = self._inputs[: self._num_inputs * rows].view(-1, rows)
        batches = {
            window: PagedBatch(inputs[_POSITIONS], slots, table[:rows], inputs[_KV_LENS])
            for (window, table), slots in zip(self._tables.items(), inputs[_SLOTS:], strict=True)
        }
        self._sample(forward(self._tokens[:rows], batches, self.caches, self.setup.batch_invariant))

    def _sample(self, logits: Tensor) -> None:
        rows = len(logits)
        draws = self._inputs[: _OPTIONS * rows].view(torch.float64)
        options = self._inputs[_OPTIONS * rows : _POSITIONS * rows].view(-1, rows)
        sample(logits, draws, options, out=self._tokens[:rows])


class Spare:
    """Holds the runner of the last request to end. Threads may share it. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._held: list[ModelRunner] = []

    def __reduce__(self) -> tuple[type["Spare"], tuple[()]]:
        return Spare, ()

    def put(self, runner: ModelRunner) -> None:
        self._held = [runner]

    def take(self) -> ModelRunner | None:
        try:
            return self._held.pop()
        except IndexError:
            return None
