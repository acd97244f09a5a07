"""The arguments of `generate`, checked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

from pyops._runtime.config import ModelConfig
from pyops._runtime.sampling import Sampling, fingerprint
from pyops._utils.messages import quoted
from pyops._utils.values import expect_integer, expect_number, is_integer

_Value = TypeVar("_Value")


class Task(NamedTuple):
    """One prompt, and what is wanted for it."""

    place: int  # in the caller's list
    prompt: list[int]
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    seed: int | None
    stream: tuple[int, ...]  # which of the seed's streams of random numbers it takes


class Request:
    def __init__(
        self,
        config: ModelConfig,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        min_p: Any,
        seed: Any,
        stop_ids: Any,
        chunk_size: int,
        batch_invariant: bool,
    ) -> None:
        lists = _as_list("prompts", prompts, "lists of token ids")
        checked = [check_prompt(f"prompts[{index}]", prompt, config) for index, prompt in enumerate(lists)]
        self.num_prompts = len(checked)
        self.chunk_size = expect_integer("chunk_size", chunk_size)
        self.batch_invariant = batch_invariant

        limits = self._each("max_new_tokens", max_new_tokens, _expect_count)
        for prompt, limit in zip(checked, limits, strict=True):
            if len(prompt) + limit > config.max_position_embeddings:
                raise ValueError(
                    f"a prompt of {len(prompt)} tokens and max_new_tokens of {limit} "
                    f"exceed the model's context of {config.max_position_embeddings}"
                )
        samplings = map(
            Sampling,
            self._each("temperature", temperature, partial(expect_number, may_be_zero=True)),
            self._each("top_p", top_p, _expect_share),
            self._each("min_p", min_p, partial(_expect_share, may_be_zero=True)),
            self._each("top_k", top_k, lambda name, value: min(_expect_count(name, value), config.vocab_size)),
        )
        stops = self._stops(stop_ids, config)
        seeds = self._each("seed", seed, lambda name, value: None if value is None else _expect_count(name, value))
        streams = self._streams(checked, seeds, are_own_seeds=_is_list(_plain(seed)))
        tasks = map(Task, count(), checked, limits, stops, samplings, seeds, streams)
        self.tasks = [task for task in tasks if task.max_new_tokens]

    def _each(self, name: str, given: Any, check: Callable[[str, Any], _Value]) -> list[_Value]:
        """From one value for all the prompts, or a list with one for each."""
        if not _is_list(given := _plain(given)):
            return [check(name, given)] * self.num_prompts
        if len(given) != self.num_prompts:
            raise ValueError(
                f"{name} must be one value or one for each prompt, got {len(given)} for {self.num_prompts}"
            )
        return [check(f"{name}[{index}]", value) for index, value in enumerate(given)]

    def _stops(self, given: Any, config: ModelConfig) -> list[frozenset[int]]:
        """One value is itself a list, so only a list of lists has one for each prompt."""

        def check(name: str, ids: Any) -> frozenset[int]:
            return frozenset(config.stop_ids if ids is None else _check_ids(name, ids, config))

        if given is not None:
            given = _as_list("stop_ids", given, "token ids")
            if any(each is None or isinstance(_plain(each), list | tuple | set | frozenset | range) for each in given):
                return self._each("stop_ids", given, check)
        return [check("stop_ids", given)] * self.num_prompts

    def _streams(
        self, prompts: list[list[int]], seeds: list[int | None], are_own_seeds: bool
    ) -> Iterator[tuple[int, ...]]:
        """Prompts that share a seed are numbered: all of them, or for invariance only those that are identical."""
        numbers: dict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        for prompt, seed in zip(prompts, seeds, strict=True):
            kind = (fingerprint(prompt),) if self.batch_invariant else ()
            yield (0 if are_own_seeds and seed is not None else next(numbers[kind]), *kind)


def check_prompt(name: str, prompt: Iterable[int], config: ModelConfig, *, may_be_empty: bool = False) -> list[int]:
    ids = _check_ids(name, prompt, config)
    if not (ids or may_be_empty):
        raise ValueError(f"{name} is empty, and needs at least one token")
    if len(ids) > config.max_position_embeddings:
        raise ValueError(f"{name} has {len(ids)} tokens, over the model's context of {config.max_position_embeddings}")
    return ids


def _check_ids(name: str, ids: Iterable[int], config: ModelConfig) -> list[int]:
    listed = _as_list(name, ids, "token ids")
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < config.vocab_size:
        return listed  # ten times as fast as the search for a fault
    for each in listed:
        if not is_integer(each):
            raise TypeError(f"{name} must be a list of token ids, but holds {quoted(each)}")
        if not 0 <= each < config.vocab_size:
            raise ValueError(f"{name} holds the id {each}, outside the vocabulary of {config.vocab_size} tokens")
    return list(map(int, listed))


def _expect_count(name: str, value: Any) -> int:
    return expect_integer(name, value, least=0)


def _expect_share(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    if (share := expect_number(name, value, may_be_zero=may_be_zero)) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
    return share


def _as_list(name: str, values: Any, what: str) -> list[Any]:
    if isinstance(values := _plain(values), str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of {what}, got {quoted(values)}")
    return list(values)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _plain(value: Any) -> Any:
    """A tensor or an array, as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
