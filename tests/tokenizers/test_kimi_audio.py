"""Kimi-Audio's files, special tokens and chat."""

import pytest

from pyops.tokenizers import get_tokenizer

from .checkpoints import KIMI_SPECIALS, write_json, write_ranks

pytest.importorskip("tiktoken")

TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab", b"bc", b"xyz"]


def load(source, **options):
    return get_tokenizer(source, tokenizer_mode="kimi_audio", **options)


@pytest.fixture
def kimi(subjects):
    return subjects("kimi_audio").tokenizer


def test_special_tokens(kimi):
    assert kimi.encode("".join(KIMI_SPECIALS)) == list(KIMI_SPECIALS.values())
    assert (kimi.bos_token_id, kimi.eos_token_id, kimi.pad_token_id) == (151643, 151644, 151644)
    assert kimi.convert_tokens_to_ids("no such token") == 151644
    assert kimi.vocab_size == 151681
    assert kimi.num_special_tokens_to_add() == 0
    assert kimi.decode([*KIMI_SPECIALS.values(), 151650], skip_special_tokens=True) == ""


def test_merges_go_by_rank_and_whole_pieces_win(tmp_path):
    tokenizer = load(write_ranks(tmp_path / "any.name", TOKENS))
    assert tokenizer.encode("abc") == [256, ord("c")]
    assert tokenizer.encode("xyz") == [258]


def test_which_file_is_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither tiktoken\.model nor tokenizer\.model"):
        load(tmp_path)
    write_ranks(tmp_path / "tokenizer.model", TOKENS[:256])
    assert len(load(tmp_path)) == 256
    write_ranks(tmp_path / "tiktoken.model", TOKENS)
    assert len(load(tmp_path)) == 259


def test_the_config_is_optional_and_sits_beside_the_file(tmp_path):
    path = write_ranks(tmp_path / "tiktoken.model", TOKENS)
    assert load(path).encode("[EOS]") == list(b"[EOS]")
    listed = {"300": {"content": "[EOS]"}, "301": {"content": "[EOS]!"}, "400": {}, "401": {"content": ""}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": listed})
    tokenizer = load(path)
    assert (tokenizer.encode("[EOS][EOS]!"), tokenizer.eos_token_id, tokenizer.vocab_size) == ([300, 301], 300, 302)


def test_files_as_windows_tools_save_them(tmp_path):
    path = write_ranks(tmp_path / "tiktoken.model", TOKENS)
    path.write_text(path.read_text().replace(" ", "\t").replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n")
    config = '{"added_tokens_decoder": {"300": {"content": "[EOS]"}}}'
    (tmp_path / "tokenizer_config.json").write_text(config, encoding="utf-16")
    assert load(tmp_path).encode("ab[EOS]") == [256, 300]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"YQ== 0\nYg==\n", "line 2: expected base64"),
        (b"\n\x0e\n\x05<unk>\x15 0", "line 2: expected base64"),
        (b"YQ== 0\nYg== 0\n", "line 2: .*twice"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n", "no tokens"),
    ],
)
def test_a_damaged_vocabulary(tmp_path, content, cause):
    (tmp_path / "tiktoken.model").write_bytes(content)
    with pytest.raises(ValueError, match=rf"tiktoken\.model.*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize("listed", [{"x": {"content": "a"}}, {"300": "a"}, {"5": {"content": "a"}}, ["a"]])
def test_a_damaged_config(tmp_path, listed):
    write_ranks(tmp_path / "tiktoken.model", TOKENS)
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": listed})
    with pytest.raises(ValueError, match="added_tokens_decoder"):
        load(tmp_path)


def test_bad_input(kimi, tmp_path):
    with pytest.raises(ValueError, match="text pairs"):
        kimi("a", "b")
    with pytest.raises(TypeError, match="text must be a string"):
        kimi.encode(b"a")
    path = write_ranks(tmp_path / "tiktoken.model", [b"a"])
    with pytest.raises(ValueError, match="byte 0x62"):
        load(path).encode("ab")
    with pytest.raises(ValueError, match="truncation_side"):
        load(path, truncation_side="middle")


def test_chat(kimi):
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    expected = "<|im_kimia_user_msg_start|>u<|im_msg_end|><|im_kimia_assistant_msg_start|>a<|im_kimia_text_eos|>"
    with pytest.warns(UserWarning, match="message 0: .* leaves out system"):
        assert kimi.apply_chat_template(messages, chat_template="customary") == expected
    with pytest.raises(ValueError, match="no place for tools"):
        kimi.apply_chat_template(messages[1:], [{"name": "f"}], chat_template="customary")
    with pytest.raises(ValueError, match="content that is a string"):
        kimi.apply_chat_template([{"role": "user", "content": [{"text": "a"}]}], chat_template="customary")
    template = "{{ messages | length }} {{ tools[0].name }} {{ mood }} {{ add_generation_prompt }}"
    assert kimi.apply_chat_template(messages, [{"name": "f"}], chat_template=template, mood="calm") == "3 f calm False"
    with pytest.raises(ValueError, match="no chat template"):
        kimi.apply_chat_template(messages)
