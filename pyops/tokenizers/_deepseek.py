"""What DeepSeek's V3.2 and V4 formats share: the vocabulary, the call, tool schemas and tool calls."""

# ruff: noqa: RUF001 (the markers' bars are full-width)

import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from transformers import TokenizersBackend

from ._chat import (
    REASONING_FIELDS,
    check_fields,
    check_keywords,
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

# The roles of both formats, and their messages' fields.
FIELDS = {
    "system": ("tools", "response_format"),
    "developer": ("tools", "response_format"),
    "user": (),
    "assistant": (*REASONING_FIELDS, "tool_calls"),
    "tool": (),
}
# DeepSeek defines these for both formats, though each format gives some of them no effect.
_KEYWORDS = frozenset(
    {"tools", "thinking", "enable_thinking", "reasoning_effort", "drop_thinking"}
    | {"add_generation_prompt", "continue_final_message"}
)


class DeepseekTokenizer(HfTokenizer):
    """`tokenizer.json` as it stands, with a prompt built by rules and not by a template."""

    _FIELDS: ClassVar[Mapping[str, Collection[str]]]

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
        """The prompt, as a flat list of ids or as text. What cannot be written is refused by name."""
        messages = choose_messages(messages, conversation)
        check_messages(messages, self._FIELDS)
        check_fields(enumerate(messages), self._FIELDS)
        check_keywords(options | {"tools": tools}, _KEYWORDS, lenient=True)
        final_role = messages[-1]["role"] if messages else None
        if options.get("continue_final_message") and final_role != "assistant":
            raise ValueError(f"continue_final_message needs a final assistant message, got {final_role!r}")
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


def warn_if_shorter(kept: Sequence[object], given: Sequence[object]) -> None:
    if len(kept) < len(given):
        warnings.warn("in thinking mode, DeepSeek's format leaves out earlier developer messages", stacklevel=1)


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
