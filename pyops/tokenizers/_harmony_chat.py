"""Reading a conversation for GPT-OSS, be its messages an OpenAI client's or `HarmonyParser`'s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._chat import REASONING_FIELDS, as_data, check_messages, function_of, is_empty, name_of, with_parsed_arguments
from ._protocol import Message

INSTRUCTING = ("system", "developer")
THINKING_FIELDS = ("thinking", *REASONING_FIELDS)
_HEADER_FIELDS = ("name", "channel", "recipient", "content_type")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")
_MEDIA_BLOCKS = ("image", "image_url", "input_image", "audio", "input_audio", "video_url", "file", "input_file")
# What each role's messages may have besides their content.
FIELDS = dict.fromkeys((*INSTRUCTING, "user"), ("name",)) | {
    "assistant": (*_HEADER_FIELDS, *THINKING_FIELDS, "tool_calls"),
    "tool": _HEADER_FIELDS,
}


@dataclass(eq=False)
class Turn:
    """A message with at most one call, whose reasoning is under `thinking` and whose empty fields are gone."""

    index: int  # in the caller's list
    message: dict[str, Any]
    call: "Turn | None" = None  # what a tool's result answers

    @property
    def tool_call(self) -> Mapping[str, Any]:
        call: Mapping[str, Any] = self.message["tool_calls"][0]
        return call


def read_turns(messages: Sequence[Any]) -> list[Turn]:
    """The model stops at each call, so parallel calls become one turn each, followed by its result."""
    if not messages:
        raise ValueError("a conversation needs at least one message")
    messages = list(map(as_data, messages))
    check_messages(messages, (*FIELDS, "function"))
    groups: list[list[Turn]] = []
    calls: list[Turn] = []
    waiting: list[Turn] = []  # the latest run of calls, less those that have a result
    places: dict[Turn | None, list[Turn]] = {}  # the groups of the message that the results directly follow
    for index, message in enumerate(messages):
        try:
            turn = Turn(index, _tidy(message))
            if turn.message["role"] == "tool":
                turn.call = _call_of(turn.message, waiting, calls)
        except ValueError as error:
            raise ValueError(f"message {index}: {error}") from None
        if turn.message["role"] == "tool":
            waiting = [call for call in waiting if call is not turn.call]
            if turn.call in places:
                places[turn.call].append(turn)
                continue
        turns = _one_call_each(turn)
        if "tool_calls" in turn.message:
            waiting = [*waiting, *turns] if calls and groups[-1][-1] is calls[-1] else turns
            calls += turns
        places = {turn: [turn] for turn in turns}
        groups += places.values()
    return [turn for group in groups for turn in group]


def _tidy(message: Message) -> dict[str, Any]:
    # Templates ask whether a key is there, not whether it holds anything.
    fields = {key: value for key, value in message.items() if value is not None}
    for key in (*_HEADER_FIELDS, *REASONING_FIELDS, "refusal", "tool_calls", "function_call"):
        if is_empty(fields.get(key)):
            fields.pop(key, None)
    for key in (*_HEADER_FIELDS, *THINKING_FIELDS, "refusal"):
        if not isinstance(fields.get(key, ""), str):
            raise ValueError(f"{key} must be a string, got {type(fields[key]).__name__}")
    if fields["role"] == "function":
        fields["role"] = "tool"
    content = fields.get("content")
    if isinstance(content, list | tuple) and (fields["role"] != "tool" or any(map(_is_block, content))):
        fields["content"] = "".join(map(_text_of, content))
    if fields["role"] != "assistant":
        if "tool_calls" in fields:
            raise ValueError(f"only the assistant makes tool_calls, not the {fields['role']}")
        return {"content": ""} | fields

    if refusal := fields.pop("refusal", None):
        fields["content"] = f"{fields.get('content', '')}{refusal}"
    calls = list(map(as_data, fields.get("tool_calls", ())))
    if "function_call" in fields:
        calls.append({"type": "function", "function": fields.pop("function_call")})
    if recipient := fields.get("recipient"):
        function = {"name": recipient.removeprefix("functions."), "arguments": fields.pop("content", "")}
        calls.append({"type": "function", "function": function})
    for call in calls:
        name_of(function_of(call, "tool call"), "tool call")
    if calls:
        fields["tool_calls"] = calls

    thoughts = {fields[key] for key in THINKING_FIELDS if fields.get(key)}
    if fields.get("channel") == "analysis" and not recipient:
        thoughts.add(fields.pop("content", ""))
    if len(thoughts) > 1:
        raise ValueError(f"its reasoning is given twice, differently: keep one of {', '.join(THINKING_FIELDS)}")
    return fields | {"thinking": thoughts.pop()} if thoughts else {"content": ""} | fields


def _is_block(item: Any) -> bool:
    """A tool may return any list, even of records that have a `type` and a `text` among their fields."""
    keys = {key for key, value in item.items() if value is not None} if isinstance(item, Mapping) else set()
    if "type" in keys and item["type"] in _MEDIA_BLOCKS:
        return not keys.isdisjoint(("data", *_MEDIA_BLOCKS))
    return keys - {"annotations", "cache_control"} == {"type", "text"} and item["type"] in _TEXT_BLOCKS


def _text_of(block: object) -> str:
    fields = block if isinstance(block, Mapping) else {}
    if fields.get("type", "text") in _TEXT_BLOCKS and isinstance(
        text := fields.get("text", fields.get("refusal")), str
    ):
        return text
    raise ValueError(f"GPT-OSS reads only text, got the content block {block!r:.200}")


def _one_call_each(turn: Turn) -> list[Turn]:
    if "tool_calls" not in turn.message:
        return [turn]
    speaker: dict[str, Any] = {key: turn.message[key] for key in ("role", "name") if key in turn.message}
    return [
        Turn(turn.index, {**(speaker if number else turn.message), "tool_calls": [call]})
        for number, call in enumerate(turn.message["tool_calls"])
    ]


def _call_of(result: Message, waiting: list[Turn], calls: list[Turn]) -> Turn | None:
    """By id, else by name, else by position. A result that names its tool can do without a call."""
    candidates = [*waiting, *reversed(calls)]
    if (wanted := result.get("tool_call_id")) and candidates and candidates[0].tool_call.get("id"):
        call = next((call for call in candidates if call.tool_call.get("id") == wanted), None)
    elif name := result.get("name"):
        names = (name, name.removeprefix("functions."))
        call = next((call for call in candidates if call.tool_call["function"]["name"] in names), None)
    else:
        call = next(iter(candidates), None)
    if call is None and not result.get("name"):
        raise ValueError(f"this tool result has no name, and answers no call (its tool_call_id is {wanted!r})")
    return call


def for_template(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """Messages as templates take them: arguments are a dict, and reasoning or a preamble is part of what follows."""
    messages: list[dict[str, Any]] = []
    is_open = False
    for turn in turns:
        message = {"content": ""} | with_parsed_arguments(turn.message)
        is_assistants = message["role"] == "assistant"
        if is_open and is_assistants:
            earlier = messages.pop()
            for key in earlier.keys() & {"thinking", "content"}:
                message[key] = "\n\n".join(filter(None, (earlier[key], message.get(key))))
        messages.append(message)
        is_open = is_assistants and message.get("channel", "final") != "final" and "tool_calls" not in message
    return messages
