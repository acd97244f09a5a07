"""Gives an op a gradient, through a functional overload of its own: `name.differentiable`.

`register_autograd` puts Python between the dispatcher and the kernel on every call, under `no_grad` too. So the default
overload stays without it, and only a call that needs a gradient takes this one. Where the op writes an argument, this
overload writes a copy and returns it last. Torch's own `copy_` then does the write that the caller asked for.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import pyops._library  # noqa: F401 (loads the schemas)
from pyops._utils.checks import expect, expect_device

Gradients = dict[str, Tensor | None]
_Backward = TypeVar("_Backward", bound=Callable[..., Gradients])

# By the op's name: `call(arguments, out)`, which returns what the op's `caller` does.
DIFFERENTIABLE: dict[str, Callable[[tuple[Any, ...], Tensor | None], Any]] = {}


def backward_of(name: str, *result_names: str, keeps: Sequence[str] = ()) -> Callable[[_Backward], _Backward]:
    """Makes a function the backward pass of an op. It runs without autocast.

    Its positional parameters receive the gradients of the results. Its keyword-only ones name what to keep for it: the
    op's arguments, its results, or `needs`, the set of arguments that want a gradient. `keeps` names more, for its
    `**keywords`. It returns gradients by their arguments' names, in any float dtype.
    """

    def attach(backward: _Backward) -> _Backward:
        op = getattr(torch.ops.pyops, name).default
        names = [each.name for each in op._schema.arguments]
        written = [index for index, each in enumerate(op._schema.arguments) if each.alias_info]
        differentiable = _define(name, op, names, written)
        _register_backward(differentiable, names, result_names, backward, keeps)
        DIFFERENTIABLE[name] = _caller(differentiable, names, written)
        return backward

    return attach


def backward_op_of(
    name: str, *result_names: str, call: Callable[..., Any], gradients: Sequence[str], optional: Sequence[str] = ()
) -> None:
    """`backward_of` where the op `name_backward` does all the work. Its schema names what to keep.

    Args:
        call: the backward op's `caller`.
        gradients: the arguments whose gradients it returns.
        optional: those that it works out only on request, for which its schema ends with a flag.
    """
    schema = getattr(torch.ops.pyops, f"{name}_backward").default._schema
    keeps = [each.name for each in schema.arguments[len(result_names) : -1 if optional else None]]

    @backward_of(name, *result_names, keeps=keeps)
    def backward(*incoming: Tensor, needs: set[str], **kept: Any) -> Gradients:
        flag = [not needs.isdisjoint(optional)] if optional else []
        return dict(zip(gradients, call((*incoming, *(kept[key] for key in keeps), *flag)), strict=True))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _from_tuple(results: tuple[Any, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _define(name: str, op: Any, names: list[str], written: list[int]) -> Any:
    def run(*given: Any) -> Any:
        arguments = [each.clone() if index in written else each for index, each in enumerate(given)]
        if "return_lse" in names:  # Attention's backward pass starts from it.
            arguments[names.index("return_lse")] = True
        return _from_tuple((*as_tuple(op(*arguments)), *(arguments[index] for index in written)))

    parameters = re.sub(r"\(\w!\)", "", str(op._schema).removeprefix(op.name()).partition(" -> ")[0])
    results = ", ".join(["Tensor"] * (len(op._schema.returns) + len(written)))
    overload = f"pyops::{name}.differentiable"
    torch.library.define(overload, f"{parameters} -> ({results})")
    torch.library.impl(overload, "default", run)
    torch.library.register_fake(overload, run)
    return getattr(torch.ops.pyops, name).differentiable


def _register_backward(
    op: Any, names: list[str], result_names: tuple[str, ...], backward: Callable[..., Gradients], keeps: Sequence[str]
) -> None:
    parameters = inspect.getfullargspec(backward)
    kept, defaults = [*parameters.kwonlyargs, *keeps], parameters.kwonlydefaults or {}

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = defaults | dict(zip((*names, *result_names), (*inputs, *as_tuple(output)), strict=True))
        values["needs"] = {key for key in names if isinstance(values[key], Tensor) and values[key].requires_grad}
        ctx.tensor_names = [key for key in kept if isinstance(values[key], Tensor)]
        ctx.others = {key: values[key] for key in kept if key not in ctx.tensor_names}
        ctx.save_for_backward(*(values[key] for key in ctx.tensor_names))

    @torch.autocast("cpu", enabled=False)
    @torch.autocast("cuda", enabled=False)
    def run(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients = backward(*incoming, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)), **ctx.others)
        return tuple(
            gradients.get(key) if wanted else None for key, wanted in zip(names, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(op, run, setup_context=setup_context)


def _caller(op: Any, names: list[str], written: list[int]) -> Callable[[tuple[Any, ...], Tensor | None], Any]:
    def call(arguments: tuple[Any, ...], out: Tensor | None) -> Any:
        # `out` may be the first argument, which the backward pass reads.
        first = arguments[0] if out is None else arguments[0].clone()
        results = list(as_tuple(op(first, *arguments[1:])))
        if out is not None:
            expect("out", out, (first.dtype,), first.shape)
            expect_device("out", out, names[0], first)
            for index in written:
                if out is arguments[index]:
                    raise ValueError(f"pyops: out must not share memory with {names[index]}")
                arguments[index].copy_(arguments[index])  # If autograd refuses the write, `out` is still as it was.
            results[0] = out.copy_(results[0])
        for index in reversed(written):
            arguments[index].copy_(results.pop())
        return _from_tuple(tuple(results))

    return call
