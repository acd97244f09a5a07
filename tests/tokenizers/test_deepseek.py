"""DeepSeek's prompt formats: the example cases, and the rules that they leave out."""

import copy
import json
from pathlib import Path

import pytest

from pyops.tokenizers import get_tokenizer

from .checkpoints import DEEPSEEK_BOS as BOS
from .checkpoints import DEEPSEEK_EOS as EOS

pytestmark = pytest.mark.filterwarnings("ignore:in thinking mode")

USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
V32, V4 = "deepseek_v32", "deepseek_v4"
LOW = {"reasoning_effort": "low"}
CASES = [
    pytest.param(mode, case, id=f"{mode}-{case['name']}")
    for mode in (V32, V4)
    for case in json.loads((Path(__file__).parent / f"data/{mode}_cases.json").read_bytes())
]


def say(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, arguments="{}"):
    return say("assistant", tool_calls=[{"id": i, "function": {"name": "f", "arguments": arguments}} for i in ids])


@pytest.fixture
def render(subjects):
    return lambda mode, *args, **options: subjects(mode).tokenizer.apply_chat_template(*args, tokenize=False, **options)


@pytest.mark.parametrize(("mode", "case"), CASES)
def test_example_cases(subjects, mode, case):
    tokenizer, given = subjects(mode).tokenizer, copy.deepcopy(case)
    arguments = (given["messages"], given["tools"])
    assert tokenizer.apply_chat_template(*arguments, tokenize=False, **given["options"]) == case["expected"]
    ids = tokenizer.apply_chat_template(*arguments, **given["options"])
    assert ids == tokenizer.encode(case["expected"], add_special_tokens=False)
    assert tokenizer.apply_chat_template(*arguments, split_special_tokens=True, **given["options"]) == ids
    assert tokenizer.decode(ids) == case["expected"]
    assert given == case


@pytest.mark.parametrize("mode", [V32, V4])
def test_the_call(render, mode):
    messages = [say("user", "a"), say("assistant", "b", reasoning_content="why")]
    options = {"thinking": True, "add_generation_prompt": False, "unknown": 1} | LOW
    expected = f"{BOS}{USER}a{ASSISTANT}<think>why</think>b{EOS}"
    with pytest.warns(UserWarning, match="unknown=1 would have no effect"):
        assert render(mode, [say("user", "ignored")], conversation=messages, **options) == expected
    assert render(mode, []) == BOS


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        ([say("developer", "d"), say("user", "a")], {"thinking": True}, f"{USER}a{ASSISTANT}<think>"),
        ([say("system"), say("system", "s")], {"thinking": True, "drop_thinking": False}, "s"),
        (
            [say("user", "a"), say("assistant", "b", reasoning="r")],
            {"thinking": True, "continue_final_message": True},
            f"{USER}a{ASSISTANT}<think>r</think>b",
        ),
        ([say("assistant", "b", reasoning="r", prefix=True)], {"thinking": True}, f"b{ASSISTANT}<think>"),
    ],
)
def test_v32_rules(render, messages, options, expected):
    assert render(V32, messages, **options) == BOS + expected


@pytest.mark.parametrize("mode", [V32, V4])
def test_instructions_that_the_format_leaves_out_give_a_warning(render, mode):
    with pytest.warns(UserWarning, match="leaves out earlier developer messages"):
        render(mode, [say("developer", "d"), say("user", "a")], thinking=True)


def test_v32_leaves_missing_results_open(render):
    assert render(V32, [calling(1, 2), say("tool", "x")]).endswith(f"{EOS}\n\n<function_results>\n<result>x</result>")


@pytest.mark.parametrize(
    ("options", "effort", "reply"),
    [
        ({"thinking": None}, USER, "</think>"),
        ({"thinking": False, "enable_thinking": True}, "Reasoning Effort: Absolute", "<think>"),
        ({"thinking": True, "reasoning_effort": "none"}, USER, "</think>"),
        ({"thinking": False, "reasoning_effort": "max"}, USER, "</think>"),
        ({"reasoning_effort": "minimal"}, USER, "<think>"),
        ({"reasoning_effort": "xhigh"}, "Reasoning Effort: Absolute", "<think>"),
        ({"reasoning_effort": ["low"]}, "Reasoning Effort: Absolute", "<think>"),
    ],
)
def test_v4_thinking_and_effort(render, options, effort, reply):
    text = render(V4, [say("user", "a")], **options)
    assert text.startswith(BOS + effort)
    assert text.endswith(ASSISTANT + reply)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([say("user", "a", task="query"), say("user", "b")], f"{USER}a{USER}b{ASSISTANT}<think>"),
        ([say("user", "a", task="query"), say("tool", "b")], f"{USER}a\n\n<tool_result>b</tool_result><｜query｜>"),
        ([say("user", "a"), say("user", "b", task="query")], f"{USER}a\n\nb{ASSISTANT}<think>"),
        ([{"role": "user"}], f"{USER}{ASSISTANT}<think>"),
        ([say("system", "s"), say("assistant", "b")], f"s{ASSISTANT}<think></think>b{EOS}"),
        ([say("user", "a"), say("latest_reminder", "r")], f"{USER}a{ASSISTANT}<think><｜latest_reminder｜>r"),
        (
            [say("tool", [{"type": "text", "text": "a"}, {"type": "image"}])],
            f"{USER}<tool_result>a\n\n[Unsupported image]</tool_result>{ASSISTANT}<think>",
        ),
    ],
)
def test_v4_rules(render, messages, expected):
    assert render(V4, messages, **LOW) == BOS + expected


def test_v4_results_trade_places_around_text(render):
    results = [
        say("tool", "C", tool_call_id="c"),
        say("user", "text"),
        say("tool", "?"),
        say("tool", "A", tool_call_id="a"),
    ]
    text = render(V4, [calling("a", None, "c"), say("assistant", "later"), *results], **LOW)
    parts = ["<tool_result>?</tool_result>", "text", "<tool_result>A</tool_result>", "<tool_result>C</tool_result>"]
    assert text.endswith(USER + "\n\n".join(parts) + ASSISTANT + "<think>")


def test_v4_tools_join_the_first_system_message_wherever_it_is(render):
    text = render(V4, [say("user", "a"), say("system", "s")], [{"function": {"name": "f"}}], **LOW)
    assert text.startswith(f"{BOS}{USER}as\n\n## Tools")


@pytest.mark.parametrize(
    ("modes", "messages", "options", "cause"),
    [
        ([V32, V4], [say("narrator", "a")], {}, "role 'narrator'"),
        ([V32], [say("latest_reminder", "a")], {}, "role 'latest_reminder'"),
        ([V32, V4], [say("developer", "")], {}, "must not be empty"),
        ([V32, V4], [say("user")], {}, "content must be a string"),
        ([V32, V4], [calling(1, arguments="{")], {}, "not valid JSON"),
        ([V32, V4], [calling(1, arguments="[1]")], {}, "JSON object"),
        ([V32, V4], [say("user", "a")], {"tools": [{"name": "f"}]}, "a tool must look like"),
        ([V4], [say("system", tools=[{"function": {}}])], {"tools": [{"function": {"a": 1}}]}, "would replace"),
        ([V32], [say("assistant", "a", wo_eos=True)], {}, "wo_eos"),
        ([V4], [say("assistant", "a", prefix=True)], {}, "prefix"),
        ([V32, V4], [say("user", "a")], {"continue_final_message": True}, "final assistant"),
        ([V32], [say("user", "a"), say("assistant", "b", prefix=True)], {"thinking": True}, "needs reasoning"),
        ([V32], [say("tool", "a")], {}, "answers no call"),
        ([V32], [calling(1), say("tool", "a"), say("tool", "b")], {}, "answers no call"),
        ([V32], [calling(1), say("user", "a"), say("tool", "b")], {}, "answers no call"),
        ([V4], [say("user", [{"type": "audio"}])], {}, "type 'audio'"),
        ([V4], [say("user", "a", task="dance")], {}, "task must be one of"),
    ],
)
def test_refusals(render, modes, messages, options, cause):
    for mode in modes:
        with pytest.raises(ValueError, match=cause):
            render(mode, messages, **options)


@pytest.mark.parametrize("mode", [V32, V4])
def test_a_marker_escaped_in_json_arguments_stays_text(subjects, mode):
    tokenizer = subjects(mode).tokenizer
    ids = tokenizer.apply_chat_template([calling(1, arguments=json.dumps({"a": USER}))], split_special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(USER) not in ids
    assert USER in tokenizer.decode(ids)


def test_tokenizer_json_is_required(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        get_tokenizer(tmp_path, tokenizer_mode=V4)
