"""What DeepSeek's V3.2 and V4 formats share: the vocabulary, the call, tool schemas and tool calls."""

# ruff: noqa: RUF001 (the markers' bars are full-width)

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from transformers import TokenizersBackend

from ._chat import (
    check_fixed_format,
    check_messages,
    choose_messages,
    finish_prompt,
    function_of,
    with_parsed_arguments,
)
from ._deepseek_texts import CLOSE, DSML, OPEN, RESPONSE_FORMAT
from ._hf import HfTokenizer
from ._protocol import Message, Tool
from ._source import Source


class DeepseekTokenizer(HfTokenizer):
    """`tokenizer.json` as it stands, with a prompt built by rules and not by a template."""

    _ROLES: ClassVar[tuple[str, ...]]

    @classmethod
    def _class_for(cls, source: Source) -> Any:
        if "tokenizer.json" not in source.files:
            raise FileNotFoundError(f"{source.name} has no tokenizer.json")
        return TokenizersBackend

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None, options: Mapping[str, Any]) -> str:
        raise NotImplementedError

    def apply_chat_template(
        self,
        messages: Sequence[Message] | None = None,
        tools: Sequence[Tool] | None = None,
        *,
        conversation: Sequence[Message] | None = None,
        tokenize: bool = True,
        **options: Any,
    ) -> str | list[int]:
        """The prompt, as a flat list of ids or as text. As DeepSeek specifies, unknown keywords are ignored."""
        messages = choose_messages(messages, conversation)
        check_messages(messages, self._ROLES)
        check_fixed_format(messages, options)
        return finish_prompt(
            self,
            lambda messages, tools: self._render(messages, tools, options),
            ([with_parsed_arguments(message) for message in messages], tools),
            markers=self._markers,
            tokenize=tokenize,
            options=options,
        )

    def _has_chat_format(self) -> bool:
        return True

    def _marker_ids(self) -> dict[int, str]:
        # A checkpoint need not flag its markers as special, since replies must keep some of them.
        added = self.get_added_vocab().items()
        return super()._marker_ids() | {index: text for text, index in added if "｜" in text or text in (OPEN, CLOSE)}


def extras(message: Message, preamble: str) -> str:
    """The tools and the response format of a system or developer message."""
    text = ""
    if tools := message.get("tools"):
        schemas = "\n".join(_json(function_of(tool, "tool")) for tool in tools)
        text += "\n\n" + preamble.replace("@SCHEMAS@", schemas)
    if response_format := message.get("response_format"):
        text += "\n\n" + RESPONSE_FORMAT + _json(response_format)
    return text


def calls(message: Message, tag: str) -> str:
    """An assistant message's tool calls, whose arguments have been parsed."""
    invocations = [_invocation(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n\n" + _element(tag, "", invocations) if invocations else ""


def _invocation(function: Mapping[str, Any]) -> str:
    parameters = []
    for key, value in function["arguments"].items():
        flag, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
        parameters.append(f'<{DSML}parameter name="{key}" string="{flag}">{text}</{DSML}parameter>')
    return _element("invoke", f' name="{function["name"]}"', parameters)


def _element(tag: str, attributes: str, children: list[str]) -> str:
    return f"<{DSML}{tag}{attributes}>\n" + "\n".join(children) + f"\n</{DSML}{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
