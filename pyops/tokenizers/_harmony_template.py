"""What a GPT-OSS checkpoint's template is trusted with.

The released template drops or mangles much of what clients send, so it writes only what surrounds the turns: the
system message, the first instructions and the opening of the reply. It is given a sample conversation, whose text is
then exchanged for the real one's, written by the format's rules. A template that writes the sample in any other way is
a fine-tune's own, and is given the real conversation.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ._chat import check_fields, check_keywords, unknown_fields, variables_of
from ._harmony_chat import FIELDS, INSTRUCTING, Turn, for_template, read_turns
from ._harmony_tools import declare
from ._harmony_writer import Writer
from ._protocol import Message, Tool

# The spaces show whether a template trims.
_PROPERTIES = {
    "port": {"type": "string", "description": " Where. ", "enum": ["Brest", "Cádiz"], "default": "Brest"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "exact": {"type": "boolean", "default": False},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["days"]}
_FUNCTION = {"name": "tide", "description": " High water. ", "parameters": _PARAMETERS}
_CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": {"days": [1]}}}
_EXCHANGE: list[Message] = [
    {"role": "user", "content": " When? "},
    {"role": "assistant", "content": "", "thinking": " Look. ", "tool_calls": [_CALL]},
    {"role": "tool", "content": {"hour": 6}, "tool_call_id": "1"},
    {"role": "assistant", "content": " At six. ", "thinking": " Found. "},
]
_LATE_INSTRUCTIONS: Message = {"role": "system", "content": "The released template leaves this out."}

_CHOICES = {"reasoning_effort": ("low", "medium", "high"), "builtin_tools": ("browser", "python")}
_ALWAYS_SO = dict.fromkeys(("thinking", "enable_thinking", "drop_thinking", "clear_thinking"), True)
# The fields that every GPT-OSS template reads, or that `for_template` turns into such. The released one ignores `name`.
_COMMON_FIELDS = {role: set(fields) - {"name"} for role, fields in FIELDS.items()}


class Template:
    """A template with one call's tools and keywords. `apply` is the `hf` mode's way to render it."""

    def __init__(
        self, apply: Callable[..., Any], source: str, tools: Sequence[Tool] | None, variables: Mapping[str, Any]
    ) -> None:
        self.apply, self.source, self.tools, self.variables = apply, source, tools, variables
        self._opens_reply = bool(variables.get("add_generation_prompt"))
        self._continues = variables.get("continue_final_message", False)
        self._frames: dict[str, tuple[str, ...]] = {}
        if self._opens_reply and self._continues:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be set")
        check_keywords({**variables, "tools": tools}, variables_of(source), **_ALWAYS_SO)

    def is_a_fine_tunes(self, turns: Sequence[Turn]) -> bool:
        """Whether it has its own way with turns or tools, or with a field of these turns."""
        if "endgeneration" in self.source or not self._frame(_opening(turns), self.variables):
            return True
        return any(self._reads(turns, field) for field in _rare_fields(turns))

    def inputs(self, turns: Sequence[Turn]) -> tuple[Any, ...]:
        """The arguments of `render`. Refuses what would not reach the prompt."""
        self._check_choices()
        check_fields(((turn.index, turn.message) for turn in turns), FIELDS)
        opening = _opening(turns)
        functions = [tool["function"] for tool in self.tools or ()]
        names, builtin_tools = [function["name"] for function in functions], self.variables.get("builtin_tools", ())
        writer = Writer(names, builtin_tools, self._opens_reply, self._continues)
        return opening, "".join(map(declare, functions)), writer.write(turns[len(opening) :]), self.variables

    def render(self, opening: list[Message], declarations: str, pieces: list[str], variables: Mapping[str, Any]) -> str:
        start, middle, end = self._frame(opening, variables)
        return "".join([start, declarations, middle, *pieces, "" if self._continues else end])

    def own_input(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """The messages for a fine-tune's template. Refuses what makes no difference to its prompt."""
        messages = for_template(turns)
        if not (prompt := self._prompt(turns)):
            self._check_choices()  # a likely cause, which the template's own error would not name
            return messages
        for turn in turns:
            is_instruction = (role := turn.message["role"]) in INSTRUCTING and turn.message["content"]
            if is_instruction and self._prompt([other for other in turns if other is not turn]) == prompt:
                raise ValueError(f"message {turn.index}: the chat template leaves out this {role} message")
        for field, index in _rare_fields(turns).items():
            if not self._reads(turns, field):
                raise ValueError(f"message {index}: the chat template leaves out its {field!r}")
        return messages

    def _reads(self, turns: Sequence[Turn], field: str) -> bool:
        without = [replace(turn, message=dict(turn.message)) for turn in turns]
        for turn in without:
            if field in _rare_fields([turn]):
                del turn.message[field]
        return self._prompt(without) != self._prompt(turns)

    def _prompt(self, turns: Sequence[Turn]) -> str:
        try:
            return self._run(for_template(turns), self.tools, self.variables)
        except ValueError:  # arguments that are not JSON
            return ""

    def _frame(self, opening: list[Message], variables: Mapping[str, Any]) -> tuple[str, ...]:
        """The text before the tools' declarations, between them and the turns, and after; empty if unknown."""
        if (key := repr((opening, variables))) not in self._frames:  # which differ once typed markers are disguised
            messages, turns = _sample(self._opens_reply)
            tools = [{"type": "function", "function": _FUNCTION}] if self.tools else None
            head, has_turns, end = self._run([*opening, *messages], tools, variables).rpartition(turns)
            start, has_tools, middle = head.rpartition(declare(_FUNCTION)) if tools else (head, True, "")
            self._frames[key] = (start, middle, end) if has_turns and has_tools else ()
        return self._frames[key]

    def _run(self, messages: Any, tools: Any, variables: Mapping[str, Any]) -> str:
        """The template's text; empty if it cannot take these messages."""
        options = {**variables, "chat_template": self.source, "continue_final_message": False}
        try:
            return str(self.apply(messages, tools, tokenize=False, **options))
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _check_choices(self) -> None:
        """A fine-tune's template may name further ones."""
        given = {"reasoning_effort": [self.variables.get("reasoning_effort", "medium")]}
        given["builtin_tools"] = self.variables.get("builtin_tools", ())
        for name, choices in _CHOICES.items():
            for value in given[name]:
                if value not in choices and not re.search(rf"""["']{re.escape(str(value))}["']""", self.source):
                    kind = "a list from" if name == "builtin_tools" else "one of"
                    raise ValueError(f"{name} must be {kind} {', '.join(choices)}, got {self.variables[name]!r}")


@functools.cache
def _sample(opens_reply: bool) -> tuple[list[Message], str]:
    """The sample's messages, and the text that the format's rules give for those that the released template keeps."""
    later = [*_EXCHANGE[:-1], _EXCHANGE[0] if opens_reply else _EXCHANGE[-1]]
    text = "".join(Writer(add_generation_prompt=opens_reply).write(read_turns(_EXCHANGE + later)))
    return [*_EXCHANGE, _LATE_INSTRUCTIONS, *later], text


def _opening(turns: Sequence[Turn]) -> list[Message]:
    """The first message, if it is one that templates join with the tools."""
    role, content, name = map(turns[0].message.get, ("role", "content", "name"))
    return [{"role": role, "content": content}] if role in INSTRUCTING and isinstance(content, str) and not name else []


def _rare_fields(turns: Sequence[Turn]) -> dict[str, int]:
    """Those that the released template ignores, each with a message that has it."""
    return {field: turn.index for turn in turns for field in unknown_fields(turn.message, _COMMON_FIELDS)}
