"""Completes an op whose schemas, checks and kernels the compiled library registered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

import pyops._library  # noqa: F401 (loads the schemas)
from pyops._utils.checks import expect_tensor
from pyops.ops._autograd import DIFFERENTIABLE, as_tuple
from pyops.ops._no_backward import forbid_backward

LIBRARY = torch.library.Library("pyops", "FRAGMENT")
_FLAGS = "return_lse", "sort", "with_biases"  # They say which results are None, so a reference needs none of them.


def register(name: str, reference: Callable[..., None], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the CPU path and the fake implementation to an op and its out variant, and returns `caller(name)`.

    Args:
        reference: takes the op's arguments and then its results, which it fills in.
        fake: takes the op's arguments, and returns empty results.
    """
    packet = getattr(torch.ops.pyops, name)
    schema = packet.default._schema
    names = [each.name for each in schema.arguments]

    def run_on_cpu(checked_call: Any, keys: Any, *given: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = checked_call.call_boxed(keys, *given)
            arguments = zip(names, given, strict=False)
            outputs = (*given[len(names) :], *as_tuple(results))[: len(schema.returns)]
            reference(*(value for key, value in arguments if key not in _FLAGS), *outputs)
        return results

    def run_fake(*given: Any) -> Any:
        # One tensor on the meta device sends the whole call here, which must not pass for a result.
        for key, value in zip([*names, "out"], given, strict=False):
            if isinstance(value, Tensor) and value.device != given[0].device:
                raise ValueError(f"{key} must be on the device of {names[0]}, {given[0].device}, got {value.device}")
        arguments, out = given[: len(names)], given[len(names) :]
        results = as_tuple(fake(*arguments))[len(out) :]
        return results if len(results) > 1 else next(iter(results), None)

    for op in (getattr(packet, overload) for overload in packet.overloads() if overload != "differentiable"):
        LIBRARY.impl(op, partial(run_on_cpu, torch.library.get_kernel(op, "CUDA")), "CPU", with_keyset=True)
        torch.library.register_fake(op, run_fake, lib=LIBRARY)
    return caller(name)


def caller(name: str) -> Callable[..., Any]:
    """`call(arguments, out=None)`, which returns all the op's results, `out` among them, and words its errors.

    Unless the op has a `backward_of`, a backward pass raises, through the results and through the first argument that
    the schema marks as written.
    """
    packet = getattr(torch.ops.pyops, name)
    overloads = packet.default, getattr(packet, "out", packet.default)
    # An overload asks each argument, even None, for a __torch_function__, which is slower than asking them all at once.
    direct = tuple(partial(torch._C._dispatch_call_boxed, op._handle) for op in overloads)
    schema = packet.default._schema
    num_results = len(schema.returns)
    written = [index for index, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]

    def call_without_backward(arguments: tuple[Any, ...], out: Tensor | None) -> Any:
        # Later written arguments are caches, which would keep a graph alive: whatever reads them reads `q` too.
        # The first depends only on what comes before it, unless the op has no result to depend on the rest.
        for index in written[:1]:
            forbid_backward(name, arguments[index : index + 1], arguments[:index] if num_results else arguments)
        forbid_backward(name, (out,), arguments)
        with torch.no_grad():
            results = call(arguments, out)
        forbid_backward(name, as_tuple(results)[0 if out is None else 1 :], arguments)
        return results

    def call_with_backward(arguments: tuple[Any, ...], out: Tensor | None) -> Any:
        try:
            return DIFFERENTIABLE[name](arguments, out)
        except Exception as error:
            _reword(error, schema, arguments)
            raise

    def call(arguments: tuple[Any, ...], out: Tensor | None = None) -> Any:
        given = arguments if out is None else (*arguments, out)
        if is_grad_enabled():
            for each in given:
                if each is not None and isinstance(each, Tensor) and each.requires_grad:  # Asking of None is slow.
                    return (call_with_backward if name in DIFFERENTIABLE else call_without_backward)(arguments, out)
        functional, with_out = overloads if is_dynamo_compiling() or has_torch_function(given) else direct
        try:
            if out is None:
                return functional(*given)
            others = with_out(*given)
        except Exception as error:
            _reword(error, schema, arguments)
            raise
        return out if num_results == 1 else (out, others) if num_results == 2 else (out, *others)

    return call


def _reword(error: Exception, schema: torch.FunctionSchema, arguments: tuple[Any, ...]) -> None:
    """Torch makes a RuntimeError of a wrong type and, in newer releases, of any C++ exception."""
    for parameter, value in zip(schema.arguments, arguments, strict=False):
        if isinstance(parameter.type, torch.TensorType):  # The dispatcher takes None, and what then fails has no name.
            expect_tensor(parameter.name, value)
    message = str(error).partition("\n")[0]
    if message.startswith("pyops: "):
        raise ValueError(message) from None
    if message.startswith("pyops is out of memory"):
        raise torch.OutOfMemoryError(message) from None
    if "Expected a value of type" in message:
        raise TypeError(f"pyops: {message.partition('() ')[2] or message}") from None  # The op may be private.
