"""A cache for slow functions whose arguments may be dicts and lists."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Memoized(Generic[_P, _R]):
    """Returns the same object for the same arguments, even to threads that ask at once. Failures are not kept.

    Like a function, it is pickled by name, so it must stand beside the one that it wraps, as `cached_` and that name.
    """

    def __init__(self, function: Callable[_P, _R]) -> None:
        functools.update_wrapper(self, function)
        self.__name__ = self.__qualname__ = f"cached_{function.__name__}"
        self._function = function
        self._signature = inspect.signature(function)
        self._locks: dict[Hashable, threading.Lock] = {}
        self._results: dict[Hashable, _R] = {}
        self._hits = self._misses = 0

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        key = _freeze(call.arguments)
        with self._locks.setdefault(key, threading.Lock()):
            try:
                result = self._results[key]
            except KeyError:
                self._misses += 1
            else:
                self._hits += 1
                return result
            return self._results.setdefault(key, self._function(*args, **kwargs))

    def __reduce__(self) -> str:
        return self.__name__

    def cache_info(self) -> CacheInfo:
        """As `functools.cache` reports it."""
        return CacheInfo(self._hits, self._misses, None, len(self._results))

    def cache_clear(self) -> None:
        """Forgets every result, and the counts."""
        self._hits = self._misses = 0
        self._results.clear()
        self._locks.clear()


class _ByIdentity:
    """Stands for an unhashable object, and keeps it alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _freeze(value: Any) -> Hashable:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Mapping):
        return dict, frozenset((_freeze(key), _freeze(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_freeze, value))
    if isinstance(value, set | frozenset):
        return set, frozenset(map(_freeze, value))
    # The type tells 1 from True.
    return (type(value), value) if isinstance(value, Hashable) else _ByIdentity(value)
