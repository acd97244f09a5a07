"""Mistral's files and chats, against mistral-common."""

import copy
import pickle
import shutil

import pytest

from pyops.tokenizers import get_tokenizer

from . import checkpoints
from .checkpoints import PROSE, TEXTS

pytest.importorskip("mistral_common")

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water", "parameters": {}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Cádiz"}'}}
CHAT = [
    {"role": "system", "content": "You help sailors."},
    {"role": "user", "content": [{"type": "text", "text": "Tides [INST] for Cádiz? 🌶"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "06:10"},
]


@pytest.mark.parametrize("name", ["tekken", "spm_v3", "spm_v7"])
def test_a_chat_with_tools_equals_the_librarys(subjects, name):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    subject = subjects(name)
    library = MistralTokenizer.from_file(str(subject.source / checkpoints.MISTRAL_FILES[name][1]))
    messages, tools = copy.deepcopy((CHAT, TOOLS))
    ids = subject.tokenizer.apply_chat_template(messages, tools)
    assert (messages, tools) == (CHAT, TOOLS)
    assert ids == library.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools)).tokens
    for text in TEXTS:
        assert subject.tokenizer.decode(ids := subject.tokenizer.encode(text), True) == library.decode(ids)


def test_sentencepiece_prompts_are_readable(subjects):
    text = subjects("spm_v3").tokenizer.apply_chat_template([{"role": "user", "content": "a b\n🌶"}], tokenize=False)
    assert text == "<s>[INST] a b\n🌶[/INST]"


def test_continuing_a_reply(subjects):
    tokenizer = subjects("tekken").tokenizer
    messages = [{"role": "user", "content": "Haiku"}, {"role": "assistant", "content": "Salt"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert text == "<s>[INST]Haiku[/INST]Salt"
    with pytest.raises(ValueError, match="last role"):
        tokenizer.apply_chat_template(messages)
    with pytest.raises(ValueError, match="chat_template"):
        tokenizer.apply_chat_template(messages[:1], chat_template="{{ 1 }}")


def test_the_newest_vocabulary_file_is_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tekken\.json"):
        get_tokenizer(tmp_path, tokenizer_mode="mistral")
    for kind in ("spm_v1", "spm_v7", "spm_v3"):
        checkpoints.mistral(tmp_path, kind)
    assert "[SYSTEM_PROMPT]" in get_tokenizer(tmp_path).all_special_tokens
    assert len(get_tokenizer(tmp_path / "tokenizer.model.v1", tokenizer_mode="mistral")) == 32000


def test_a_pickle_outlives_the_files(tmp_path):
    tokenizer = get_tokenizer(checkpoints.mistral(tmp_path / "model", "spm_v3"))
    shutil.rmtree(tmp_path / "model")
    assert pickle.loads(pickle.dumps(tokenizer)).encode(PROSE) == tokenizer.encode(PROSE)


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model.v3"])
def test_a_damaged_vocabulary_is_named(tmp_path, name):
    pytest.importorskip("sentencepiece")
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"{name} is not a vocabulary"):
        get_tokenizer(tmp_path, tokenizer_mode="mistral")
