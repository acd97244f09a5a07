"""Completes an op whose schema, checks and CUDA implementation the compiled library registered."""

from collections.abc import Callable
from typing import Any

import torch

import pyops._library  # noqa: F401 (loads the schemas)
from pyops._utils.checks import expect_tensor

_IMPLEMENTATIONS = torch.library.Library("pyops", "FRAGMENT")


def register(name: str, reference: Callable[..., None]) -> Callable[..., Any]:
    """Adds the CPU path and the fake implementation, and returns the op. Its outputs are mutable arguments."""
    check = getattr(torch.ops.pyops, f"check_{name}", None)
    names = [argument.name for argument in getattr(torch.ops.pyops, name).default._schema.arguments]

    def run_on_cpu(*arguments: Any) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if check is not None:
                check.default(*arguments)
            reference(*arguments)

    def fake(*arguments: Any) -> None:
        # One tensor on the meta device sends the whole call here, which must not pass for a result.
        expected = arguments[0].device
        for argument_name, value in zip(names, arguments, strict=True):
            if isinstance(value, torch.Tensor) and value.device != expected:
                raise ValueError(f"{argument_name} must be on the device of {names[0]}, {expected}, got {value.device}")

    return _complete(name, run_on_cpu, fake)


def register_composite(name: str, schema: str, implementation: Callable[..., None]) -> Callable[..., Any]:
    """Defines an op that is made of torch's own on every device. Its caller checks the arguments."""

    def run_on_cuda(*arguments: Any) -> None:
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            implementation(*arguments)

    _IMPLEMENTATIONS.define(f"{name}({schema}) -> ()")
    _IMPLEMENTATIONS.impl(name, run_on_cuda, "CUDA")
    return register(name, implementation)


def register_shortcut(name: str, long_way: Callable[..., Any]) -> Callable[..., Any]:
    """The same for an op that only saves a GPU's host some time. `long_way` does its work through other ops."""
    return _complete(name, long_way, long_way)


def _complete(name: str, run_on_cpu: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    op = getattr(torch.ops.pyops, name).default
    _IMPLEMENTATIONS.impl(name, run_on_cpu, "CPU")
    _IMPLEMENTATIONS.impl(name, torch.library.fallthrough_kernel, "Autograd")  # see _autograd.py
    torch.library.register_fake(op, fake, lib=_IMPLEMENTATIONS)

    def call(*arguments: Any) -> Any:
        try:
            return op(*arguments)
        except Exception as error:
            _check_tensors(op._schema, arguments)
            # Torch makes a RuntimeError of a wrong type and, in newer releases, of any C++ exception.
            message = str(error).partition("\n")[0]
            if message.startswith("pyops: "):
                raise ValueError(message) from None
            if message.startswith("pyops is out of memory"):
                raise torch.OutOfMemoryError(message) from None
            if "Expected a value of type" in message:
                raise TypeError(f"pyops: {message.partition('() ')[2] or message}") from None  # The op may be private.
            raise

    return call


def _check_tensors(schema: torch.FunctionSchema, arguments: tuple[Any, ...]) -> None:
    """The dispatcher takes None for a tensor, and what then fails does not name it."""
    for parameter, value in zip(schema.arguments, arguments, strict=True):
        if isinstance(parameter.type, torch.TensorType):
            expect_tensor(parameter.name, value)
