"""The options of sampling: from the command line, and for what that leaves open, from a checkpoint."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pyops._utils.values import whole
from pyops.cli._errors import CommandError, note

_Value = TypeVar("_Value", int, float, str)


def checked(kind: type[_Value], expected: str, is_valid: Callable[[_Value], object]) -> Callable[[str], _Value]:
    def parse(text: str) -> _Value:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


PARSERS: dict[str, Callable[[str], Any]] = {
    "temperature": checked(float, "0 or a positive number", lambda t: 0 <= t < math.inf),
    "top_k": checked(int, "0 or a positive integer", lambda k: k >= 0),
    "top_p": checked(float, "a number above 0 and at most 1", lambda p: 0 < p <= 1),
    "min_p": checked(float, "a number from 0 to 1", lambda p: 0 <= p <= 1),
}
# What generation_config.json may ask for and does not get, with the values that ask for nothing.
_IGNORED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "num_beams": 1}


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def varied(self, index: int) -> "Sampling":
        """For one of several calls, which must not all draw the same numbers. The first keeps the seed."""
        step = 0x9E3779B97F4A7C15  # odd, and far from 0, so that near seeds do not meet
        return self if self.seed is None else self._replace(seed=(self.seed + index * step) % 2**64)


def choose_sampling(args: argparse.Namespace, generation: Mapping[str, Any]) -> Sampling:
    stored = {name: value for name, value in generation.items() if value is not None}
    given = {name: value for name in PARSERS if (value := getattr(args, name)) is not None}
    if stored.get("do_sample", any(name in stored for name in PARSERS)):
        stored = {"temperature": 1} | stored
    else:
        stored.pop("temperature", None)

    values = given.copy()
    for name in (name for name in PARSERS if name in stored and name not in given):
        try:
            values[name] = PARSERS[name](str(whole(stored[name])))
        except argparse.ArgumentTypeError as error:
            raise CommandError(f"{name} in generation_config.json: {error}. {_flag(name)} overrides it") from None
    if ignored := [name for name, neutral in _IGNORED.items() if stored.get(name, neutral) != neutral]:
        note(f"ignoring {' and '.join(ignored)} in generation_config.json")
    if given and not values.get("temperature") and "temperature" not in given:
        note(f"without a --temperature, the likeliest token is taken, whatever {_flag(next(iter(given)))} says")
    return Sampling(**values, seed=args.seed)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
