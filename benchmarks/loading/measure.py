"""Times loads, each in a process of its own, so that none inherits another's threads, pinned buffers or allocations."""

import gc
import importlib
import mmap
import multiprocessing
import os
import statistics
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.loading.checkpoint import Checkpoint
from benchmarks.loading.contenders import Contender

_TIMEOUT_SECONDS = 900
_EXIT_SECONDS = 30


@dataclass(frozen=True)
class Case:
    checkpoint: Checkpoint
    device: torch.device
    cached: bool = True  # whether the files start in the page cache, or out of it
    keep: bool = True  # whether tensors are kept, as a model would, or dropped as they come


@dataclass(frozen=True)
class Sample:
    """One correct load. A count is None if the kernel does not keep it."""

    seconds: float
    size_bytes: int
    peak_bytes: int | None  # of resident memory, above that at the start
    read_bytes: int | None  # through read calls
    disk_bytes: int | None


@dataclass
class Result:
    """A contender's loads. There are none if it was skipped, or if any of them failed."""

    contender: Contender
    skipped: str | None = None
    failure: str | None = None
    samples: list[Sample] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)


def race(contenders: list[Contender], case: Case, repeats: int) -> list[Result]:
    """The contenders take turns, so that a busy spell of the machine slows them alike."""
    results = [Result(contender, skipped=contender.why_skipped(case.device)) for contender in contenders]
    for repeat in range(repeats):
        for result in results[:: -1 if repeat % 2 else 1]:
            if result.skipped or result.failure:
                continue
            if case.cached:
                case.checkpoint.cache()
            else:
                case.checkpoint.evict()
            outcome = _in_new_process(result.contender, case)
            if isinstance(outcome, Sample):
                result.samples.append(outcome)
            else:
                result.failure, result.samples = outcome, []
    return results


def pinned_copy_rate(device: torch.device) -> float:
    """Bytes a second from pinned memory to the GPU, which no loader that goes through the host can pass."""
    host = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    destination = host.to(device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        destination.copy_(host)  # Returns when the copy has ended.
        seconds.append(time.perf_counter() - start)
    return host.nbytes / statistics.median(seconds)


def _in_new_process(contender: Contender, case: Case) -> Sample | str:
    """The sample, or what went wrong."""
    # Forking from a process that has only imported torch saves seconds a load.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(contender, case, sender))
    with sender:
        process.start()
    try:
        if not receiver.poll(_TIMEOUT_SECONDS):
            return f"no result after {_TIMEOUT_SECONDS} s"
        outcome = None
        with suppress(EOFError):
            outcome = receiver.recv()
        process.join(_EXIT_SECONDS)
        return outcome or f"its process ended with status {process.exitcode}"
    finally:
        receiver.close()
        process.kill()
        process.join()


def _report(contender: Contender, case: Case, parent: Connection) -> None:
    try:
        parent.send(_load(contender, case))
    except Exception as error:
        parent.send(" ".join(f"{type(error).__name__}: {error}".split()))


def _load(contender: Contender, case: Case) -> Sample:
    checkpoint, device = case.checkpoint, case.device
    if case.cached:
        os.environ.update(contender.buffered)
    for module in contender.imports:
        importlib.import_module(module)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device).item()  # Starts CUDA.
    gc.collect()  # It writes to every object, so the pages shared since the fork are copied now and not in the load.
    if num_copies := (case.keep and device.type == "cpu") + (not case.cached):  # the tensors, and the page cache
        _touch_free_memory(num_copies * sum(map(os.path.getsize, checkpoint.files)))
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak of resident memory.

    before = _counters()
    start = time.perf_counter()
    kept = deque(contender.load(checkpoint, device), maxlen=None if case.keep else 0)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    growth = {name: value - before[name] for name, value in _counters().items()}

    size_bytes = checkpoint.check(kept if case.keep else contender.load(checkpoint, device), device, contender.slicer)
    return Sample(seconds, size_bytes, growth.get("VmHWM"), growth.get("rchar"), growth.get("read_bytes"))


def _touch_free_memory(size_bytes: int) -> None:
    """A virtual machine gives idle memory back to its host, and whichever load came next would pay to regain it."""
    size_bytes = min(size_bytes, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE)
    with mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size_bytes, mmap.PAGESIZE)))


def _counters() -> dict[str, int]:
    """In bytes, over all of this process's threads."""
    counters = {}
    for file, names, unit_bytes in (("status", {"VmHWM"}, 1024), ("io", {"rchar", "read_bytes"}, 1)):
        with suppress(OSError):
            for line in Path("/proc/self", file).read_text().splitlines():
                name, _, value = line.partition(":")
                if name in names:
                    counters[name] = int(value.split()[0]) * unit_bytes
    return counters
