"""Check every contender of a case, then time them in turn from CUDA graphs."""

from collections.abc import Callable, Collection

import torch

from benchmarks.cases import Call, Case
from benchmarks.peers import Unavailable
from benchmarks.results import Row, describe

# Correct bf16 kernels stay under 0.01. A dropped sink or a window that is one key off gives over 0.1.
TOLERANCE = 0.02

_ROUNDS = 9
_MIN_CALLS = 8

# Gives one sample, in microseconds a call.
Timer = Callable[[], float]


class GpuFault(Exception):
    """A kernel faulted, after which CUDA runs nothing more in this process."""

    def __init__(self, contender: str, case: str, reason: str) -> None:
        super().__init__(f"{contender} faulted the GPU in '{case}': {reason}")
        self.contender = contender


class GraphTimer:
    """A CUDA graph of calls that rotate through the input sets."""

    def __init__(self, call: Call, num_sets: int) -> None:
        self._call = call  # It owns workspaces that the graph points to.
        self._num_calls = max(num_sets, _MIN_CALLS)
        self._graph = torch.cuda.CUDAGraph()
        call(1)  # Anything lazy must happen before the capture.
        # A capture that fails leaves its own stream current; the outer context puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self._graph):
            for index in range(self._num_calls):
                call(index % num_sets)
        self()  # The first replay uploads the graph.

    def __call__(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # Untimed: the GPU works on it while the host queues the timed one.
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self._num_calls


def record_failure(row: Row, contender: str, failure: Exception, device: torch.device) -> None:
    row.failures[contender] = describe(failure)
    row.samples_us.pop(contender, None)
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            row.samples_us.clear()
            raise GpuFault(contender, row.case, describe(failure)) from None


def measure(
    case: Case,
    row: Row,
    skipped: dict[str, str],
    device: torch.device,
    make_timer: Callable[[Call, int], Timer] = GraphTimer,
    without: Collection[str] = (),
) -> None:
    """Fills `row`. Contenders that are not available go into `skipped`; those that fail or are wrong are not timed."""
    torch.manual_seed(0)
    row.nbytes, row.flops = case.nbytes, case.flops
    workload = case.workload(device)
    timers: dict[str, Timer] = {}
    for name, prepare in workload.contenders.items():
        if name in without:
            skipped.setdefault(name, "left out with --without")
            continue
        try:
            call = prepare()
            error = workload.error(call)
            if not error <= TOLERANCE:
                raise ArithmeticError(f"wrong result: {error:.3g} from the formula, where {TOLERANCE} is allowed")
            row.errors[name] = round(error, 5)
            timers[name] = make_timer(call, workload.num_sets)
        except Unavailable as reason:
            skipped[name] = str(reason)
        except Exception as failure:
            record_failure(row, name, failure, device)

    # In turn, so that all contenders meet the same clocks as the GPU warms up.
    for _ in range(_ROUNDS):
        for name, timer in list(timers.items()):
            try:
                sample_us = timer()
                row.samples_us.setdefault(name, []).append(round(sample_us, 4))
            except Exception as failure:
                del timers[name]
                record_failure(row, name, failure, device)
