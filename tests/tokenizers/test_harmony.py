"""GPT-OSS's prompts: with the released template, against the harmony library; and with fine-tunes' templates."""

import copy
import dataclasses
import inspect
import json
import re
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, TokenizersBackend

from pyops.tokenizers import HarmonyMessage, HarmonyParser

from .checkpoints import HARMONY_TEMPLATE, TEXTS, harmony_encoding, released_template

library = pytest.importorskip("openai_harmony")

REPLY = "<|start|>assistant"


def say(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments="{}", **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def taking(**properties):
    return tool("f", description="d", parameters={"type": "object", "properties": properties})


HI = say("user", "Hi")


@pytest.fixture(scope="module")
def harmony(subjects):
    return subjects("harmony").tokenizer


@pytest.fixture(scope="module")
def render(harmony):
    defaults = {"chat_template": released_template(), "tokenize": False, "add_generation_prompt": True}

    def render(messages, tools=None, **options):
        before = copy.deepcopy((messages, tools))
        prompt = harmony.apply_chat_template(messages, tools, **(defaults | options))
        assert (messages, tools) == before
        return prompt

    return render


@pytest.fixture(scope="module")
def after_hi(render):
    return lambda *messages, **options: render([HI, *messages], **options).partition("<|message|>Hi<|end|>")[2]


@pytest.fixture(scope="module")
def transformers(subjects):
    tokenizer = AutoTokenizer.from_pretrained(subjects("harmony").source, truncation_side="left")
    tokenizer.chat_template = released_template()
    return tokenizer


def parse(tokenizer, reply):
    parser = HarmonyParser(tokenizer)
    for token_id in tokenizer.encode(reply):
        parser.push(token_id)
    parser.finish()
    return parser.messages


# Against the library. Its messages are drawn beside the client's.

WORDS = st.from_regex(r"[a-z][a-z_-]{0,5}", fullmatch=True).filter(lambda word: word != "python")
PHRASES = st.sampled_from(["Where to go", "Příliš 🌶", "a\nb"])
PROSE = st.sampled_from([*filter(None, TEXTS), '{"a": 1}', "a<|end|>b", "1 <"]) | st.text(min_size=1, max_size=9)


def schemas_of(inner):
    # Schemas that the released template spells in its own way are in `test_a_sound_prompt_is_the_templates`.
    remarks = {"description": PHRASES, "default": st.sampled_from([None, 1, 0.5, True, "é"]), "nullable": st.booleans()}
    described = st.builds(dict.__or__, inner, st.fixed_dictionaries({}, optional=remarks))
    labels = st.fixed_dictionaries(
        {}, optional={"title": WORDS, "examples": st.lists(WORDS | st.integers(), max_size=2)}
    )
    properties = st.dictionaries(st.sampled_from("abc"), st.builds(dict.__or__, described, labels), min_size=1)
    variants = described.filter(lambda schema: not schema.keys() & {"enum", "oneOf"})
    return st.one_of(
        st.fixed_dictionaries({"type": st.just("object"), "properties": properties, "required": st.just(["b"])}),
        st.fixed_dictionaries({"type": st.just("array"), "items": described}),
        st.fixed_dictionaries({"oneOf": st.lists(variants, min_size=1, max_size=2)}),
    )


LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "object", "null", ["string", "null"])),
    {"type": "string", "enum": ["a", "é"]},
    {"enum": [1, 2]},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
    {"$ref": "#/$defs/Port"},
]
SCHEMAS = st.recursive(st.sampled_from(LEAVES), schemas_of, max_leaves=5)
PARAMETERS = st.none() | schemas_of(SCHEMAS).filter(lambda schema: "properties" in schema)


def is_whole_in_the_library(schema):
    """It leaves out the first variant's description if the property has one too."""
    if isinstance(schema, list):
        return all(map(is_whole_in_the_library, schema))
    if not isinstance(schema, dict):
        return True
    is_lost = "description" in schema and any("description" in variant for variant in schema.get("oneOf", ()))
    return not is_lost and all(map(is_whole_in_the_library, schema.values()))


FUNCTIONS = st.fixed_dictionaries(
    {"name": WORDS, "description": PHRASES, "parameters": PARAMETERS.filter(is_whole_in_the_library)}
)


def theirs(role, content, channel=None, recipient=None, content_type=None, name=None):
    content = library.TextContent(text=content) if isinstance(content, str) else content
    author = library.Author(role=library.Role(role), name=name)
    return library.Message(
        author=author, content=[content], channel=channel, recipient=recipient, content_type=content_type
    )


@st.composite
def spellings(draw, text):
    cut = draw(st.integers(0, len(text)))
    return draw(st.sampled_from([text, [{"type": "text", "text": part} for part in (text[:cut], text[cut:])]]))


@st.composite
def conversations(draw):
    sent, expected = [], []
    for kind in draw(st.lists(st.sampled_from(["system", "developer", "user", "answer", "calls"]), max_size=6)):
        text, name = draw(PROSE), draw(st.none() | WORDS)
        if kind in ("system", "developer", "user"):
            sent.append(say(kind, draw(spellings(text)), name=name))
            content = text if kind == "user" else library.DeveloperContent(instructions=text)
            expected.append(theirs("user" if kind == "user" else "developer", content, name=name))
            continue
        thought = draw(st.none() | PROSE)
        fields = {draw(st.sampled_from(["thinking", "reasoning", "reasoning_content"])): thought, "name": name}
        if kind == "answer":
            sent.append(say("assistant", draw(spellings(text)), tool_calls=[], refusal=None, **fields))
            expected = [message for message in expected if message.recipient or message.channel != "analysis"]
            expected.append(theirs("assistant", text, "final", name=name))
            continue

        preamble = draw(st.sampled_from([None, "", text]))
        for content, channel in ((thought, "analysis"), (preamble, "commentary")):
            expected += [theirs("assistant", content, channel, name=name)] if content else []
        calls, results, has_ids = [], [], draw(st.booleans())
        callees = st.lists(WORDS | st.sampled_from(["python", "browser.search"]), min_size=1, max_size=3)
        for number, callee in enumerate(draw(callees)):
            arguments = draw(st.sampled_from([json.dumps({"a": text}, ensure_ascii=False), "print(1", ""]))
            result, call_id = draw(PROSE), f"call_{number}" if has_ids else None
            calls.append(call(callee, arguments, id=call_id))
            results.append(say("tool", draw(spellings(result)), tool_call_id=call_id))
            is_builtin = callee in ("python", "browser.search")
            address, channel = (callee, "analysis") if is_builtin else (f"functions.{callee}", "commentary")
            expected.append(theirs("assistant", arguments, channel, address, None if is_builtin else "json", name))
            expected.append(theirs("tool", result, channel, "assistant", name=address))
        sent.append(say("assistant", preamble, tool_calls=calls, **fields))
        sent += draw(st.permutations(results)) if has_ids else results
    return sent, expected


def in_the_templates_spelling(prompt):
    """On `commentary` the library puts the recipient last, and <|constrain|> before `json`."""
    prompt = re.sub(r"(<\|channel\|>\w+)( to=functions\.\S+) <\|constrain\|>json", r"\2\1 json", prompt)
    return re.sub(r"(<\|channel\|>\w+)( to=assistant)", r"\2\1", prompt)


@settings(phases=[Phase.generate])  # shrinking these takes minutes
@given(
    conversations(),
    st.lists(FUNCTIONS, max_size=2),
    st.sampled_from([None, "low", "high"]),
    st.sets(st.sampled_from(["browser", "python"])),
)
def test_a_prompt_equals_the_librarys(harmony, render, conversation, functions, effort, builtin_tools):
    sent, expected = conversation
    options = {"reasoning_effort": effort, "builtin_tools": list(builtin_tools)}
    tools = [tool(**function) for function in functions]
    ids = render([HI, *sent], tools, tokenize=True, split_special_tokens=True, **options)

    system = library.SystemContent(
        conversation_start_date=re.search(r"Current date: (\S+)", harmony.decode(ids))[1],
        reasoning_effort=(effort or "medium").title(),
    )
    for name in builtin_tools:
        system.with_tools(getattr(library.ToolNamespaceConfig, name)())
    developer = library.DeveloperContent().with_function_tools([library.ToolDescription(**f) for f in functions])
    head = [theirs("system", system), *([theirs("developer", developer)] if tools else []), theirs("user", "Hi")]
    config = library.RenderConversationConfig(auto_drop_analysis=False)
    whole = library.Conversation.from_messages(head + expected)
    wanted = harmony_encoding().render_conversation_for_completion(whole, library.Role.ASSISTANT, config)
    texts = harmony.decode(ids), in_the_templates_spelling(harmony.decode(wanted))
    got, want = (re.sub(r"(// default: \S+),\n", r"\1\n", text) for text in texts)  # The template adds that comma.
    assert got == want
    end = harmony.convert_tokens_to_ids("<|end|>")
    assert ids.count(end) == wanted.count(end)


# Against the released template, where it is right.

SOUND_TOOLS = [
    tool("now", description="", parameters={"type": "object", "properties": {}}),
    tool("untyped", description="d", parameters={"properties": {"a": True}}),
    taking(
        unit={"type": "string", "enum": ["m", "ft"], "default": "m", "description": "Which"},
        days={"type": "array", "items": {"type": "integer"}, "default": [1, 2]},
        rest={"type": "array"},
        count={"type": ["integer", "null"]},
        quote={"type": "string", "default": 'a "b"', "nullable": True},
    ),
]
SOUND_CHAT = [
    say("system", "Be brief."),
    HI,
    say("assistant", "", thinking="Look.", tool_calls=[call("f", {"port": "Cádiz"})]),
    say("tool", [{"type": "high", "hour": 6}]),
    say("assistant", "At six.", thinking="Found."),
    say("user", "Thanks"),
    say("assistant", "Gladly.", thinking=""),
]


@pytest.mark.parametrize("length", range(1, len(SOUND_CHAT) + 1))
@pytest.mark.parametrize("tools", [None, SOUND_TOOLS])
@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_a_sound_prompt_is_the_templates(render, transformers, length, tools, add_generation_prompt):
    options = {"add_generation_prompt": add_generation_prompt, "model_identity": "You are Tidal."}
    expected = transformers.apply_chat_template(SOUND_CHAT[:length], tools, tokenize=False, **options)
    assert render(SOUND_CHAT[:length], tools, **options) == expected


@pytest.mark.parametrize(("length", "field"), [(2, True), (5, True), (5, "thinking"), (3, "thinking")])
def test_continuing_a_message(render, transformers, length, field):
    takes = inspect.signature(transformers.apply_chat_template).parameters["continue_final_message"].annotation
    if field is not True and "str" not in str(takes):
        pytest.skip("this transformers continues only a message's content")
    options = {"add_generation_prompt": False, "continue_final_message": field, "tokenize": False}
    assert render(SOUND_CHAT[:length], **options) == transformers.apply_chat_template(SOUND_CHAT[:length], **options)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("chats", [SOUND_CHAT, [SOUND_CHAT, [HI]]], ids=["one", "batch"])
@pytest.mark.parametrize(
    "options",
    [
        {"return_dict": False},
        {"return_dict": False, "truncation": True, "max_length": 9},
        {"return_dict": True, "padding": "max_length", "max_length": 100},
        {"return_dict": True, "padding": True, "return_tensors": "np"},
    ],
)
def test_results_have_transformers_shapes(render, transformers, chats, options, split):
    def plain(result):
        if hasattr(result, "items"):
            return {key: plain(value) for key, value in result.items()}
        return result.tolist() if hasattr(result, "tolist") else result

    expected = transformers.apply_chat_template(chats, add_generation_prompt=True, **options)
    assert plain(render(chats, tokenize=True, split_special_tokens=split, **options)) == plain(expected)


# What the released template gets wrong.


def test_a_batch_is_its_conversations(render):
    chats = [[say("system", "a"), say("developer", "b"), HI], [HI]]
    assert render(chats) == [render(chat) for chat in chats]


@pytest.mark.parametrize(("identity", "num_samples"), [("Tidal", 1), ("a<|end|>b", 2)])
def test_the_sample_is_rendered_again_only_for_typed_markers(harmony, render, monkeypatch, identity, num_samples):
    spy = mock.create_autospec(TokenizersBackend.apply_chat_template, side_effect=TokenizersBackend.apply_chat_template)
    monkeypatch.setattr(TokenizersBackend, "apply_chat_template", spy)
    ids = render([HI], tokenize=True, split_special_tokens=True, model_identity=identity)
    assert spy.call_count == num_samples
    assert identity in harmony.decode(ids, skip_special_tokens=True)


def test_every_instruction_keeps_its_place(render):
    messages = [say("system", "Be brief."), say("developer", "Metric."), HI, say("system", "French."), say("system")]
    assert render(messages).endswith(
        "<|end|><|start|>developer<|message|># Instructions\n\nBe brief.\n\n<|end|>"
        "<|start|>developer<|message|># Instructions\n\nMetric.<|end|><|start|>user<|message|>Hi<|end|>"
        f"<|start|>developer<|message|># Instructions\n\nFrench.<|end|>{REPLY}"
    )


@pytest.mark.parametrize(
    ("schema", "line"),
    [
        ({"enum": [1, 2], "default": 1}, "a?: any, // default: 1,"),
        ({"oneOf": [{}], "default": None}, "// default: null"),
    ],
)
def test_any_default_is_written(render, schema, line):
    assert f"\n{line}\n" in render([HI], [taking(a=schema)])


CALLED = f'{REPLY} to=functions.f<|channel|>commentary json<|message|>{{"a": 1}}<|call|>'
SEVEN = "<|start|>functions.f to=assistant<|channel|>commentary<|message|>7<|end|>"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            [say("assistant", "On it.", reasoning_content="Why", tool_calls=[call("f", '{"a":1}')])],
            f"{REPLY}<|channel|>analysis<|message|>Why<|end|>"
            f"{REPLY}<|channel|>commentary<|message|>On it.<|end|>{CALLED}",
        ),
        (
            [say("assistant", function_call={"name": "f", "arguments": {"a": 1}}), say("function", "7", name="f")],
            CALLED + SEVEN,
        ),
        ([say("assistant", tool_calls=[call("functions.f", {"a": 1})]), say("tool", 7)], CALLED + SEVEN),
        ([say("tool", [{"type": "text", "text": "7"}], name="f", tool_call_id="trimmed")], SEVEN),
        (
            [
                *(say("assistant", tool_calls=[call(name, {"a": 1}, id=name)]) for name in "fg"),
                say("user", "Well?"),
                say("tool", "7", tool_call_id="f"),
            ],
            f"{CALLED}{CALLED.replace('.f', '.g')}<|start|>user<|message|>Well?<|end|>{SEVEN}",
        ),
        ([say("assistant", refusal="No.", annotations=[{}])], f"{REPLY}<|channel|>final<|message|>No.<|end|>"),
        ([say("assistant", [{"type": "refusal", "refusal": "No."}])], f"{REPLY}<|channel|>final<|message|>No.<|end|>"),
        ([say("assistant", reasoning="Cut sh")], f"{REPLY}<|channel|>analysis<|message|>Cut sh<|end|>"),
    ],
    ids=["preamble", "legacy", "address", "named_result", "late_result", "refusal", "refusal_block", "only_reasoning"],
)
def test_what_clients_send(after_hi, messages, expected):
    assert after_hi(*messages) == expected + REPLY


@pytest.mark.parametrize(
    "data",
    [
        [],
        [{"type": "city", "city": "Brest"}],
        [{"type": "file", "size": 6}],
        [{"type": "text", "text": "a", "page": 0}],
    ],
)
def test_a_tool_may_return_any_list(after_hi, data):
    assert after_hi(say("tool", data, name="f")) == SEVEN.replace("7", json.dumps(data)) + REPLY


@pytest.mark.parametrize("empty", [{"tool_calls": ()}, {"channel": ""}, {"function_call": {}}, {"reasoning": []}])
def test_an_empty_field_is_an_absent_one(after_hi, empty):
    assert after_hi(say("assistant", "a", **empty)) == after_hi(say("assistant", "a"))


def test_a_function_whose_schema_is_a_reference_takes_an_argument(render):
    assert "type f = (_: any) => any;" in render([HI], [tool("f", parameters={"$ref": "#/$defs/Port"})])


def test_a_declared_function_may_be_called_python(after_hi):
    assert " to=functions.python<" in after_hi(say("assistant", tool_calls=[call("python")]), tools=[tool("python")])


def test_a_clients_own_message_objects(after_hi):
    class Reply(pytest.importorskip("pydantic").BaseModel):
        role: str = "assistant"
        content: str | None = None
        tool_calls: list[dict]

    assert after_hi(Reply(tool_calls=[call("f", {"a": 1})])) == CALLED + REPLY


@pytest.mark.parametrize("store", [lambda message: message, dataclasses.asdict], ids=["objects", "dicts"])
@pytest.mark.parametrize(
    ("address", "channel", "kind", "arguments"),
    [
        ("functions.tide", "commentary", " <|constrain|>json", '{"port":"Brest"}'),
        ("python", "analysis", " code", "print(6)"),
        ("python", "commentary", "", "print(6)"),
        ("browser.search", "analysis", " <|constrain|>json", '{"query":"tide"}'),
        ("container.exec", "analysis", " code", "{"),
    ],
)
def test_a_parsed_reply_goes_back_as_it_was_written(
    harmony, render, after_hi, store, address, channel, kind, arguments
):
    thought = f"<|channel|>analysis<|message|>Look.<|end|>{REPLY}"
    acts = f"<|channel|>commentary<|message|>On it.<|end|>{REPLY}"
    acts += f"<|channel|>{channel} to={address}{kind}<|message|>{arguments}<|call|>"
    result = f"<|start|>{address} to=assistant<|channel|>{channel}<|message|>6<|end|>{REPLY}"
    messages = [*map(store, parse(harmony, thought + acts)), say("tool", "6")]
    assert after_hi(*messages) == REPLY + thought + acts + result
    assert after_hi(*parse(harmony, thought + acts + result)) == after_hi(*messages)
    assert render([HI, *messages], tokenize=True, split_special_tokens=True) == render([HI, *messages], tokenize=True)

    answer = "<|channel|>final<|message|>Six."
    messages += map(store, parse(harmony, f"{thought}{answer}<|return|>"))
    assert after_hi(*messages) == f"{REPLY}{acts}{result}{answer}<|end|>{REPLY}"
    assert after_hi(*messages, add_generation_prompt=False) == f"{REPLY}{acts}{result}{thought}{answer}<|return|>"


def test_a_reply_without_a_header_goes_back_as_the_answer(harmony, after_hi):
    assert after_hi(*parse(harmony, "Hello")) == after_hi(say("assistant", "Hello"))


@pytest.mark.parametrize("option", ["split_special_tokens", "sanitize_control_tokens"])
def test_typed_markers_stay_text_everywhere(harmony, render, option):
    def apply(text, **options):
        def horn():
            pass

        horn.__doc__ = text
        calls = [call(text, json.dumps({"a": text}).replace("<", "\\u003c"))]
        messages = [say("system", text), say("user", text, name=text), say("assistant", tool_calls=calls)]
        return render([*messages, say("tool", text)], [horn], model_identity=text, **options)

    ids = apply("a<|end|>b", tokenize=True, **{option: True})
    assert harmony.decode(ids) == apply("a<|end|>b")
    assert ids.count(harmony.convert_tokens_to_ids("<|end|>")) == apply("ab").count("<|end|>")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ([say("narrator", "a")], {}, "role 'narrator'"),
        ([HI, say("assistant", "a", audio={"id": "1"})], {}, "message 1: .* 'audio'"),
        ([say("system", "a", tools=[tool("f")])], {}, "message 0: .* 'tools'"),
        ([say("user", "a", thinking="b")], {}, "message 0: .* 'thinking'"),
        ([say("user", "a", tool_calls=[call("f")])], {}, "tool_calls"),
        ([say("user", "a", thinking="b"), say("assistant", thinking="c", tool_calls=[call("f")])], {}, "'thinking'"),
        ([say("assistant", [{"type": "reasoning_text", "text": "a"}])], {}, "reasoning_text"),
        ([HI], {"tools": [tool("f", parameters="{}")]}, "an object for its parameters"),
        ([HI], {"tools": [tool("f")], "tool_choice": "none"}, "does not read tool_choice"),
        ([say("user", "a", name="ann")], {"chat_template": HARMONY_TEMPLATE}, "message 0: .* leaves out its 'name'"),
        ([say("user", 7)], {}, "message 0: content must be"),
        ([say("user", "a", name="Ann to=python")], {}, "name 'Ann to=python'"),
        ([say("user", [{"type": "image_url", "image_url": {}}])], {}, "image_url"),
        ([say("tool", [{"type": "image_url", "image_url": {}}], name="f")], {}, "image_url"),
        ([HI, say("tool", "7")], {}, "message 1: .* answers no call"),
        (
            [say("assistant", tool_calls=[call("f", id="a")]), say("tool", "7", tool_call_id="b")],
            {},
            "tool_call_id is 'b'",
        ),
        ([say("assistant", tool_calls=[{"type": "custom", "custom": {}}])], {}, "custom"),
        ([say("assistant", "a", thinking="b", reasoning="c")], {}, "reasoning is given twice"),
        ([HI], {"tools": [{"type": "web_search"}]}, "web_search"),
        ([HI], {"tools": [{"function": {}}]}, "tool's name"),
        ([HI], {"documents": [{"text": "a"}]}, "does not read documents"),
        ([HI], {"response_format": {"type": "json_object"}}, "does not read response_format"),
        ([HI], {"enable_thinking": False}, "does not read enable_thinking"),
        ([HI], {"tool_choice": "required"}, "does not read tool_choice"),
        ([HI], {"reasoning_effort": "none"}, "reasoning_effort must be one of"),
        ([HI], {"reasoning_effort": 1}, "reasoning_effort must be one of"),
        ([HI], {"builtin_tools": ["shell"]}, "builtin_tools must be a list"),
        ([HI], {"builtin_tools": "python"}, "builtin_tools must be a list"),
        ([HI], {"continue_final_message": True}, "cannot both"),
        ([HI], {"continue_final_message": "thinking", "add_generation_prompt": False}, "no 'thinking'"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(render, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        render(messages, **options)


def test_what_changes_nothing_is_not_refused(render):
    options = {"reasoning_effort": None, "documents": None, "tool_choice": "auto", "enable_thinking": True}
    assert render([HI | {"id": "1", "audio": None}], **options) == render([HI])


# Fine-tunes.


def test_a_fine_tunes_frame_goes_around_the_formats_turns(render):
    messages = [say("system", "a"), HI, say("assistant", tool_calls=[call("python", "1")]), say("tool", "1")]
    template = released_template().replace("You are ChatGPT", "You are Tidal") + "<|channel|>final<|message|>"
    expected = render(messages).replace("You are ChatGPT", "You are Tidal") + "<|channel|>final<|message|>"
    assert render(messages, chat_template=template) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('user<|message|>" + message.content', 'user<|message|>Q: " + message.content'),
        ('user<|message|>" + message.content', 'user<|message|>" + message.content|trim'),
        ('user<|message|>" + message.content', 'user<|message|>" + message.get("mood", "") + message.content'),
        ("<|channel|>commentary ", "<|channel|>commentary <|constrain|>"),
        ("}) => any;", "}) => string;"),
        ("message.role == 'user'", "message.role in ('user', 'system')"),
    ],
)
def test_a_fine_tunes_own_turns_are_honoured(render, transformers, old, new):
    messages = [*SOUND_CHAT, say("user", " More ", mood="glad" if "mood" in new else None)]
    options = {"chat_template": released_template().replace(old, new), "add_generation_prompt": True, "tokenize": False}
    assert render(messages, SOUND_TOOLS, **options) == transformers.apply_chat_template(
        messages, SOUND_TOOLS, **options
    )


def test_a_training_templates_mask_is_honoured(render, transformers):
    options = {"chat_template": released_template("gptoss_training"), "add_generation_prompt": False, "tokenize": True}
    options |= {"return_dict": True, "return_assistant_tokens_mask": True}
    result = render(SOUND_CHAT, **options)
    assert any(result["assistant_masks"])
    assert result == transformers.apply_chat_template(SOUND_CHAT, **options)


def test_instructions_that_a_fine_tunes_template_drops_are_refused(render):
    with pytest.raises(ValueError, match="message 2: the chat template leaves out this system message"):
        render([say("system", "a"), HI, say("system", "b")], chat_template=released_template("gptoss_training"))


def test_a_fine_tunes_tool_needs_no_description(harmony):
    options = {"chat_template": "{{ '// ' + tools[0].function.description }}", "tokenize": False}
    assert harmony.apply_chat_template([{"role": "user"}], [tool("tide")], **options) == "// "


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_fine_tunes_template_gets_messages_as_it_reads_them(harmony, with_ids):
    calls = [call(name, '{"n":1}', id=name) for name in "ab"]
    results = [say("tool", name.upper(), tool_call_id=name if with_ids else None) for name in "ab"]
    messages = [
        say("user", [{"type": "text", "text": "go"}]),
        say("assistant", reasoning="why", tool_calls=calls),
        *(reversed(results) if with_ids else results),
        HarmonyMessage(channel="analysis", content="so"),
        HarmonyMessage(channel="final", content="done"),
    ]
    prompts = harmony.apply_chat_template([messages], chat_template=HARMONY_TEMPLATE, tokenize=False)
    assert [(m.name or m.role, m.recipient, m.content) for m in parse(harmony, prompts[0])] == [
        ("user", None, "go"),
        ("assistant", None, "why"),
        ("assistant", "functions.a", '{"n": 1}'),
        ("functions.a", "assistant", "A"),
        ("assistant", "functions.b", '{"n": 1}'),
        ("functions.b", "assistant", "B"),
        ("assistant", None, "so"),
        ("assistant", None, "done"),
    ]
