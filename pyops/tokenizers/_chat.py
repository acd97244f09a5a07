"""Reading OpenAI-style conversations, and encoding them so that what people typed stays text."""

import dataclasses
import functools
import inspect
import json
import re
import secrets
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ._protocol import Message, Tool
from ._text import any_of, fit

REASONING_FIELDS = ("reasoning", "reasoning_content")
# The keywords of `apply_chat_template` that concern a prompt's ids, and not its text.
ENCODING_OPTIONS = frozenset(
    {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}
    | {"tokenizer_kwargs", "split_special_tokens", "sanitize_control_tokens", "add_special_tokens"}
)
# The keywords that say how a prompt ends, which every format takes.
_ENDING_OPTIONS = ("add_generation_prompt", "continue_final_message")
# What every format does anyway.
_DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}}
# The fields that clients keep on a message for themselves.
_BOOKKEEPING = frozenset(
    {"id", "index", "type", "status", "finish_reason", "logprobs", "annotations", "parsed", "cache_control"}
    | {"metadata", "provider_specific_fields", "weight"}
)


class Markup(str):
    """Text that a format wrote. Its markers are meant, even where it is among a prompt's inputs."""


class ChatTokenizer:
    """The call that every mode takes. A mode's `_chat` answers it."""

    _TOKENIZES = True
    _chat: Callable[..., Any]

    def apply_chat_template(
        self,
        messages: Sequence[Message] | None = None,
        tools: Sequence[Tool] | None = None,
        *,
        conversation: Sequence[Message] | None = None,
        **options: Any,
    ) -> Any:
        """The prompt for `messages` (or `conversation`), as a flat list of ids or, with `tokenize=False`, as text.

        With `split_special_tokens=True`, special tokens inside the messages, tools and documents stay text.
        """
        messages = as_messages(messages if conversation is None else conversation)
        return self._chat(messages, tools, options.pop("tokenize", self._TOKENIZES), **options)


def as_messages(messages: Any) -> Sequence[Any]:
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages must be a list of messages, got {type(messages).__name__}")
    return messages


def as_data(value: Any) -> Any:
    """The dict that a function, a dataclass or a pydantic model stands for in a chat. Anything else is itself."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value


def is_empty(value: Any) -> bool:
    """Clients fill what they do not use with null, false, "", [] or an object of those."""
    return not (any(value.values()) if isinstance(value, Mapping) else value)


def unknown_fields(message: Message, fields: Mapping[str, Collection[str]]) -> list[str]:
    """Those that say something, and are not among the `fields` of the message's role."""
    role = message["role"]
    known = {"role", "content", *fields.get(role, ()), *(("tool_call_id", "name") if role == "tool" else ())}
    return [
        key for key, value in message.items() if key not in known and key not in _BOOKKEEPING and not is_empty(value)
    ]


def check_fields(messages: Iterable[tuple[int, Message]], fields: Mapping[str, Collection[str]]) -> None:
    for index, message in messages:
        if unknown := ", ".join(map(repr, unknown_fields(message, fields))):
            raise ValueError(f"message {index}: this chat format has no place for the {message['role']}'s {unknown}")


def check_keywords(options: Mapping[str, Any], read: Collection[str], lenient: bool = False, **always: object) -> None:
    """Refuses a keyword that the format does not `read`, unless it asks for nothing, or for what is `always` so.

    A `lenient` format only warns of a keyword that is no part of a chat request.
    """
    for name, value in options.items():
        if value is None or name in read or name in _ENDING_OPTIONS or name in ENCODING_OPTIONS:
            continue
        if name == "tool_choice" and value == "none" and not options.get("tools"):
            continue
        if (value or name in always) and value != (_DEFAULTS | always).get(name):
            message = f"{name}={value!r:.80} would have no effect: this chat format does not read {name}"
            if not lenient or name in (*_DEFAULTS, "documents", "chat_template"):
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)


@functools.lru_cache
def variables_of(template: str) -> frozenset[str]:
    """The names that a Jinja template mentions."""
    from jinja2 import Environment, nodes

    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", template)  # a tag that only transformers knows
    tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    return frozenset(node.name for node in tree.find_all(nodes.Name))


def check_flat_result(options: Mapping[str, Any]) -> None:
    """Refuses transformers' keywords that ask for more than one conversation's ids."""
    for name in ("return_dict", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs", "padding"):
        if (value := options.get(name)) and (name != "padding" or value == "max_length"):  # one row is the longest
            raise ValueError(f"this call gives a flat list of ids, so it cannot take {name}={value!r}")


def check_messages(messages: Sequence[Message], roles: Collection[str]) -> None:
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, got {type(message).__name__}")
        if message.get("role") not in roles:
            raise ValueError(f"message {index} has the role {message.get('role')!r}; expected {', '.join(roles)}")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def reasoning_of(message: Message) -> str:
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    if not isinstance(reasoning, str):
        raise ValueError(f"a message's reasoning must be a string, got {type(reasoning).__name__}")
    return reasoning


def function_of(entry: object, kind: str) -> Mapping[str, Any]:
    """The `function` object of a tool or a tool call."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(f"a {kind} must look like {{'type': 'function', 'function': {{...}}}}, got {entry!r}")
    return function


def name_of(function: Mapping[str, Any], kind: str) -> str:
    if not isinstance(name := function.get("name"), str):
        raise ValueError(f"a {kind}'s name must be a string, got {name!r}")
    return name


def with_parsed_arguments(message: Message) -> dict[str, Any]:
    """A copy of a message in which every tool call has a name, and a dict for its arguments."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = function_of(call, "tool call")
        name, arguments = name_of(function, "tool call"), function.get("arguments")
        if arguments is None:
            arguments = {}
        elif isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except ValueError as error:
                raise ValueError(f"the arguments of the call to {name} are not valid JSON: {error}") from error
        if not isinstance(arguments, Mapping):
            raise ValueError(f"the arguments of the call to {name} must be a JSON object, got {arguments!r}")
        calls.append({**call, "function": {**function, "arguments": dict(arguments)}})
    return {**message, "tool_calls": calls} if calls else dict(message)


def finish_prompt(
    tokenizer: Any, render: Callable[..., str], inputs: Sequence[Any], tokenize: bool, options: Mapping[str, Any]
) -> str | list[int]:
    """`render(*inputs)`, as text or as ids, honouring `truncation`, `max_length` and `split_special_tokens`."""
    keep_as_text = options.get("split_special_tokens") or options.get("sanitize_control_tokens")
    if not tokenize:
        if keep_as_text:
            raise ValueError("split_special_tokens=True needs tokenize=True: a string cannot tell markers from text")
        return render(*inputs)

    check_flat_result(options)
    ids: list[int] = []
    for piece, is_typed in tokenizer._markers.cut(render, inputs) if keep_as_text else [(render(*inputs), False)]:
        ids += tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=is_typed, verbose=False)
    return fit(tokenizer, ids, options)


class Markers:
    """Tells the markers that a template wrote from those that came in its inputs."""

    def __init__(self, markers: Collection[str]) -> None:
        self.pattern = any_of(markers)
        # Not of markers that begin like words: the last letter of "user" must reach the template as it is.
        self._beginnings = {text[:end] for text in markers if not text[:1].isalnum() for end in range(1, len(text))}
        self._longest = max(map(len, markers), default=0)

    def cut(self, render: Callable[..., str], inputs: Sequence[Any]) -> list[tuple[str, bool]]:
        """Renders a prompt as pieces, each with whether its markers are mere text.

        The inputs' markers pass through the template disguised as random words. The prompt is cut only around the
        stretches that hold one, so everything else is encoded exactly as usual.
        """
        word = f"x{secrets.token_hex(12)}x"
        hidden: dict[str, int] = {}

        def disguise(marker: str) -> str:
            return f"{word}{hidden.setdefault(marker, len(hidden))}x"

        parts = self.pattern.split(render(*_map_strings(inputs, lambda text: self._hide(text, disguise))))
        originals = list(hidden)
        pieces, start = [], 0
        for index in range(0, len(parts), 2):
            if word in parts[index]:
                typed = re.sub(rf"{word}(\d+)x", lambda match: originals[int(match[1])], parts[index])
                pieces += [("".join(parts[start:index]), False), (typed, True)]
                start = index + 1
        pieces.append(("".join(parts[start:]), False))
        prompt = "".join(piece for piece, _ in pieces)
        # What looked like the beginning of a marker may have been none.
        return [(prompt, False)] if self.pattern.findall(prompt) == parts[1::2] else pieces

    def _hide(self, text: str, disguise: Callable[[str], str]) -> str:
        text = self.pattern.sub(lambda match: disguise(match[0]), text)
        # A marker may also be put together from two strings that the template trims and joins.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._beginnings:
                return text[:start] + disguise(text[start:end]) + text[end:]
        return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if isinstance(value, Markup) else change(value)
    value = as_data(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
