"""GPT-OSS's replies, against the harmony library."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyops.tokenizers import HarmonyMessage, HarmonyParser, get_tokenizer

from .checkpoints import TEXTS, harmony_encoding

library = pytest.importorskip("openai_harmony")

HEADERS = [
    "<|channel|>analysis",
    "<|channel|>final",
    "<|channel|>commentary",
    "<|channel|>commentary to=functions.tide <|constrain|>json",
    "<|channel|>commentary to=functions.tide<|constrain|>json",
    " to=functions.tide<|channel|>commentary json",
    " to=functions.get-tide<|channel|>commentary <|constrain|>json",
    "<|channel|>analysis to=python code",
    "<|channel|>analysis to=browser.search",
    "<|channel|>commentary functions.tide json",
    "<|channel|>commentary tide <|constrain|>json",
    "<|channel|>analysis python",
    "<|channel|>commentary to=functions.tide<|channel|>commentary <|constrain|>json",
    "",
]
CONTENTS = st.sampled_from([*TEXTS, '{"port": "Cádiz"}', "a<|channel|>b"]) | st.text(max_size=20)
MESSAGES = st.tuples(st.sampled_from(HEADERS), CONTENTS, st.sampled_from(["<|end|>", "<|call|>", "<|return|>"]))


@pytest.fixture(scope="module")
def harmony(subjects):
    return subjects("harmony").tokenizer


def parse(tokenizer, reply):
    parser = HarmonyParser(tokenizer)
    text = "".join(map(parser.push, tokenizer.encode(reply) if isinstance(reply, str) else reply)) + parser.finish()
    assert text == "".join(message.content for message in parser.messages)
    return parser.messages


def assert_agrees_with_the_library(tokenizer, reply):
    ours, theirs = HarmonyParser(tokenizer), library.StreamableParser(harmony_encoding(), library.Role.ASSISTANT)
    content = ""
    for token_id in harmony_encoding().encode(reply, allowed_special="all"):
        content += ours.push(token_id)
        theirs.process(token_id)
        assert (ours.channel, ours.recipient) == (theirs.current_channel, theirs.current_recipient)
        ended = "".join(message.content for message in ours.messages)
        assert content.removeprefix(ended).startswith(theirs.current_content)
    ours.finish()
    theirs.process_eos()
    assert ours.messages == [
        HarmonyMessage(m.author.role.value, m.channel, m.recipient, m.content_type, m.content[0].text, m.author.name)
        for m in theirs.messages
    ]


@given(st.lists(MESSAGES, min_size=1, max_size=4), st.booleans())
def test_the_parser_agrees_with_the_library(harmony, messages, is_cut_short):
    # Ours holds a last U+FFFD back until it is sure that no byte will change it.
    parts = [f"{header}<|message|>{content.rstrip(chr(0xFFFD))}{ending}" for header, content, ending in messages]
    reply = "<|start|>assistant".join(parts)
    assert_agrees_with_the_library(harmony, reply.removesuffix(messages[-1][2]) if is_cut_short else reply)


def test_other_authors(harmony):
    call = "<|channel|>commentary to=functions.tide<|message|>{}<|call|>"
    result = "<|start|>functions.tide to=assistant<|channel|>commentary<|message|>06:10<|end|>"
    assert_agrees_with_the_library(harmony, f"{call}{result}<|start|>user<|message|>thanks<|end|>")


def test_streaming_splits_reasoning_calls_and_the_answer(harmony):
    reply = (
        "<|channel|>analysis<|message|>ďábelské 🌶<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{}<|call|>"
        "<|start|>assistant<|channel|>final<|message|>At six.\ufffd<|return|>"
    )
    parser, streams = HarmonyParser(harmony), {}
    for token_id in harmony.encode(reply):
        if text := parser.push(token_id):
            key = parser.recipient or parser.channel
            streams[key] = streams.get(key, "") + text
    assert streams == {"analysis": "ďábelské 🌶", "functions.tide": "{}", "final": "At six.\ufffd"}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("no header at all<|return|>", [(None, "no header at all")]),
        ("no header, cut short", [(None, "no header, cut short")]),
        ("<|channel|>final hello there<|return|>", [("final", "hello there")]),
        ("<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>b", [("analysis", "a"), ("final", "b")]),
        ("<|message|>a<|end|>\n<|start|>assistant<|channel|>final<|message|>b", [(None, "a"), ("final", "b")]),
        ("<|start|>assistant<|channel|>final<|message|>a<|endoftext|>", [("final", "a")]),
        ("<|channel|><|message|>a<|end|><|end|>", [(None, "a")]),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", [("analysis", "a")]),
        (
            "<|channel|>analysis<|message|>a<|end|>assistant<|channel|>final<|message|>b",
            [("analysis", "a"), ("final", "b")],
        ),
        ("<|channel|>final hello, cut short", [("final", "hello, cut short")]),
        ("<|channel|>finalHello", [("final", "Hello")]),
        ("<|channel|>final code is poetry", [("final", "code is poetry")]),
        ("<|channel|>analysis Let me see", [("analysis", "Let me see")]),
        ("Hello<|start|>assistant<|channel|>final<|message|>b", [(None, "Hello"), ("final", "b")]),
        ("<|channel|>final The answer<|message|>is 4<|return|>", [("final", "The answer is 4")]),
        ("<|channel|>final python<|message|>it is", [("final", "python it is")]),
        ("<|channel|>final Set x to=5<|message|>now", [("final", "Set x to=5 now")]),
        ("<|channel|>final json<|message|>{}", [("final", "{}")]),
        ("<|channel|>analysis We<|message|>think", [("analysis", "We think")]),
        ("<|channel|>commentary python is slow<|message|>here", [("commentary", "python is slow here")]),
        ("Sure.<|channel|>final<|message|>Six", [("final", "Sure. Six")]),
        ("<|channel|>analysis I want to=go<|message|>home", [("analysis", "I want to=go home")]),
        ("<|channel|>final to=user<|message|>Six<|return|>", [("final", "Six")]),
        ("<|channel|>commentary to=assistant<|message|>Six<|end|>", [("commentary", "Six")]),
        ("to=5 sets it", [(None, "to=5 sets it")]),
        ("<|start|>The answer is 4", [(None, "The answer is 4")]),
        ("<|channel|>commentary to", []),
        ("<|channel|>commentary to=functions.ti", []),
        (" to=functions.tide<|channel|>commentary json", []),
        ("<|channel|>commentary to=functions.tide <|constrain|>js", []),
        ("", []),
    ],
)
@pytest.mark.parametrize("prompt", ["", "<|start|>assistant"])
def test_malformed_replies(harmony, prompt, reply, expected):
    messages = parse(harmony, harmony.encode(prompt) + harmony.encode(reply))
    assert [(message.channel, message.content) for message in messages] == expected
    assert all((message.role, message.recipient) == ("assistant", None) for message in messages)


@pytest.mark.parametrize(
    "reply",
    [
        "<|channel|>commentary now to=functions.tide json<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.tide json{}<|call|>",
    ],
)
def test_a_malformed_call_keeps_its_arguments_clean(harmony, reply):
    assert parse(harmony, reply) == [HarmonyMessage("assistant", "commentary", "functions.tide", "json", "{}")]


@pytest.mark.parametrize("ending", ["<|message|>x", "<|end|>"])
def test_a_header_that_never_stops_repeating(harmony, ending):
    (message,) = parse(harmony, " to=a b" * 5000 + ending)
    assert message.recipient == "a"


@given(st.lists(st.integers(199995, 200025) | st.integers(0, 300)))
def test_any_ids_parse(harmony, ids):
    assert all(isinstance(message.content, str) for message in parse(harmony, ids))


def test_another_vocabulary_is_refused(folder):
    with pytest.raises(ValueError, match="not a harmony"):
        get_tokenizer(folder, tokenizer_mode="harmony")
    with pytest.raises(ValueError, match="not a harmony"):
        HarmonyParser(get_tokenizer(folder))
