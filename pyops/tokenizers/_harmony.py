"""The `harmony` mode, for GPT-OSS: the checkpoint's own tokenizer and template."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._chat import check_messages, choose_messages, function_of, reasoning_of, with_parsed_arguments
from ._harmony_parser import marker_ids
from ._hf import HfTokenizer
from ._protocol import Message, Tool
from ._source import StrPath


class HarmonyTokenizer(HfTokenizer):
    """Also takes messages as OpenAI clients send them, which GPT-OSS's template would misread."""

    @classmethod
    def from_pretrained(cls, name: StrPath, /, *args: Any, **options: Any) -> HfTokenizer:
        tokenizer = super().from_pretrained(name, *args, **options)
        marker_ids(tokenizer)  # refuses another model's vocabulary
        return tokenizer

    def apply_chat_template(
        self,
        messages: Sequence[Message] | None = None,
        tools: Sequence[Tool] | None = None,
        *,
        conversation: Sequence[Message] | None = None,
        **options: Any,
    ) -> Any:
        messages = choose_messages(messages, conversation)
        check_messages(messages, ("system", "developer", "user", "assistant", "tool"))
        tools = list(map(_with_description, tools)) if tools else None
        return super().apply_chat_template(_one_call_at_a_time(list(map(_adapt, messages))), tools, **options)


def _with_description(tool: Any) -> Any:
    """A description is optional, but the template fails without one."""
    if callable(tool):  # transformers reads its docstring
        return tool
    function = function_of(tool, "tool")
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def _adapt(message: Message) -> dict[str, Any]:
    # The template asks whether a key is there, not whether it holds anything, and JSON-encodes arguments itself.
    adapted = {key: value for key, value in with_parsed_arguments(message).items() if value not in (None, [])}
    content = adapted.setdefault("content", "")
    if isinstance(content, list) and message["role"] != "tool":
        adapted["content"] = "".join(map(_text_of, content))
    if reasoning := reasoning_of(message):
        adapted.setdefault("thinking", reasoning)
    return adapted


def _text_of(block: object) -> str:
    if not isinstance(block, Mapping) or not isinstance(text := block.get("text"), str):
        raise ValueError(f"GPT-OSS reads only text, got the content block {block!r}")
    return text


def _one_call_at_a_time(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Follows each parallel call with its result. The template writes only a message's first call."""
    ordered: list[dict[str, Any]] = []
    index = 0
    while index < len(messages):
        message, calls = messages[index], messages[index].get("tool_calls", ())
        index += 1
        if len(calls) < 2:
            ordered.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        ids = [call.get("id") for call in calls]
        by_id = all(result.get("tool_call_id") in ids for result in results) and len(set(ids) - {None}) == len(ids)
        for number, call in enumerate(calls):
            ordered.append({**(message if number == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]})
            if by_id:
                ordered += (result for result in results if result["tool_call_id"] == ids[number])
            else:
                ordered += results[number : number + 1 if number + 1 < len(calls) else None]
    return ordered
