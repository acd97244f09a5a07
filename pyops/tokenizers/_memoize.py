"""`functools.cache` for slow functions whose arguments may be dicts and lists."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, cast

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class Memoized(Protocol[_P, _R]):
    cache_info: Callable[[], Any]
    cache_clear: Callable[[], None]

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...


def memoize(function: Callable[_P, _R]) -> Memoized[_P, _R]:
    """Returns the same object for the same arguments, even to threads that ask at once.

    The result is pickled by name, so it must stand beside `function`, as `cached_` and that name.
    """
    signature = inspect.signature(function)
    locks: dict[Hashable, threading.Lock] = {}
    calls: dict[Hashable, Callable[[], Any]] = {}
    cache = functools.cache(lambda key: calls[key]())

    @functools.wraps(function)
    def cached(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        key = _freeze(bound.arguments)
        with locks.setdefault(key, threading.Lock()):
            calls[key] = lambda: function(*args, **kwargs)
            return cache(key)

    cached.__name__ = cached.__qualname__ = f"cached_{function.__name__}"
    vars(cached).update(cache_info=cache.cache_info, cache_clear=cache.cache_clear)
    return cast(Memoized[_P, _R], cached)


def _freeze(value: Any) -> Hashable:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping):
        return dict, frozenset(map(_freeze, value.items()))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_freeze, value))
    if isinstance(value, set | frozenset):
        return set, frozenset(map(_freeze, value))
    # The type tells 1 from True. A bound method is hashed and compared by its object's identity, and keeps it alive.
    return (type(value), value) if isinstance(value, Hashable) else MethodType(id, value)
