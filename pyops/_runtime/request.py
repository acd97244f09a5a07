"""The arguments of `generate`, checked."""

from collections.abc import Iterable
from typing import Any

from pyops._runtime.config import ModelConfig
from pyops._runtime.sampling import Sampler
from pyops._utils.messages import quoted
from pyops._utils.values import expect_integer, expect_number, is_integer


class Request:
    def __init__(
        self,
        config: ModelConfig,
        prompts: Iterable[Iterable[int]],
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        stop_ids: Iterable[int] | None,
        chunk_size: int,
    ) -> None:
        lists = _as_list("prompts", prompts, "lists of token ids")
        self.prompts = [check_prompt(f"prompts[{index}]", prompt, config) for index, prompt in enumerate(lists)]
        self.max_new_tokens = expect_integer("max_new_tokens", max_new_tokens, least=0)
        longest = max(map(len, self.prompts), default=0)
        if longest + self.max_new_tokens > config.max_position_embeddings:
            raise ValueError(
                f"a prompt of {longest} tokens and max_new_tokens of {max_new_tokens} "
                f"exceed the model's context of {config.max_position_embeddings}"
            )
        if expect_number("top_p", top_p) > 1:
            raise ValueError(f"top_p must be at most 1, got {top_p}")
        self.sampler = Sampler(expect_number("temperature", temperature, may_be_zero=True), float(top_p))
        self.seed = None if seed is None else expect_integer("seed", seed, least=0)
        self.stop_ids = frozenset(config.stop_ids if stop_ids is None else _check_ids("stop_ids", stop_ids, config))
        self.chunk_size = expect_integer("chunk_size", chunk_size)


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


def _as_list(name: str, values: Any, what: str) -> list[Any]:
    if hasattr(values, "tolist"):  # a tensor or an array
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of {what}, got {quoted(values)}")
    return list(values)
