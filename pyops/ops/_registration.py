"""Completes an op whose schemas, checks and kernels the compiled library registered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pyops._library  # noqa: F401 (loads the schemas)
from pyops._utils.checks import expect_tensor
from pyops.ops._autograd import forbid_backward

LIBRARY = torch.library.Library("pyops", "FRAGMENT")
_FLAGS = "return_lse", "sort"  # They say which results are None, so a reference has no need of them.


def register(name: str, reference: Callable[..., None], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the CPU path and the fake implementation to an op and its out variant, and returns `caller(name)`.

    Args:
        reference: takes the op's arguments and then its results, which it fills in.
        fake: takes the op's arguments, and returns empty results.
    """
    packet = getattr(torch.ops.pyops, name)
    names = [argument.name for argument in packet.default._schema.arguments]

    def run_on_cpu(checked_call: Any, keys: Any, *arguments: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = checked_call.call_boxed(keys, *arguments)
            inputs = (value for key, value in zip(names, arguments, strict=False) if key not in _FLAGS)
            num_new = len(packet.default._schema.returns) - len(out := arguments[len(names) :])
            reference(*inputs, *out, *_as_tuple(results)[:num_new])
        return results

    def run_fake(*arguments: Any) -> Any:
        # One tensor on the meta device sends the whole call here, which must not pass for a result.
        expected = arguments[0].device
        for key, value in zip([*names, "out"], arguments, strict=False):
            if isinstance(value, Tensor) and value.device != expected:
                raise ValueError(f"{key} must be on the device of {names[0]}, {expected}, got {value.device}")
        results = fake(*arguments[: len(names)])
        if len(arguments) == len(names):
            return results
        others = _as_tuple(results)[1:]
        return others if len(others) > 1 else next(iter(others), None)

    for op in (getattr(packet, overload) for overload in packet.overloads()):
        LIBRARY.impl(op, partial(run_on_cpu, torch.library.get_kernel(op, "CUDA")), "CPU", with_keyset=True)
        torch.library.register_fake(op, run_fake, lib=LIBRARY)
    return caller(name)


def caller(name: str) -> Callable[..., Any]:
    """`call(*arguments, out=None)`, which returns all the op's results, `out` among them, and words its errors."""
    packet = getattr(torch.ops.pyops, name)
    functional, with_out = packet.default, getattr(packet, "out", None)
    has_one_result = len(functional._schema.returns) == 1

    def call(*arguments: Any, out: Tensor | None = None) -> Any:
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*arguments, out)):
            forbid_backward((out,), arguments)
            with torch.no_grad():
                results = call(*arguments, out=out)
            forbid_backward(_as_tuple(results)[0 if out is None else 1 :], arguments)
            return results
        try:
            if out is None:
                return functional(*arguments)
            others = with_out(*arguments, out)  # type: ignore[misc]
            return out if has_one_result else (out, *_as_tuple(others))
        except Exception as error:
            _reword(error, functional._schema, arguments)
            raise

    return call


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _reword(error: Exception, schema: torch.FunctionSchema, arguments: tuple[Any, ...]) -> None:
    """Torch makes a RuntimeError of a wrong type and, in newer releases, of any C++ exception."""
    for parameter, value in zip(schema.arguments, arguments, strict=True):
        if isinstance(parameter.type, torch.TensorType):  # The dispatcher takes None, and what then fails has no name.
            expect_tensor(parameter.name, value)
    message = str(error).partition("\n")[0]
    if message.startswith("pyops: "):
        raise ValueError(message) from None
    if message.startswith("pyops is out of memory"):
        raise torch.OutOfMemoryError(message) from None
    if "Expected a value of type" in message:
        raise TypeError(f"pyops: {message.partition('() ')[2] or message}") from None  # The op may be private.
