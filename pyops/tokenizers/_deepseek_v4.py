"""The `deepseek_v4` mode."""

# ruff: noqa: RUF001 (the markers' bars are full-width)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._chat import reasoning_of
from ._deepseek import FIELDS, DeepseekTokenizer, calls, content_of, extras, last_user, warn_if_shorter
from ._deepseek_texts import ASSISTANT, BOS, CLOSE, EOS, IMAGE, OPEN, REMINDER, USER, V4_EFFORTS, V4_TOOLS
from ._protocol import Message, Tool

_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


@dataclass
class _Turn:
    """One message, or a run of user and tool messages."""

    role: str
    message: Message  # the one that began the turn
    task: str | None
    parts: list[str] = field(default_factory=list)
    call_positions: dict[int, int] = field(default_factory=dict)  # for each part that is a result, that of its call

    def text(self) -> str:
        """The parts, with results trading places to come in the order of their calls."""
        in_order = iter(sorted(self.call_positions, key=self.call_positions.__getitem__))
        return "\n\n".join(
            self.parts[next(in_order) if i in self.call_positions else i] for i in range(len(self.parts))
        )


class DeepseekV4Tokenizer(DeepseekTokenizer):
    """Takes `thinking` or `enable_thinking` (on), `reasoning_effort` and `drop_thinking` (on)."""

    _FIELDS = {role: (*fields, "task") for role, fields in FIELDS.items()} | {
        "assistant": (*FIELDS["assistant"], "task", "wo_eos"),
        "tool": (),
        "latest_reminder": ("task",),
    }

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None, options: Mapping[str, Any]) -> str:
        switches = [options[name] for name in ("thinking", "enable_thinking") if name in options]
        effort = options.get("reasoning_effort")
        thinking = (any(switches) or not switches) and effort != "none"

        if options.get("continue_final_message"):
            messages = [*messages[:-1], {**messages[-1], "wo_eos": True}]
        turns = _turns(_with_tools(messages, tools))
        if not turns:
            return BOS
        has_tools = any(turn.role in ("system", "developer") and turn.message.get("tools") for turn in turns)
        keeps_reasoning = has_tools or not options.get("drop_thinking", True)
        if thinking and not keeps_reasoning:
            last = last_user(turn.role for turn in turns)
            given, turns = turns, [turn for i, turn in enumerate(turns) if turn.role != "developer" or i == last]
            warn_if_shorter(turns, given)
        kept_from = 0 if keeps_reasoning else last_user(turn.role for turn in turns)

        parts = [BOS, V4_EFFORTS.get(str(effort), V4_EFFORTS["high"]) if thinking else ""]
        for index, turn in enumerate(turns):
            thinks = thinking and index >= kept_from
            follows_task = index > 0 and turns[index - 1].task is not None
            next_role = turns[index + 1].role if index + 1 < len(turns) else None
            parts.append(_body(turn, with_thought=thinks and not follows_task))
            parts.append(_tail(turn, next_role, thinking=thinking, thinks=thinks))
        return "".join(parts)


def _with_tools(messages: Sequence[Message], tools: Sequence[Tool] | None) -> Sequence[Message]:
    if not tools:
        return messages
    for index, message in enumerate(messages):
        if message["role"] == "system":
            if message.get("tools") and list(message["tools"]) != list(tools):
                raise ValueError(f"message {index}: the tools argument would replace this message's own tools")
            return [*messages[:index], {**message, "tools": tools}, *messages[index + 1 :]]
    return [{"role": "system", "tools": tools}, *messages]


def _turns(messages: Sequence[Message]) -> list[_Turn]:
    turns: list[_Turn] = []
    call_ids: list[object] = []
    for message in messages:
        role, content = message["role"], _content(message)
        in_user_turn = bool(turns) and turns[-1].role == "user"
        if role == "tool":
            if not in_user_turn:
                turns.append(_Turn("user", message, None))
            call_id = message.get("tool_call_id")
            position = call_ids.index(call_id) if call_id and call_id in call_ids else 0
            turns[-1].call_positions[len(turns[-1].parts)] = position
            content = f"<tool_result>{content}</tool_result>"
        elif not (role == "user" and in_user_turn and turns[-1].task is None):
            turns.append(_Turn(role, message, message.get("task") or None))
        turns[-1].parts.append(content)
        if role == "assistant" and message.get("tool_calls"):
            call_ids = [call.get("id") for call in message["tool_calls"]]
    return turns


def _content(message: Message) -> str:
    if isinstance(content := message.get("content"), list | tuple):
        return "\n\n".join(_block(block, message["role"]) for block in content)
    return content_of({"content": "", **message}, "a string or a list")


def _block(block: object, role: str) -> str:
    if not isinstance(block, Mapping):
        raise ValueError(f"a content block must be a dict with a type, got {block!r}")
    kind = block.get("type")
    if kind == "text":
        if not isinstance(text := block.get("text"), str):
            raise ValueError(f"a text block's text must be a string, got {text!r}")
        return text
    if role == "tool":
        return f"[Unsupported {kind}]"
    if kind not in ("image", "image_url"):
        raise ValueError(f"a {role} message has a block of type {kind!r}; expected text, image or image_url")
    return IMAGE


def _body(turn: _Turn, *, with_thought: bool) -> str:
    text, message = turn.text(), turn.message
    match turn.role:
        case "system":
            return text + extras(message, V4_TOOLS)
        case "developer":
            if not text:
                raise ValueError("a developer message's content must not be empty")
            return USER + text + extras(message, V4_TOOLS)
        case "user":
            return USER + text
        case "latest_reminder":
            return REMINDER + text
    thought = reasoning_of(message) + CLOSE if with_thought else ""
    return thought + text + calls(message, "tool_calls") + ("" if message.get("wo_eos") else EOS)


def _tail(turn: _Turn, next_role: str | None, *, thinking: bool, thinks: bool) -> str:
    """What hands the word to the assistant."""
    if next_role not in (None, "assistant", "latest_reminder"):
        return ""
    if turn.task is not None:
        if turn.task not in _TASKS:
            raise ValueError(f"task must be one of {', '.join(_TASKS)}, got {turn.task!r}")
        opening = ASSISTANT + (OPEN if thinking else CLOSE) if turn.task == "action" else ""
        return f"{opening}<｜{turn.task}｜>"
    if turn.role in ("user", "developer") or (turn.role == "system" and next_role != "latest_reminder"):
        return ASSISTANT + (OPEN if thinks else CLOSE)
    return ""
