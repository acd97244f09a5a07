"""Seeded inputs, awkward layouts, and comparisons whose messages are enough to debug a kernel from a log."""

import contextlib
import itertools
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from torch.profiler import ProfilerActivity, profile

from . import formulas

HALF_DTYPES = [torch.bfloat16, torch.float16]
FLOAT_DTYPES = [*HALF_DTYPES, torch.float32]
FP8 = torch.float8_e4m3fn


def short_id(value):
    return str(value).removeprefix("torch.").replace(" ", "")


def grid(names, values):
    """`pytest.mark.parametrize`, with ids that show dtypes and shapes."""
    return pytest.mark.parametrize(names, values, ids=short_id)


def for_examples(strategy, check, device, count):
    """Calls `check` on seeded examples. Failures are shrunk only on the CPU: a GPU fault outlives its example."""
    phases = [Phase.generate, Phase.shrink] if device == "cpu" else [Phase.generate]

    @settings(max_examples=count, phases=phases, report_multiple_bugs=False)
    @given(strategy)
    def run(example):
        check(example)

    run()


class Random:
    def __init__(self, device, seed=0):
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, shape, dtype, std=1.0):
        return (torch.randn(shape, device=self.device, generator=self.generator) * std).to(dtype)

    def integers(self, shape, high):
        return torch.randint(high, shape, device=self.device, generator=self.generator)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def nans(shape, dtype, device):
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def laid_out(tensor, layout):
    """A copy of `tensor` with other strides or alignment, and NaN in the gaps: for bytes, an MXFP4 scale's."""
    *lead, width = tensor.shape

    def room(*shape):
        return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 255)

    match layout:
        case "contiguous":
            view = room(*lead, width)
        case "padded":  # rows keep their 16-byte alignment
            view = room(*lead, width + 16)[..., 8:-8]
        case "odd_rows":
            view = room(*lead, width + 1)[..., :-1]
        case "misaligned":
            view = room(tensor.numel() + 1)[1:].view(tensor.shape)
        case "every_other":
            view = room(*lead, 2 * width)[..., ::2]
        case "reversed_dims":
            view = room(width, *lead[::-1]).permute(*range(len(lead), -1, -1))
        case "ragged":  # no two leading dimensions merge
            view = room(*(size + 1 for size in lead), width)[tuple(slice(size) for size in lead)]
        case _:
            raise ValueError(f"unknown layout {layout!r}")
    return view.copy_(tensor)


LAYOUTS = ["contiguous", "padded", "odd_rows", "misaligned", "every_other", "reversed_dims", "ragged"]


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def moved(value, device):
    """`value` on `device`; a tensor keeps its strides, offset and surroundings."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    return whole_storage(value).to(device).as_strided(value.shape, value.stride(), value.storage_offset())


@contextlib.contextmanager
def poisoned_allocations():
    """Makes `torch.empty` return NaN, or the largest integer, so that an element an op leaves unwritten shows."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


def peak_cpu_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        function()
    # `profiler.events()` would book all the frees at the start of the outermost op.
    records = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(records, key=lambda event: event.start_ns())))


def _fail(label, bad, **columns):
    indices = bad.nonzero().cpu()
    lines = [f"{label}: {len(indices)} of {bad.numel()} elements are wrong, shape {tuple(bad.shape)}"]
    lines.append(f"  NaN among them: {int(columns['got'][bad].isnan().sum())}")
    for dim in range(bad.dim()):
        hit = indices[:, dim].unique().tolist()
        lines.append(f"  dim {dim}: {len(hit)} indices, {hit[:24]}{f' ... {hit[-1]}' if len(hit) > 24 else ''}")
    for index in [*indices[:4].tolist(), *indices[4 :: max(1, len(indices) // 4)].tolist()]:
        values = ", ".join(f"{name} {column[tuple(index)].item():.8g}" for name, column in columns.items())
        lines.append(f"  {index}: {values}")
    pytest.fail("\n".join(lines), pytrace=False)


def assert_within(got, expected, label=""):
    """Every element is within its own tolerance. Infinities must match, and NaN never passes."""
    want, tolerance = (torch.as_tensor(part, dtype=torch.float64) for part in expected)
    assert want.dim() == 0 or got.shape == want.shape, f"{label}: shape {got.shape}, expected {want.shape}"
    got = got.detach().to(want.device).double()
    tolerance = tolerance.to(want.device)
    bad = ~((got == want) | (want.isfinite() & ((got - want).abs() <= tolerance)))
    if bad.any():
        _fail(label, bad, got=got, want=want.expand_as(got), tolerance=tolerance.expand_as(got))


def assert_same_bits(got, want, label=""):
    """For two tensors, or two sequences of them."""
    if not isinstance(want, torch.Tensor):
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same_bits(*pair, f"{label} result {index}")
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{label}: {got.dtype} {got.shape}, {want.shape}"
    got, bits = got.detach().to(want.device), getattr(torch, f"int{8 * want.element_size()}")
    bad = got.view(bits) != want.detach().view(bits)
    if bad.any():
        _fail(label, bad, got=got.double(), want=want.double())


def assert_sorted(routing, num_experts, label=""):
    """`order` and `expert_offsets` are those of the routing's own ids."""
    assert_same_bits(routing[2:], formulas.sort_routing(routing.ids, num_experts), f"the sort of {label}")


def assert_gaps_untouched(view, label=""):
    """Whatever shares the storage of `view`, which holds no NaN itself, is still NaN."""
    stray = int((~whole_storage(view).isnan()).sum()) - view.numel()
    assert stray == 0, f"{label}: {stray} elements were written outside the tensor"
