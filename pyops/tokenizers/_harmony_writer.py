"""Writing a conversation's turns in the harmony format."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ._chat import Markup, to_json
from ._harmony_chat import INSTRUCTING, THINKING_FIELDS, Turn
from ._harmony_parser import CHANNEL, CONSTRAIN, MESSAGE, START, HarmonyMessage


class _RecipientFirst(HarmonyMessage):
    """Spelled as the released template does. The model itself writes the recipient after the channel."""


@dataclass(frozen=True)
class Writer:
    """Turns to pieces of a prompt.

    Attributes:
        functions: The declared tools' names.
        builtin_tools: The namespaces that a call may address besides `python` and `browser`.
        add_generation_prompt: Whether a reply is to follow. If not, a last answer is written as the model would.
        continue_final_message: Whether the last message is left open; or the field of it that is.
    """

    functions: Collection[str] = ()
    builtin_tools: Collection[str] = ()
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False

    def write(self, turns: Sequence[Turn]) -> list[str]:
        messages = [message for turn in turns for message in self._messages(turn)]
        # Reasoning is dropped once it has led to an answer, unless that answer is the one to be learned or continued.
        kept_from = max((index for index, message in enumerate(messages) if _is_answer(message)), default=0)
        is_learned = not self.add_generation_prompt and bool(messages) and _is_answer(messages[-1])
        while is_learned and kept_from and _is_reasoning(messages[kept_from - 1]):
            kept_from -= 1
        messages = [item for index, item in enumerate(messages) if index >= kept_from or not _is_reasoning(item)]

        if self.continue_final_message:
            field = "content" if self.continue_final_message is True else self.continue_final_message
            if not messages or field not in ("content", *THINKING_FIELDS):
                raise ValueError(f"continue_final_message: there is no final turn with a {field!r} to continue")
            if field != "content" and "thinking" not in turns[-1].message:
                raise ValueError(f"continue_final_message: the final message has no {field!r} to continue")
            while field != "content" and not _is_reasoning(messages[-1]):
                messages.pop()
        pieces = [piece for message in messages for piece in _pieces(message)]
        if self.continue_final_message:
            return pieces[:-1]
        return [*pieces[:-1], Markup("<|return|>")] if is_learned else pieces

    def _messages(self, turn: Turn) -> Iterator[HarmonyMessage]:
        fields = turn.message
        role, content = fields["role"], fields.get("content", "")
        if role == "tool":
            yield self._result(turn)
            return
        if not isinstance(content, str):
            raise ValueError(f"message {turn.index}: content must be a string or a list, got {type(content).__name__}")
        message = HarmonyMessage(role, content=content, name=fields.get("name"))
        if role == "user":
            yield message
        elif role in INSTRUCTING and content:
            yield replace(message, role="developer", content=f"# Instructions\n\n{content}")
        elif role == "assistant":
            if fields.get("thinking") or ("thinking" in fields and "tool_calls" not in fields):
                yield replace(message, channel="analysis", content=fields["thinking"])
            if "tool_calls" in fields:
                if content:
                    yield replace(message, channel="commentary")
                yield self._call(turn)
            elif "content" in fields:
                channel = fields.get("channel", "final")
                yield replace(message, channel=channel, content_type=fields.get("content_type"))

    def _call(self, turn: Turn) -> HarmonyMessage:
        fields, function = turn.message, turn.tool_call["function"]
        recipient = fields.get("recipient") or self._address(function["name"])
        arguments = function.get("arguments")
        content_type = fields.get("content_type") or function.get("content_type")
        if "recipient" not in fields and recipient.startswith("functions."):
            content_type = content_type or "json"
            with contextlib.suppress(TypeError, ValueError):  # what is not JSON stays as the model wrote it
                arguments = to_json(json.loads(arguments))
        content = arguments if isinstance(arguments, str) else to_json(arguments or {})
        channel = fields.get("channel") or _channel_for(recipient)
        kind = HarmonyMessage if "recipient" in fields and content_type != "json" else _RecipientFirst
        return kind("assistant", channel, recipient, content_type, content, fields.get("name"))

    def _result(self, turn: Turn) -> HarmonyMessage:
        fields, content = turn.message, turn.message["content"]
        call = self._call(turn.call) if turn.call else None
        name = str(call.recipient) if call else self._address(fields["name"])
        return _RecipientFirst(
            "tool",
            fields.get("channel") or (call.channel if call else _channel_for(name)),
            fields.get("recipient", "assistant"),
            fields.get("content_type"),
            content if isinstance(content, str) else to_json(content),
            name,
        )

    def _address(self, name: str) -> str:
        is_address = name == "python" or name.startswith(("browser.", "functions."))
        is_address |= name.partition(".")[0] in self.builtin_tools
        return name if is_address and name not in self.functions else f"functions.{name}"


def _channel_for(tool: str) -> str:
    return "commentary" if tool.startswith("functions.") else "analysis"


def _is_answer(message: HarmonyMessage) -> bool:
    return (message.role, message.channel, message.recipient) == ("assistant", "final", None)


def _is_reasoning(message: HarmonyMessage) -> bool:
    return (message.role, message.channel, message.recipient) == ("assistant", "analysis", None)


def _pieces(message: HarmonyMessage) -> Iterator[str]:
    for field, word in (("name", message.name), ("tool's name", message.recipient), ("channel", message.channel)):
        if re.search(r"\s", word or ""):
            raise ValueError(f"the {field} {word!r} has white space, which would end it in a harmony header")
    author = ":".join(filter(None, ("" if message.role == "tool" else message.role, message.name)))
    address = [f" to={message.recipient}"] if message.recipient else []
    channel = [Markup(CHANNEL), message.channel] if message.channel else []
    yield from (Markup(START), author)
    yield from address + channel if isinstance(message, _RecipientFirst) else channel + address
    if kind := message.content_type:
        yield from (Markup(f" {CONSTRAIN}" if kind.startswith(CONSTRAIN) else " "), kind.removeprefix(CONSTRAIN))
    is_call = message.role == "assistant" and message.recipient
    yield from (Markup(MESSAGE), message.content, Markup("<|call|>" if is_call else "<|end|>"))
