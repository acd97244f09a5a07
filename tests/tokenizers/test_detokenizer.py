"""Streaming gives the text of `decode`, whatever the ids."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from pyops.tokenizers import Detokenizer, get_tokenizer

from . import checkpoints
from .checkpoints import PROSE, TEXTS


def stream(tokenizer, ids, prompt_ids=(), **options):
    detokenizer = Detokenizer(tokenizer, prompt_ids, **options)
    return [*map(detokenizer.push, ids), detokenizer.finish()]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_join_to_the_whole(tokenizer, skip):
    for text in ["ďábelské 🌶", *TEXTS, " ".join(TEXTS), "🌶" * 40, " " * 200 + "a"]:
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id, *encode(tokenizer, text)]
        pieces = stream(tokenizer, ids, skip_special_tokens=skip)
        assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=skip)
        assert not any("\ufffd" in piece for piece in pieces)


def test_text_comes_as_soon_as_it_is_certain(tokenizer):
    detokenizer, ids, text = Detokenizer(tokenizer), encode(tokenizer, PROSE), ""
    for count, token_id in enumerate(ids, start=1):
        text += detokenizer.push(torch.tensor(token_id))
        assert text.rstrip() == tokenizer.decode(ids[:count]).rstrip()


@pytest.mark.parametrize("skip", [True, False])
def test_random_ids(subject, skip):
    tokenizer, rng = subject.tokenizer, random.Random(0)
    fragments = [encode(tokenizer, text) for text in TEXTS[1:6]]
    for _ in range(60):
        ids = []
        for _ in range(20):
            fragment = rng.choice(fragments)
            ids += fragment[rng.randrange(len(fragment)) :][:3]
            ids += rng.choice([[], [tokenizer.eos_token_id], [rng.randrange(len(tokenizer) + 30)]])
        text, whole = "".join(stream(tokenizer, ids, skip_special_tokens=skip)), tokenizer.decode(ids, skip)
        if subject.name == "byte_fallback":  # `decode` gives up on valid bytes that lie beside invalid ones
            letters = iter(text)
            assert all(letter in letters for letter in whole.replace("\ufffd", ""))
        else:
            assert text == whole


def test_real_replacement_characters_survive(tokenizer):
    for text in ("a\ufffdb", "a" + "\ufffd" * 50, "\ufffd🌶\ufffd" * 10):
        ids = encode(tokenizer, text)
        assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids, skip_special_tokens=True)


def test_only_new_text_follows_a_prompt_cut_anywhere(tokenizer):
    ids = encode(tokenizer, "ďábelské 🌶🌶 潮水 𝔘𝔫𝔦 and then some more plain words, ďábelské 🌶")
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    for cut in range(len(ids) + 1):
        shown = "".join(stream(tokenizer, ids[:cut])).rstrip("\ufffd")
        assert whole.startswith(shown)
        assert "".join(stream(tokenizer, ids[cut:], ids[:cut])) == whole[len(shown) :]


@pytest.mark.parametrize("name", ["byte_level", "byte_fallback", "spm_v3", "kimi_audio"])
def test_a_character_that_is_never_finished(subjects, name):
    tokenizer = subjects(name).tokenizer
    broken, rest = encode(tokenizer, "hello\U00010900")[:-1], encode(tokenizer, "hello world")[1:]
    assert "".join(stream(tokenizer, broken)) == tokenizer.decode(broken)
    assert tokenizer.decode(broken).endswith("\ufffd")
    # In a prompt it is not new text, and neither is a real U+FFFD.
    for prompt in (broken, encode(tokenizer, "hello\ufffd")):
        assert "".join(stream(tokenizer, [], prompt)) == ""
        assert (
            "".join(stream(tokenizer, rest, prompt)) == tokenizer.decode(prompt + rest)[len(tokenizer.decode(prompt)) :]
        )


def test_ids_without_a_token_give_no_text(tokenizer):
    ids = encode(tokenizer, "ďábelské 🌶 world")
    for stray in (tokenizer.max_token_id + 1, 2**40, -1):
        pieces = stream(tokenizer, [index for token_id in ids for index in (stray, token_id)], [stray])
        assert set(pieces[:-1:2]) == {""}
        assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_run_of_special_tokens_keeps_the_next_space(tokenizer):
    first, run = encode(tokenizer, "hello"), [tokenizer.eos_token_id] * 100
    second = encode(tokenizer, "hello world")[len(first) :]
    assert "".join(stream(tokenizer, first + run + second)) == "hello world"
    assert "".join(stream(tokenizer, second, first + run)) == " world"


def test_the_work_per_token_is_bounded(tokenizer, monkeypatch):
    stray_byte = encode(tokenizer, "\U00010900")[-1]
    ids = encode(tokenizer, " ".join(TEXTS) * 3) + [stray_byte] * 500 + [tokenizer.eos_token_id] * 500
    lengths, decode = [], type(tokenizer).decode

    def counting(self, ids, **options):
        lengths.append(len(ids))
        return decode(self, ids, **options)

    monkeypatch.setattr(type(tokenizer), "decode", counting)
    stream(tokenizer, ids, prompt_ids=ids)
    assert max(lengths) <= 96
    assert len(lengths) <= 3 * (len(ids) + 500)


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    """One token a character, and `decode` cleans up spaces."""
    backend = Tokenizer(models.Unigram([(letter, -1.0) for letter in "▁.?!,'ntmsverab"], 0, False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return get_tokenizer(checkpoints.save(tmp_path_factory.mktemp("tidy"), backend, clean_up_tokenization_spaces=True))


@given(st.lists(st.sampled_from([" ", " ", "'", " ' ", " n", "n't", "t", "s", "ve", "re", "m", ".", ",", "?", "a"])))
def test_spaces_are_cleaned_up_as_decode_does(tidy, parts):
    ids = tidy.encode("".join(parts))
    assert "".join(stream(tidy, ids)) == tidy.decode(ids)


@pytest.mark.hub
def test_word_pieces():
    tokenizer = get_tokenizer("google-bert/bert-base-uncased")
    ids = tokenizer.encode("Tokenization isn't hard , is it ? " + " ".join(TEXTS))
    assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_plain_transformers_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert "".join(stream(tokenizer, [*tokenizer.encode(TEXTS[1]), len(tokenizer)])) == TEXTS[1]
