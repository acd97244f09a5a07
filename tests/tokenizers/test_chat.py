"""What the modes share in reading a chat: typed markers stay text, and nothing is lost without a word."""

from dataclasses import dataclass

import pytest

USER = {"role": "user", "content": "Is it foggy?"}
FIXED_FORMATS = ["deepseek_v32", "deepseek_v4", "spm_v3", "kimi_audio"]


def apply(subject, messages, **options):
    return subject.tokenizer.apply_chat_template(messages, **({"tokenize": True} | subject.chat_options | options))


@pytest.mark.parametrize("name", FIXED_FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {"documents": [{"title": "Fog", "text": "Thick."}]},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"thinking_budget": 9},
        {"return_dict": True},
        {"return_tensors": "pt"},
        {"return_assistant_tokens_mask": True},
        {"padding": "max_length", "max_length": 99},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_keyword_that_would_be_ignored_is_refused(subjects, name, options):
    only_warns = name.startswith("deepseek") and "thinking_budget" in options
    with pytest.warns(match="thinking_budget") if only_warns else pytest.raises(ValueError, match=next(iter(options))):
        apply(subjects(name), [USER], **options)
    assert apply(subjects(name), [USER], **dict.fromkeys(options)) == apply(subjects(name), [USER], padding=True)


@pytest.mark.parametrize("name", FIXED_FORMATS)
@pytest.mark.parametrize("field", ["function_call", "refusal", "audio", "thinking", "name", "tools", "mood"])
def test_a_field_that_would_be_lost_is_refused(subjects, name, field):
    with pytest.raises(ValueError, match=f"message 1: .*{field}"):
        apply(subjects(name), [USER, {"role": "assistant", "content": "a", field: "b"}, USER])


@pytest.mark.parametrize("name", [*FIXED_FORMATS, "harmony"])
def test_what_asks_for_nothing_is_not_refused(subjects, name):
    reply = {"role": "assistant", "content": "a"}
    filled = reply | {"name": "", "refusal": None, "reasoning": "", "tool_calls": [], "annotations": [], "index": 1}
    filled |= {"function_call": {"name": None}, "provider_specific_fields": {"a": 1}, "partial": False}
    options = {"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "response_format": {"type": "text"}}
    options |= {"documents": None, "continue_final_message": False, "stream": False, "add_special_tokens": True}
    assert apply(subjects(name), [USER, filled, USER], **options) == apply(subjects(name), [USER, reply, USER])


@pytest.mark.parametrize("name", ["kimi_audio", "harmony"])
@pytest.mark.parametrize("options", [{"mood": "calm"}, {"tools": [{"function": {"name": "f"}}]}], ids=["mood", "tools"])
def test_a_keyword_that_a_template_does_not_read_is_refused(subjects, name, options):
    with pytest.raises(ValueError, match=f"does not read {next(iter(options))}"):
        apply(subjects(name), [USER], chat_template="{{ messages[0].content }}", **options)


@pytest.mark.parametrize(
    ("name", "field"), [("deepseek_v32", "prefix"), ("deepseek_v4", "wo_eos"), ("spm_v3", "prefix")]
)
def test_either_way_to_continue_a_reply(subjects, name, field):
    reply, options = {"role": "assistant", "content": "Salt"}, {"add_generation_prompt": False, "tokenize": False}
    text = apply(subjects(name), [USER, reply], continue_final_message=True, enable_thinking=False, **options)
    assert text.endswith("Salt")
    assert apply(subjects(name), [USER, reply | {field: True}], enable_thinking=False, **options) == text


def test_deepseek_takes_no_template(subjects):
    with pytest.raises(ValueError, match="chat_template"):
        apply(subjects("deepseek_v4"), [USER], chat_template="{{ 1 }}")


@dataclass
class Document:
    text: str


@pytest.mark.parametrize("name", ["byte_level", "kimi_audio", "harmony"])
def test_a_marker_in_a_docstring_or_an_object_stays_text(subjects, name):
    subject = subjects(name)

    def horn():
        pass

    horn.__doc__ = f"Sounds {subject.marker} twice."
    template = "{{ tools[0].function.description }} {{ documents[0].text }}"
    options = {"tools": [horn], "documents": [Document(subject.marker)], "chat_template": template}
    ids = apply(subject, [USER], split_special_tokens=True, **options)
    assert subject.tokenizer.decode(ids, skip_special_tokens=True) == f"{horn.__doc__} {subject.marker}"
