"""With `PYOPS_USE_FASTOKENS=1`, the ids are the same."""

import functools
import pickle

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pyops.tokenizers import _fastokens, get_tokenizer

from .checkpoints import PROSE, TEXTS

pytest.importorskip("fastokens")

SUPPORTED = [
    "byte_level",
    "deepseek_v4",
    "harmony",
    *(pytest.param(n, marks=pytest.mark.hub) for n in ("smol", "gpt2")),
]


@pytest.fixture(scope="module")
def pairs(subjects):
    @functools.cache
    def load(name):
        subject = subjects(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYOPS_USE_FASTOKENS", "1")
            return get_tokenizer(subject.source, tokenizer_mode=subject.mode), subject.tokenizer

    return load


@pytest.fixture
def encoded(monkeypatch):
    """The texts that fastokens encodes."""
    texts, encode = [], _fastokens.Encoder.encode
    monkeypatch.setattr(_fastokens.Encoder, "encode", lambda self, text: texts.append(text) or encode(self, text))
    return texts


@pytest.mark.parametrize("name", SUPPORTED)
def test_it_is_used(pairs, encoded, name):
    fast, usual = pairs(name)
    encoded.clear()
    assert fast.encode("a") == usual.encode("a")
    assert fast(["b", "c"]) == usual(["b", "c"])
    assert encoded == ["a", "b", "c"]


@pytest.mark.parametrize("name", SUPPORTED)
@given(text=st.lists(st.text(max_size=4) | st.sampled_from([*TEXTS, "'S", "  ", "\n", "<|im_end|>"])).map("".join))
@example(text="ʰ'ſ'Sé")
@example(text="a byte that SmolLM2 lacks: \x04 \U00080000")
@example(text=" ".join(TEXTS) * 300)
def test_identical_ids(pairs, name, text):
    fast, usual = pairs(name)
    assert fast.encode(text) == usual.encode(text)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_special_tokens": False},
        {"max_length": 5},
        {"max_length": 1, "truncation": True},
        {"padding": True, "max_length": 5},
        {"padding": "max_length", "max_length": 12, "truncation": True, "padding_side": "left"},
        {"padding": True, "pad_to_multiple_of": 8, "return_attention_mask": False},
        {"return_offsets_mapping": True},
        {"return_token_type_ids": True, "return_special_tokens_mask": True},
    ],
)
@pytest.mark.parametrize("text", [PROSE, "", TEXTS])
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_calls_equal_transformers(pairs, subjects, text, options):
    library = AutoTokenizer.from_pretrained(subjects("byte_level").source, truncation_side="left")
    assert pairs("byte_level")[0](text, **options) == library(text, **options)


def test_chat_pairs_and_pickling(pairs, encoded):
    fast, usual = pairs("byte_level")
    fast = pickle.loads(pickle.dumps(fast))
    chat = [{"role": "user", "content": TEXTS[1]}]
    assert fast.apply_chat_template(chat) == usual.apply_chat_template(chat)
    assert TEXTS[1] in encoded[-1]
    assert fast.encode("a", "b") == usual.encode("a", "b")
    assert fast.tokenize(PROSE) == usual.tokenize(PROSE)
    template = "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    options = {"chat_template": template, "return_dict": True, "return_assistant_tokens_mask": True}
    assert fast.apply_chat_template(chat, **options) == usual.apply_chat_template(chat, **options)


def test_added_tokens_reach_it(folder, monkeypatch):
    monkeypatch.setenv("PYOPS_USE_FASTOKENS", "1")
    tokenizer = get_tokenizer(folder)
    tokenizer.add_tokens(["<new>"])
    assert tokenizer.encode("<new>", add_special_tokens=False) == [tokenizer.max_token_id]


def test_it_is_not_built_again_without_need(folder, monkeypatch, encoded):
    monkeypatch.setenv("PYOPS_USE_FASTOKENS", "1")
    tokenizer = get_tokenizer(folder)
    monkeypatch.delattr(_fastokens, "build")
    tokenizer.padding_side = "left"
    assert tokenizer.backend_tokenizer.encode("a").ids == tokenizer.encode("a")
    assert encoded[-1] == "a"


@pytest.mark.parametrize("name", ["byte_fallback", pytest.param("t5", marks=pytest.mark.hub)])
def test_other_vocabularies_still_work(pairs, name):
    fast, usual = pairs(name)
    assert fast(TEXTS) == usual(TEXTS)
    assert name != "t5" or fast(TEXTS).encodings  # still one parallel batch of the tokenizers library


def test_a_vocabulary_on_which_it_disagrees_is_refused(subjects, caplog):
    assert _fastokens.build(subjects("byte_level").tokenizer.backend_tokenizer, lambda text: [0]) is None
    assert "other ids" in caplog.text
