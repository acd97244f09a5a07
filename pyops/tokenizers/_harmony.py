"""The `harmony` mode, for GPT-OSS."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._chat import ENCODING_OPTIONS, as_data, choose_messages, finish_prompt, function_of, name_of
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

    def apply_chat_template(
        self,
        messages: Sequence[Any] | None = None,
        tools: Sequence[Any] | None = None,
        *,
        conversation: Sequence[Any] | None = None,
        tokenize: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        **options: Any,
    ) -> Any:
        """transformers' method, for a conversation or a list of them. What cannot be written is refused by name."""
        given: Sequence[Any] = choose_messages(messages, conversation)
        is_batch = bool(given) and isinstance(given[0], list | tuple)
        chats = [read_turns(choose_messages(chat, None)) for chat in (given if is_batch else [given])]
        tools = list(map(_with_description, tools)) if tools else None
        encoding = {key: value for key, value in options.items() if key in ENCODING_OPTIONS}
        variables = {key: value for key, value in options.items() if key not in encoding and value is not None}
        apply, source = super().apply_chat_template, self.get_chat_template(chat_template, tools)
        template = Template(apply, source, tools, variables, add_generation_prompt, continue_final_message)

        if any(map(template.is_a_fine_tunes, chats)):
            rows: list[Any] = list(map(template.own_input, chats))
            variables |= {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
            }
        elif self._keeps_markers_text(tokenize, encoding):
            return self._encode_as_typed(template, list(map(template.inputs, chats)), is_batch, tokenize, **encoding)
        else:  # transformers has only to encode
            rows = [[{"role": "user", "content": template.render(*template.inputs(turns))}] for turns in chats]
            source, tools, variables = "{{ messages[0].content }}", None, {}
        return apply(
            rows if is_batch else rows[0], tools, chat_template=source, tokenize=tokenize, **variables, **encoding
        )

    def _keeps_markers_text(self, tokenize: bool, encoding: dict[str, Any]) -> bool:
        """`sanitize_control_tokens` is what newer transformers calls it, in a call or as the tokenizer's default."""
        if (sanitizes := encoding.get("sanitize_control_tokens")) is None:
            sanitizes = tokenize and getattr(self, "sanitize_control_tokens", False)
        return bool(sanitizes or encoding.get("split_special_tokens"))

    def _encode_as_typed(
        self,
        template: Template,
        chats: list[tuple[Any, ...]],
        is_batch: bool,
        tokenize: bool,
        *,
        padding: bool | str = False,
        return_tensors: str | None = None,
        return_dict: bool = False,
        **options: Any,
    ) -> Any:
        options["split_special_tokens"] = True
        if padding:  # `max_length` is then the length to pad to, and truncates nothing
            options.setdefault("truncation", False)
        rows = [
            finish_prompt(self, template.render, inputs, markers=self._markers, tokenize=tokenize, options=options)
            for inputs in chats
        ]
        ids = rows if is_batch or return_tensors else rows[0]
        width = options.get("max_length") if padding == "max_length" else None
        batch = self.pad({"input_ids": ids}, padding, width, return_tensors=return_tensors, verbose=False)
        return batch if return_dict else batch["input_ids"]


def _with_description(tool: Any) -> Tool:
    """A description is optional, but templates fail without one."""
    tool = as_data(tool)
    function = function_of(tool, "tool")
    name, description = name_of(function, "tool"), function.get("description") or ""
    if not isinstance(description, str) or not isinstance(function.get("parameters") or {}, Mapping):
        raise ValueError(f"the tool {name} needs a string for its description and an object for its parameters")
    return {**tool, "function": {**function, "description": description}}
