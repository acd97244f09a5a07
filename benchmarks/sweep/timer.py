"""Times a call within a few milliseconds, where `GraphTimer` takes a tenth of a second."""

import torch

from benchmarks.cases import Call

MAX_CALLS = 16
_GRAPH_US = 300  # of work at the limit, beside which a graph's launch is small
_REPLAYS = 4


def count_calls(limit_us: float) -> int:
    return min(int(_GRAPH_US / limit_us) + 1, MAX_CALLS)


class ColdTimer:
    """Its graphs share a stream and their memory, and start from an L2 cache that holds none of their inputs."""

    def __init__(self) -> None:
        self._stream, self._graph = torch.cuda.Stream(), None
        self._memory = torch.cuda.graph_pool_handle()
        self._ballast = torch.zeros(64 << 20, device="cuda")

    def __call__(self, call: Call, num_calls: int) -> float:
        """Microseconds a call in the fastest replay. Each call has an input set of its own."""
        graph = torch.cuda.CUDAGraph()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            call(0)  # Anything lazy must happen before the capture.
            graph.capture_begin(self._memory)  # `torch.cuda.graph` would first free all cached memory.
            try:
                for index in range(num_calls):
                    call(index)
            finally:
                graph.capture_end()
            for start, end in events:
                self._ballast.sum()  # It also keeps the GPU busy while the host queues the replay.
                start.record()
                graph.replay()
                end.record()
        self._stream.synchronize()
        self._graph = graph  # The memory lasts only while some graph uses it.
        return min(start.elapsed_time(end) for start, end in events) * 1e3 / num_calls
