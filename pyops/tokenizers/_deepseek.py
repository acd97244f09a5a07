"""What DeepSeek's V3.2 and V4 formats share: the vocabulary, the call, tool schemas and tool calls."""

# ruff: noqa: RUF001 (the markers' bars are full-width)

import functools
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from transformers import TokenizersBackend

from ._chat import (
    REASONING_FIELDS,
    check_fields,
    check_keywords,
    check_messages,
    finish_prompt,
    function_of,
    to_json,
    with_parsed_arguments,
)
from ._deepseek_texts import CLOSE, DSML, OPEN, RESPONSE_FORMAT
from ._hf import HfTokenizer
from ._protocol import Message, Tool
from ._source import Source

# The roles of both formats, and their messages' fields.
FIELDS = {
    "system": ("tools", "response_format"),
    "developer": ("tools", "response_format"),
    "user": (),
    "assistant": (*REASONING_FIELDS, "tool_calls"),
    "tool": (),
}
# DeepSeek defines these for both formats, though each format gives some of them no effect.
_KEYWORDS = ("tools", "thinking", "enable_thinking", "reasoning_effort", "drop_thinking")


class DeepseekTokenizer(HfTokenizer):
    """`tokenizer.json` as it stands, with a prompt built by rules and not by a template."""

    _FIELDS: ClassVar[Mapping[str, Collection[str]]]
    # A checkpoint need not flag its markers as special, since replies must keep some of them.
    _OWN_MARKERS = re.compile(f"｜|^({OPEN}|{CLOSE})$")

    @classmethod
    def _class_for(cls, source: Source) -> Any:
        if "tokenizer.json" not in source.files:
            raise FileNotFoundError(f"{source.name} has no tokenizer.json")
        return TokenizersBackend

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None, options: Mapping[str, Any]) -> str:
        raise NotImplementedError

    def _chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None, tokenize: bool, **options: Any) -> Any:
        check_messages(messages, self._FIELDS)
        check_fields(enumerate(messages), self._FIELDS)
        check_keywords(options | {"tools": tools}, _KEYWORDS, lenient=True)
        final_role = messages[-1]["role"] if messages else None
        if options.get("continue_final_message") and final_role != "assistant":
            raise ValueError(f"continue_final_message needs a final assistant message, got {final_role!r}")
        inputs = (list(map(with_parsed_arguments, messages)), tools)
        return finish_prompt(self, functools.partial(self._render, options=options), inputs, tokenize, options)


def content_of(message: Message, kinds: str = "a string") -> str:
    role, content = message["role"], message.get("content")
    if content is None and role in ("system", "assistant"):
        return ""
    if not isinstance(content, str):
        raise ValueError(f"a {role} message's content must be {kinds}, got {type(content).__name__}")
    return content


def last_user(roles: Iterable[str]) -> int:
    """The place from which reasoning is kept; -1 if no user or developer speaks."""
    return max((index for index, role in enumerate(roles) if role in ("user", "developer")), default=-1)


def warn_if_shorter(kept: Sequence[object], given: Sequence[object]) -> None:
    if len(kept) < len(given):
        warnings.warn("in thinking mode, DeepSeek's format leaves out earlier developer messages", stacklevel=1)


def extras(message: Message, preamble: str) -> str:
    """The tools and the response format of a system or developer message."""
    text = ""
    if tools := message.get("tools"):
        schemas = "\n".join(to_json(function_of(tool, "tool")) for tool in tools)
        text += "\n\n" + preamble.replace("@SCHEMAS@", schemas)
    if response_format := message.get("response_format"):
        text += "\n\n" + RESPONSE_FORMAT + to_json(response_format)
    return text


def calls(message: Message, tag: str) -> str:
    """An assistant message's tool calls, whose arguments have been parsed."""
    invocations = [_invocation(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n\n" + _element(tag, "", invocations) if invocations else ""


def _invocation(function: Mapping[str, Any]) -> str:
    parameters = []
    for key, value in function["arguments"].items():
        flag, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
        parameters.append(f'<{DSML}parameter name="{key}" string="{flag}">{text}</{DSML}parameter>')
    return _element("invoke", f' name="{function["name"]}"', parameters)


def _element(tag: str, attributes: str, children: list[str]) -> str:
    return f"<{DSML}{tag}{attributes}>\n" + "\n".join(children) + f"\n</{DSML}{tag}>"
