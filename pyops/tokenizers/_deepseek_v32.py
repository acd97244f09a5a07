"""The `deepseek_v32` mode."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._chat import reasoning_of
from ._deepseek import FIELDS, DeepseekTokenizer, calls, content_of, extras, last_user, warn_if_shorter
from ._deepseek_texts import ASSISTANT, BOS, CLOSE, EOS, OPEN, USER, V32_TOOLS
from ._protocol import Message, Tool


class DeepseekV32Tokenizer(DeepseekTokenizer):
    """Takes `thinking` or `enable_thinking` (off), `add_generation_prompt` (on) and `continue_final_message`."""

    _FIELDS = FIELDS | {"assistant": (*FIELDS["assistant"], "prefix")}

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None, options: Mapping[str, Any]) -> str:
        thinking = bool(options.get("thinking") or options.get("enable_thinking"))
        unfinished = bool(options.get("continue_final_message"))
        opens_reply = bool(options.get("add_generation_prompt", True)) and not unfinished

        if tools:
            messages = [{"role": "system", "tools": tools}, *messages]
        if thinking and messages and messages[-1]["role"] == "user":
            given, messages = messages, [message for message in messages if message["role"] != "developer"]
            warn_if_shorter(messages, given)
        kept_from = last_user(message["role"] for message in messages)

        parts = [BOS]
        caller, num_calls = 0, 0  # the latest assistant message
        for index, message in enumerate(messages):
            role, content = message["role"], content_of(message)
            is_final = index == len(messages) - 1
            thinks = thinking and index >= kept_from
            reply = OPEN if thinks else CLOSE
            if role == "system":
                parts += content, extras(message, V32_TOOLS)
            elif role == "assistant":
                caller, num_calls = index, len(message.get("tool_calls") or ())
                parts.append(_assistant(message, content, thinks=thinks, unfinished=unfinished and is_final))
                if is_final and opens_reply:
                    parts += ASSISTANT, reply
            elif role == "tool":
                parts.append(_result(content, index - caller, num_calls, reply))
            else:
                parts += USER, content if role == "user" else _developer(message, content)
                if opens_reply or not is_final:
                    parts += ASSISTANT, reply
        return "".join(parts)


def _developer(message: Message, content: str) -> str:
    if not content:
        raise ValueError("a developer message's content must not be empty")
    return f"{extras(message, V32_TOOLS)}\n\n# The user's message is: {content}"


def _assistant(message: Message, content: str, *, thinks: bool, unfinished: bool) -> str:
    reasoning, tool_calls = reasoning_of(message), calls(message, "function_calls")
    if thinks and not reasoning and not tool_calls:
        raise ValueError("in thinking mode, an assistant message after the last user one needs reasoning or tool calls")
    if message.get("prefix") and not tool_calls:
        return content
    answer = content + tool_calls
    thought = reasoning + ("" if unfinished and not answer else CLOSE) if thinks else ""
    return thought + answer + ("" if unfinished else EOS)


def _result(content: str, number: int, num_calls: int, reply: str) -> str:
    """The result of call `number`, counted from 1."""
    if not 1 <= number <= num_calls:
        raise ValueError(f"a tool message answers no call: the assistant message before it, if any, makes {num_calls}")
    opening = "\n\n<function_results>" if number == 1 else ""
    closing = f"\n</function_results>\n\n{reply}" if number == num_calls else ""
    return f"{opening}\n<result>{content}</result>{closing}"
