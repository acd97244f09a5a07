"""The `harmony` mode, for GPT-OSS."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._chat import ENCODING_OPTIONS, as_data, as_messages, finish_prompt, function_of, name_of
from ._harmony_chat import read_turns
from ._harmony_parser import marker_ids
from ._harmony_template import Template
from ._hf import HfTokenizer
from ._protocol import Tool
from ._source import StrPath


class HarmonyTokenizer(HfTokenizer):
    """Takes messages as OpenAI clients send them, and as `HarmonyParser` gives them."""

    @classmethod
    def from_pretrained(cls, name: StrPath, /, *args: Any, **options: Any) -> HfTokenizer:
        tokenizer = super().from_pretrained(name, *args, **options)
        marker_ids(tokenizer)  # refuses another model's vocabulary
        return tokenizer

    def _chat(self, messages: Sequence[Any], tools: Sequence[Any] | None, tokenize: bool, **options: Any) -> Any:
        """For a conversation or a list of them. What cannot be written is refused by name."""
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        chats = [read_turns(as_messages(chat)) for chat in (messages if is_batch else [messages])]
        tools = list(map(_with_description, tools)) if tools else None
        source = self.get_chat_template(options.pop("chat_template", None), tools)
        encoding = {key: value for key, value in options.items() if key in ENCODING_OPTIONS}
        variables = {key: value for key, value in options.items() if key not in encoding and value is not None}
        apply = super()._chat
        template = Template(apply, source, tools, variables)

        # `sanitize_control_tokens` is newer transformers' name for it, in a call or as the tokenizer's default.
        if (sanitizes := encoding.get("sanitize_control_tokens")) is None:
            sanitizes = tokenize and getattr(self, "sanitize_control_tokens", False)
        if any(map(template.is_a_fine_tunes, chats)):
            rows: list[Any] = list(map(template.own_input, chats))
        elif sanitizes or encoding.get("split_special_tokens"):
            return self._encode_as_typed(template, chats, is_batch, tokenize, **encoding)
        else:  # transformers has only to encode
            rows = [[{"role": "user", "content": template.render(*template.inputs(turns))}] for turns in chats]
            source, tools, variables = "{{ messages[0].content }}", None, {}
        return apply(rows if is_batch else rows[0], tools, tokenize, chat_template=source, **variables, **encoding)

    def _encode_as_typed(self, template: Template, chats: Any, is_batch: bool, tokenize: bool, **options: Any) -> Any:
        padding, tensors, as_dict = (options.pop(name, None) for name in ("padding", "return_tensors", "return_dict"))
        options["split_special_tokens"] = True
        if padding:  # `max_length` is then the length to pad to, and truncates nothing
            options.setdefault("truncation", False)
        rows = [finish_prompt(self, template.render, template.inputs(turns), tokenize, options) for turns in chats]
        ids = rows if is_batch or tensors else rows[0]
        width = options.get("max_length") if padding == "max_length" else None
        batch = self.pad({"input_ids": ids}, padding or False, width, return_tensors=tensors, verbose=False)
        return batch if as_dict else batch["input_ids"]


def _with_description(tool: Any) -> Tool:
    """A description is optional, but templates fail without one."""
    tool = as_data(tool)
    function = function_of(tool, "tool")
    name, description = name_of(function, "tool"), function.get("description") or ""
    if not isinstance(description, str) or not isinstance(function.get("parameters") or {}, Mapping):
        raise ValueError(f"the tool {name} needs a string for its description and an object for its parameters")
    return {**tool, "function": {**function, "description": description}}
