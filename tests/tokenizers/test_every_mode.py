"""The suite that every mode passes."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import TokenizersBackend

from pyops.tokenizers import TokenizerLike

from .checkpoints import PROSE, TEXTS

CHAT = [
    {"role": "user", "content": "Is it foggy?"},
    {"role": "assistant", "content": "Thick as wool."},
    {"role": "user", "content": "And the horn?"},
]


def test_satisfies_the_protocol(tokenizer):
    assert isinstance(tokenizer, TokenizerLike)
    assert tokenizer.is_fast
    assert tokenizer.truncation_side == "left"


def test_ids_equal_the_librarys(subject):
    expected = subject.library_encoder()
    for text in [*TEXTS, "\n".join(TEXTS), f"a {subject.marker} b"]:
        assert subject.tokenizer.encode(text) == expected(text)


def test_added_special_tokens_are_counted(tokenizer):
    bare = tokenizer.encode(PROSE, add_special_tokens=False)
    assert len(tokenizer.encode(PROSE)) == len(bare) + tokenizer.num_special_tokens_to_add()
    assert not set(bare) & set(tokenizer.all_special_ids)
    assert tokenizer.encode("", add_special_tokens=False) == []


def test_a_batch_is_its_texts_one_by_one(tokenizer):
    batch = tokenizer(TEXTS)
    assert batch["input_ids"] == batch.input_ids == [tokenizer.encode(text) for text in TEXTS]
    assert batch["attention_mask"] == [[1] * len(row) for row in batch["input_ids"]]
    assert tokenizer(PROSE)["input_ids"] == tokenizer.encode(PROSE)
    assert tokenizer([]) == {"input_ids": [], "attention_mask": []}
    short = tokenizer(TEXTS, truncation=True, max_length=5, add_special_tokens=False)["input_ids"]
    assert short == [tokenizer.encode(text, add_special_tokens=False)[-5:] for text in TEXTS]


def test_padding(tokenizer):
    if tokenizer.pad_token_id is None:
        with pytest.raises(ValueError, match="padding token"):
            tokenizer(TEXTS, padding=True)
        return
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    for text, ids, mask in zip(TEXTS, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
        assert ids[mask].tolist() == tokenizer.encode(text)
        assert (ids[~mask] == tokenizer.pad_token_id).all()


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation(tokenizer, side, monkeypatch):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    bare, framed = tokenizer.encode(PROSE, add_special_tokens=False), tokenizer.encode(PROSE)
    start = framed.index(bare[0])
    room = 6 - tokenizer.num_special_tokens_to_add()
    expected = framed[:start] + (bare[-room:] if side == "left" else bare[:room]) + framed[start + len(bare) :]

    assert tokenizer.encode(PROSE, truncation=True, max_length=6) == expected
    assert tokenizer.encode(PROSE, max_length=6) == expected
    assert tokenizer.encode(PROSE, max_length=6, split_special_tokens=True) == expected
    assert tokenizer.encode(PROSE, truncation=False, max_length=6) == framed
    assert tokenizer.encode(PROSE, truncation=True, max_length=len(framed) + 1) == framed
    assert tokenizer.encode(PROSE, truncation=True, max_length=0, add_special_tokens=False) == []
    assert tokenizer.encode(PROSE) == framed
    for encode in (tokenizer.encode, tokenizer):
        with pytest.raises(ValueError, match="max_length"):
            encode(PROSE, truncation=True, max_length=-1)


def test_with_no_room_only_the_added_tokens_remain(tokenizer):
    options = {"truncation": True, "max_length": 0}
    assert tokenizer.encode(PROSE, **options) == tokenizer(PROSE, **options)["input_ids"] == tokenizer.encode("")


def test_a_lone_surrogate(subject):
    tokenizer = subject.tokenizer
    if subject.name in ("tekken", "kimi_audio"):  # as tiktoken reads it
        assert tokenizer.encode("ab\ud83d") == tokenizer.encode("ab\ufffd")
        return
    for encode in (tokenizer.encode, lambda text: tokenizer(["a", text]), lambda text: tokenizer(text, verbose=False)):
        with pytest.raises(ValueError, match=r"lone surrogate '\\ud83d' at 2"):
            encode("ab\ud83d")


def test_decoding_restores_the_text(subject):
    tokenizer = subject.tokenizer
    for text in TEXTS if subject.is_lossless else [PROSE]:
        decoded = tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
        # Llama 2's pipeline cannot tell a text's first space from the one that it adds.
        assert decoded == (text.removeprefix(" ") if subject.name == "byte_fallback" else text)


def test_decoding_takes_any_kind_of_ids(tokenizer):
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    for same in (tuple(ids), np.array(ids), torch.tensor(ids)):
        assert tokenizer.decode(same) == PROSE
    assert tokenizer.decode(ids[1]) == tokenizer.decode(ids[1:2])
    assert tokenizer.decode([]) == ""


def test_decoding_special_tokens(tokenizer):
    ids = [*tokenizer.encode(PROSE, add_special_tokens=False), tokenizer.eos_token_id]
    assert tokenizer.decode(ids) == PROSE + tokenizer.convert_ids_to_tokens(tokenizer.eos_token_id)
    assert tokenizer.decode(ids, skip_special_tokens=True) == PROSE


def test_decoding_ignores_ids_past_the_vocabulary(tokenizer):
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    for stray in (tokenizer.max_token_id + 1, 2**40, -100):
        assert tokenizer.decode([*ids[:2], stray, *ids[2:]]) == PROSE
        assert tokenizer.decode(stray) == ""
    assert tokenizer.convert_ids_to_tokens(tokenizer.max_token_id + 1) is None
    tokens = tokenizer.convert_ids_to_tokens([*ids, tokenizer.max_token_id + 1])
    assert tokenizer.convert_tokens_to_string(tokens) == PROSE


def test_cleaning_up_spaces(subject):
    ids = subject.tokenizer.encode("wait , go .", add_special_tokens=False)
    assert subject.tokenizer.decode(ids, clean_up_tokenization_spaces=False) == "wait , go ."
    expected = "wait, go."
    if isinstance(subject.tokenizer, TokenizersBackend):  # newer transformers leave BPE's spaces alone
        expected = TokenizersBackend.decode(subject.tokenizer, ids, clean_up_tokenization_spaces=True)
    assert subject.tokenizer.decode(ids, clean_up_tokenization_spaces=True) == expected


def test_tokens_and_ids(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=False)
        tokens = tokenizer.convert_ids_to_tokens(ids)
        assert tokenizer.convert_tokens_to_ids(tokens) == ids
        assert tokenizer.convert_tokens_to_string(tokens) == tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    assert tokenizer.convert_ids_to_tokens([tokenizer.eos_token_id], skip_special_tokens=True) == []


def test_vocabulary(subject):
    tokenizer = subject.tokenizer
    vocab = tokenizer.get_vocab()
    assert tokenizer.convert_ids_to_tokens(list(vocab.values())) == list(vocab)
    assert tokenizer.max_token_id == max(vocab.values()) == len(tokenizer) - 1
    assert tokenizer.vocab_size <= len(tokenizer)
    assert len(vocab) == len(tokenizer) or subject.name == "kimi_audio"  # whose special ids have gaps
    assert tokenizer.get_added_vocab().items() <= vocab.items()


def test_callers_cannot_spoil_the_cache(tokenizer):
    def read():
        return (
            tokenizer.get_vocab(),
            tokenizer.get_added_vocab(),
            tokenizer.all_special_ids,
            tokenizer.all_special_tokens,
        )

    sizes = [len(value) for value in read()]
    for value in read():
        value.clear()
    assert [len(value) for value in read()] == sizes


def test_special_ids(tokenizer):
    assert tokenizer.convert_tokens_to_ids(tokenizer.all_special_tokens) == tokenizer.all_special_ids
    assert tokenizer.eos_token_id in tokenizer.all_special_ids
    assert {tokenizer.bos_token_id, tokenizer.pad_token_id} <= {None, *tokenizer.all_special_ids}


def test_chat(subject):
    tokenizer, messages = subject.tokenizer, copy.deepcopy(CHAT)
    text = tokenizer.apply_chat_template(messages, tokenize=False, **subject.chat_options)
    ids = tokenizer.apply_chat_template(conversation=messages, tokenize=True, **subject.chat_options)
    assert isinstance(text, str)
    assert all(message["content"] in text for message in CHAT)
    assert type(ids) is list
    assert {type(index) for index in ids} == {int}
    assert tokenizer.encode(text, add_special_tokens=False) == ids
    options = {"tokenize": True, "truncation": True, "max_length": 7}
    assert tokenizer.apply_chat_template(messages, **options, **subject.chat_options) == ids[-7:]
    assert messages == CHAT
    with pytest.raises(TypeError, match="list of messages"):
        tokenizer.apply_chat_template("hello", **subject.chat_options)


@pytest.mark.parametrize("name", ["byte_level", "byte_fallback", "tekken", "spm_v3", "deepseek_v32", "deepseek_v4"])
def test_one_bos_however_a_chat_is_encoded(subjects, name):
    tokenizer = subjects(name).tokenizer
    ids, text = tokenizer.apply_chat_template(CHAT), tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert ids[0] == tokenizer.bos_token_id
    assert ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer.encode(text) == tokenizer(text)["input_ids"] == ids
    assert tokenizer([text, PROSE])["input_ids"] == [ids, tokenizer.encode(PROSE)]
    assert tokenizer.encode(PROSE)[0] == tokenizer.bos_token_id


def test_a_typed_marker_can_stay_text(subject):
    tokenizer, text = subject.tokenizer, f"say {subject.marker} twice"
    marker_id = tokenizer.convert_tokens_to_ids(subject.marker)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    ids = tokenizer.encode(text, **options)
    assert marker_id not in ids
    assert tokenizer([text], **options)["input_ids"] == [ids]
    assert subject.name == "t5" or tokenizer.decode(ids, skip_special_tokens=True) == text  # T5 has no "<"
    assert marker_id in tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)


def test_a_marker_typed_into_a_chat_can_stay_text(subject):
    tokenizer = subject.tokenizer
    marker_id = tokenizer.convert_tokens_to_ids(subject.marker)

    def apply(messages, **options):
        return tokenizer.apply_chat_template(messages, **({"tokenize": True} | subject.chat_options | options))

    typed = [*CHAT[:2], {"role": "user", "content": f"say {subject.marker} twice"}]
    ids = apply(typed, split_special_tokens=True)
    assert ids.count(marker_id) == apply(CHAT).count(marker_id)
    for ending in ("", "<", "<|", "[", subject.marker[:-1], "< \n"):
        untyped = [{**message, "content": f"1 {ending}"} for message in CHAT]
        assert apply(untyped, split_special_tokens=True) == apply(untyped)
    if subject.is_lossless:
        assert tokenizer.decode(ids) == apply(typed, tokenize=False)


def test_a_pickled_tokenizer_works(subject):
    tokenizer, twin = subject.tokenizer, pickle.loads(pickle.dumps(subject.tokenizer))
    assert type(twin) is type(tokenizer)
    assert twin(TEXTS, max_length=9)["input_ids"] == tokenizer(TEXTS, max_length=9)["input_ids"]
    assert twin.decode(twin.encode(TEXTS[1])) == tokenizer.decode(tokenizer.encode(TEXTS[1]))
    options = subject.chat_options
    assert twin.apply_chat_template(CHAT, **options) == tokenizer.apply_chat_template(CHAT, **options)
    assert (twin.max_token_id, twin.all_special_ids) == (tokenizer.max_token_id, tokenizer.all_special_ids)


def test_threads_get_the_serial_results(subject):
    tokenizer, text = subject.tokenizer, f"{PROSE} {subject.marker} " * 8
    calls = [
        lambda: tokenizer.encode(text),
        lambda: tokenizer.encode(text, truncation=True, max_length=8),
        lambda: tokenizer(text, truncation=True, max_length=20)["input_ids"],
        lambda: tokenizer(text, max_length=30, return_attention_mask=False)["input_ids"],
        lambda: tokenizer.encode(text, split_special_tokens=True),
        lambda: tokenizer([text, PROSE], padding=tokenizer.pad_token_id is not None)["input_ids"],
        lambda: tokenizer.apply_chat_template(CHAT, tokenize=True, **subject.chat_options),
        lambda: tokenizer.decode(tokenizer.encode(PROSE)),
    ]
    serial = [call() for call in calls]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda call: call(), calls * 90))
    finally:
        sys.setswitchinterval(interval)
    assert results == serial * 90
