"""The `hf` mode: which class loads, damaged files, the caches, and staying a transformers tokenizer."""

import copy
import itertools
import json
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    NllbTokenizer,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from pyops.tokenizers import Detokenizer, TokenizerLike, get_tokenizer

from . import checkpoints
from .checkpoints import PROSE, SMOL, TEXTS, write_json

CHAT = [{"role": "user", "content": "hello"}]


def assert_loads_as_stored(folder):
    tokenizer, stored = get_tokenizer(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [tokenizer.encode(text) for text in TEXTS] == [stored.encode(text).ids for text in TEXTS]
    assert tokenizer.decode(tokenizer.encode("hello world"), skip_special_tokens=True) == "hello world"
    return tokenizer


@pytest.mark.parametrize("model_type", [None, "llama", "unheard_of"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GemmaTokenizer", "BertTokenizer", "T5Tokenizer", "Absent"])
def test_a_mislabelled_byte_level_file(tmp_path, label, model_type):
    checkpoints.byte_level(tmp_path, tokenizer_class=label)
    if model_type:
        write_json(tmp_path / "config.json", {"model_type": model_type})
    assert_loads_as_stored(tmp_path)


def test_a_sentencepiece_file_labelled_byte_level(tmp_path):
    assert_loads_as_stored(checkpoints.byte_fallback(tmp_path, tokenizer_class="GPT2Tokenizer"))


def test_a_byte_level_file_labelled_with_another_pattern(tmp_path):
    assert_loads_as_stored(checkpoints.byte_level(tmp_path, pattern=r"\S+\s?|\s", tokenizer_class="GPT2Tokenizer"))


def test_a_right_label_keeps_its_class(tmp_path):
    assert isinstance(get_tokenizer(checkpoints.byte_fallback(tmp_path / "a")), LlamaTokenizer)
    folder = checkpoints.byte_level(tmp_path / "b", tokenizer_class="GPT2Tokenizer")
    assert isinstance(get_tokenizer(folder, add_prefix_space=True), GPT2Tokenizer)


@pytest.mark.parametrize("model_type", ["internlm2", "step3_vl", "step3p7", "unlimited-ocr"])
def test_model_types_known_to_be_mislabelled(tmp_path, model_type):
    checkpoints.byte_fallback(tmp_path, auto_map={"AutoTokenizer": ["absent.Slow", "absent.Fast"]})
    write_json(tmp_path / "config.json", {"model_type": model_type, "auto_map": {"AutoConfig": "absent.Config"}})
    assert type(assert_loads_as_stored(tmp_path)).__name__ == "TokenizersBackend"


def test_an_adapter_folder_has_no_config(folder):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    assert_loads_as_stored(folder)


def test_a_transformers_class_as_tokenizer_cls(tmp_path):
    tokenizer = get_tokenizer(checkpoints.byte_fallback(tmp_path), tokenizer_cls=TokenizersBackend)
    assert isinstance(tokenizer, TokenizerLike)
    assert not isinstance(tokenizer, LlamaTokenizer)


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    auto_map = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    folder = checkpoints.byte_level(tmp_path / "remote", tokenizer_class="OwnTokenizer", auto_map=auto_map)
    write_json(folder / "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}})
    witness = tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import PreTrainedConfig, TokenizersBackend\n"
        f"open({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(PreTrainedConfig): model_type = 'own'\n"
        "class OwnTokenizer(TokenizersBackend): pass\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    for options in ({}, {"trust_remote_code": None}):
        with pytest.raises(ValueError, match="trust_remote_code"):
            get_tokenizer(folder, **options)
    with pytest.raises(TypeError, match="trust_remote_code"):
        get_tokenizer(folder, trust_remote_code="false")
    assert not witness.exists()

    tokenizer = get_tokenizer(folder, trust_remote_code=True)
    assert witness.exists()
    assert type(tokenizer).__name__ == "OwnTokenizer"
    assert pickle.loads(pickle.dumps(tokenizer)).encode(PROSE) == tokenizer.encode(PROSE)


def test_a_slow_tokenizer_warns_and_works(tmp_path):
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})
    with pytest.warns(UserWarning, match="slow tokenizer"):
        tokenizer = get_tokenizer(tmp_path)
    library, text = AutoTokenizer.from_pretrained(tmp_path), TEXTS[1]
    assert pickle.loads(pickle.dumps(tokenizer))([text, "a"]) == library([text, "a"])
    assert "".join(map(Detokenizer(tokenizer).push, tokenizer.encode(text))) == text
    assert tokenizer.add_tokens(["<a>", "<b>"]) == library.add_tokens(["<a>", "<b>"])
    assert (len(tokenizer), tokenizer.get_vocab()) == (len(library), library.get_vocab())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_tools_save_them(folder, encoding):
    write_json(folder / "config.json", {"model_type": "llama"})
    (folder / "chat_template.jinja").write_text("é{{ messages[0].content }}", encoding="utf-8")
    expected = get_tokenizer(folder).apply_chat_template(CHAT)
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    tokenizer = get_tokenizer(folder)
    assert tokenizer.apply_chat_template(CHAT) == expected
    assert tokenizer.name_or_path == str(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), ('{"a": ', "not valid JSON"), ("[]", "object")],
)
def test_a_damaged_file_is_named(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(ValueError, match=f"/{name} .*{cause}"):
        get_tokenizer(folder)


def test_a_tokenizer_json_that_describes_no_tokenizer(folder):
    write_json(folder / "tokenizer.json", {"hello": 1})
    with pytest.raises(ValueError, match=r"/tokenizer\.json "):
        get_tokenizer(folder)


@pytest.mark.parametrize("model_type", [None, "gpt2", "llama", "t5", "bert"])
def test_a_folder_without_a_tokenizer(tmp_path, model_type):
    if model_type:
        write_json(tmp_path / "config.json", {"model_type": model_type})
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        get_tokenizer(tmp_path)


def test_bad_names(folder):
    with pytest.raises(FileNotFoundError, match="not an existing file or folder"):
        get_tokenizer(folder / "absent")
    with pytest.raises(ValueError, match="pass the folder"):
        get_tokenizer(folder / "tokenizer.json")
    with pytest.raises(TypeError, match="tokenizer_name"):
        get_tokenizer(None)
    with pytest.raises(TypeError, match="tokenizer_cls"):
        get_tokenizer(folder, tokenizer_cls="GPT2Tokenizer")


def test_the_vocabulary_is_read_once(folder, monkeypatch):
    tokenizer = get_tokenizer(folder)
    before = tokenizer.get_vocab(), tokenizer.all_special_ids, len(tokenizer), tokenizer.eos_token_id
    tokenizer.decode([9], clean_up_tokenization_spaces=True)
    tokenizer.convert_tokens_to_string(["a"])
    tokenizer.padding_side = "left"
    monkeypatch.setitem(vars(tokenizer), "_tokenizer", None)
    assert (tokenizer.get_vocab(), tokenizer.all_special_ids, len(tokenizer), tokenizer.eos_token_id) == before


def test_the_caches_follow_changes(folder):
    tokenizer = get_tokenizer(folder)
    size, _, _ = len(tokenizer), tokenizer.max_token_id, tokenizer.all_special_ids
    tokenizer.add_tokens(["<new>"])
    assert (len(tokenizer), tokenizer.max_token_id, tokenizer.get_vocab()["<new>"]) == (size + 1, size, size)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    assert size + 1 in tokenizer.all_special_ids
    assert tokenizer.pad_token_id != tokenizer.eos_token_id
    tokenizer.pad_token = tokenizer.eos_token
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    tokenizer.pad_token_id = size
    assert (tokenizer.pad_token, tokenizer.pad_token_id) == ("<new>", size)


def test_encoding_follows_changes(tmp_path):
    folder = checkpoints.byte_fallback(tmp_path, pad_token="</s>")
    tokenizer, library = get_tokenizer(folder), AutoTokenizer.from_pretrained(folder, truncation_side="left")

    def results(t):
        texts = [f"{PROSE}<new>", "a"]
        return t.encode(texts[0]), t(texts, padding=True, truncation=True, max_length=9), t(texts, texts)

    for change in (
        lambda t: t.add_tokens([AddedToken("<new>", lstrip=True)]),
        lambda t: setattr(t, "truncation_side", "right"),
        lambda t: setattr(t, "padding_side", "right" if t.padding_side == "left" else "left"),
        lambda t: setattr(t, "add_eos_token", True),
        lambda t: setattr(t, "eos_token", "<new>"),
        lambda t: t.update_post_processor(),
        lambda t: None,
    ):
        assert results(tokenizer) == results(library)
        change(tokenizer)
        change(library)


BACKEND_EDITS = {
    "normalizer": lambda backend: setattr(backend, "normalizer", normalizers.Lowercase()),
    "pre_tokenizer": lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "post_processor": lambda backend: setattr(backend, "post_processor", processors.ByteLevel()),
    "model": lambda backend: setattr(backend, "model", models.BPE(backend.get_vocab(), [])),
    "tokens": lambda backend: backend.add_tokens(["<new>"]),
    "settings": lambda backend: (backend.enable_truncation(3), backend.enable_padding(length=99)),
}


@pytest.mark.parametrize("way", ["attribute", "kept", "fastokens"])
@pytest.mark.parametrize("edit", BACKEND_EDITS)
def test_edits_to_the_backend_are_seen(folder, monkeypatch, edit, way):
    if way == "fastokens":
        pytest.importorskip("fastokens")
        monkeypatch.setenv("PYOPS_USE_FASTOKENS", "1")
    tokenizer, library = get_tokenizer(folder), AutoTokenizer.from_pretrained(folder, truncation_side="left")
    backend, text = tokenizer.backend_tokenizer, "hello WORLD<new>"

    def results(t):
        plain = t.encode(text), t.tokenize(text), t(text, max_length=7), t(text, text), t(text, return_length=True)
        if way == "kept":
            return plain
        return *plain, t.encode(text, split_special_tokens=True), t(text_target=text), len(t), t.get_vocab()

    assert results(tokenizer) == results(library)
    BACKEND_EDITS[edit](backend if way == "kept" else tokenizer.backend_tokenizer)
    BACKEND_EDITS[edit](library.backend_tokenizer)
    assert results(tokenizer) == results(library)


def test_threads_can_share_shallow_copies(folder):
    tokenizer = get_tokenizer(folder)
    twins, sizes = [tokenizer, copy.copy(tokenizer)], [3, 4, 5, 6] * 100
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda size: len(twins[size % 2].encode(PROSE * 9, max_length=size)), sizes)) == sizes


def test_a_text_too_long_for_the_model_is_reported(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    tokenizer = get_tokenizer(folder, model_max_length=7)
    tokenizer.encode(PROSE, verbose=False)
    assert len(tokenizer(PROSE, truncation=True).input_ids) == 7
    assert "maximum length" not in caplog.text
    assert len(tokenizer.encode(PROSE)) > 7
    assert "maximum length, 7" in caplog.text


def test_decoding_a_batch_of_padded_labels(folder):
    tokenizer = get_tokenizer(folder)
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    assert tokenizer.batch_decode(np.array([[*ids, -100], [-100, *ids]])) == [PROSE, PROSE]


def test_it_is_still_a_transformers_tokenizer(tmp_path):
    folder = checkpoints.byte_fallback(tmp_path / "in", pad_token="</s>")
    tokenizer, library = get_tokenizer(folder), AutoTokenizer.from_pretrained(folder, truncation_side="left")
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    options = {"return_offsets_mapping": True, "padding": True, "truncation": "only_first", "max_length": 30}
    assert tokenizer([PROSE, "a"], ["b", "c"], **options) == library([PROSE, "a"], ["b", "c"], **options)
    assert tokenizer.tokenize(PROSE) == library.tokenize(PROSE)
    assert tokenizer.encode(PROSE, None, True, False, True, 5) == library.encode(PROSE, None, True, False, True, 5)
    assert tokenizer.apply_chat_template(CHAT, return_dict=True) == library.apply_chat_template(CHAT, return_dict=True)
    tokenizer.max_chars_per_token = 9  # as vLLM does
    for twin in (copy.copy(tokenizer), copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert isinstance(twin, TokenizersBackend)
        assert twin.max_chars_per_token == 9
        assert len({twin, tokenizer}) == 2
        assert twin.encode(PROSE) == library.encode(PROSE)

    tokenizer.save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["tokenizer_class"] == "LlamaTokenizer"
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(PROSE) == library.encode(PROSE)


@pytest.mark.parametrize(
    "name", ["byte_level", *(pytest.param(name, marks=pytest.mark.hub) for name in ("smol", "t5"))]
)
def test_calls_equal_transformers(subjects, name):
    tokenizer = subjects(name).tokenizer
    library = AutoTokenizer.from_pretrained(subjects(name).source, truncation_side="left")
    for texts, options in itertools.product(
        ([PROSE], [""], [TEXTS], [tuple(TEXTS)], [PROSE, "a"], [PROSE, ""], [TEXTS, TEXTS[::-1]]),
        (
            {},
            {"add_special_tokens": False, "max_length": 5},
            {"truncation": True, "return_offsets_mapping": True, "return_attention_mask": False},
            {"truncation": "only_first", "max_length": 300},
            {"return_token_type_ids": True, "return_special_tokens_mask": True},
            {"padding": True, "return_tensors": "np"},
            {"padding": True, "truncation": True, "max_length": 9, "verbose": False},
            {"padding": "max_length", "truncation": True, "max_length": 9},
            {"return_length": True, "return_offsets_mapping": True, "padding": True, "pad_to_multiple_of": 8},
            {"return_overflowing_tokens": True, "max_length": 99, "stride": 2},
        ),
    ):
        ours, theirs = tokenizer(*texts, **options), library(*texts, **options)
        np.testing.assert_equal(list(ours.items()), list(theirs.items()))
        assert [(row.offsets, row.word_ids) for row in ours.encodings] == [
            (row.offsets, row.word_ids) for row in theirs.encodings
        ]


def test_without_a_chat_template_a_typed_bos_is_left_alone(tmp_path):
    tokenizer = get_tokenizer(checkpoints.byte_level(tmp_path, chat_template=None))
    assert tokenizer.encode("<s>hello").count(tokenizer.bos_token_id) == 2


def test_one_bos_with_a_template_given_in_the_call(tmp_path):
    tokenizer = get_tokenizer(checkpoints.byte_level(tmp_path, chat_template=None))
    ids = tokenizer.apply_chat_template(CHAT, chat_template=checkpoints.CHATML)
    text = tokenizer.apply_chat_template(CHAT, chat_template=checkpoints.CHATML, tokenize=False)
    assert ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer.encode(text) == tokenizer(text).input_ids == tokenizer.encode([text, text])[1] == ids


def test_one_bos_when_offsets_are_wanted(folder):
    tokenizer = get_tokenizer(folder)
    assert tokenizer("<s>hello", return_offsets_mapping=True).input_ids.count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("options", [{}, {"return_offsets_mapping": True}])
def test_a_bos_that_stays_text_is_no_prompts(folder, options):
    tokenizer = get_tokenizer(folder)
    ids = tokenizer("<s>hello", split_special_tokens=True, **options).input_ids
    assert ids == [tokenizer.bos_token_id, *tokenizer.encode("<s>hello", None, False, split_special_tokens=True)]


def test_a_marker_split_between_blocks_stays_text(folder):
    tokenizer = get_tokenizer(folder)
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("a <|im_", "end|> b")]}]
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert tokenizer.apply_chat_template(messages).count(end) == 2
    assert tokenizer.apply_chat_template(messages, split_special_tokens=True).count(end) == 1


@pytest.mark.parametrize("strips", [{}, {"lstrip": True}, {"rstrip": True}], ids=str)
@pytest.mark.parametrize("spaces", ["first", "always", "never", "normalizer"])
def test_typed_text_is_encoded_in_its_place(tmp_path, spaces, strips):
    """The ids are those of a tokenizer that never had the typed marker, however it treats spaces."""

    def load(name, more_markers):
        backend = Tokenizer.from_file(str(checkpoints.byte_fallback(tmp_path / name) / "tokenizer.json"))
        if spaces == "normalizer":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.pre_tokenizer = None
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces, split=False)
        backend.add_tokens([AddedToken("<tool>", normalized=False)])
        markers = ["<|im_start|>", "<|im_end|>", *more_markers]
        backend.add_special_tokens([AddedToken(marker, normalized=False, special=True, **strips) for marker in markers])
        return get_tokenizer(checkpoints.save(tmp_path / name, backend, chat_template=checkpoints.CHATML))

    tokenizer, without = load("with", ["<|typed|>"]), load("without", [])
    for text in ("1 <", "<|typed|>", " a <|typed|> <tool> b ", "<|typed|> <|im_"):
        for template in (None, "{{ messages[0].content }}<|im_end|>{{ messages[0].content }}"):
            chat = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(chat, chat_template=template, split_special_tokens=True)
            assert ids == without.apply_chat_template(chat, chat_template=template)


def test_typed_markers_in_a_vocabulary_with_gaps(tmp_path):
    backend = Tokenizer(models.BPE({"<s>": 0, "<": 1, "s": 2, ">": 3, "a": 5}, []))
    template = "<s>{{ messages[0].content }}"
    tokenizer = get_tokenizer(checkpoints.save(tmp_path, backend, bos_token="<s>", chat_template=template))
    chat = [{"role": "user", "content": "a<s>"}]
    assert tokenizer.apply_chat_template(chat, split_special_tokens=True) == [0, 5, 1, 2, 3]


@pytest.mark.parametrize("options", [{"max_length": 5}, {"max_length": 5, "truncation": True}], ids=str)
def test_keeping_markers_text_truncates_as_transformers_does(folder, options):
    theirs = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    expected = theirs.apply_chat_template(CHAT, return_dict=False, **options)
    assert get_tokenizer(folder).apply_chat_template(CHAT, split_special_tokens=True, **options) == expected


def test_splitting_by_default_leaves_the_templates_markers(folder):
    tokenizer = get_tokenizer(folder, split_special_tokens=True)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") not in tokenizer.encode("<|im_end|>")
    assert tokenizer.apply_chat_template(CHAT) == get_tokenizer(folder).apply_chat_template(CHAT)


@pytest.mark.parametrize(
    "options", [{"tokenize": False}, {"return_dict": True}, {"return_tensors": "pt"}, {"padding": True}]
)
def test_keeping_markers_text_needs_a_list_of_ids(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        get_tokenizer(folder).apply_chat_template(CHAT, split_special_tokens=True, **options)


@pytest.fixture
def translator(tmp_path):
    vocab = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *sorted(set(PROSE))])}
    NllbTokenizer(vocab, src_lang="eng_Latn", tgt_lang="ces_Latn").save_pretrained(tmp_path)
    return get_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)


def test_threads_keep_a_translators_languages_apart(translator):
    tokenizer, library = translator
    calls = [
        lambda t: t(text_target=PROSE * 20).input_ids,
        lambda t: t.encode(PROSE * 20),
        lambda t: dict(t([PROSE], text_target=[PROSE])),
        lambda t: t(PROSE).input_ids,
    ]
    serial = [call(library) for call in calls]
    assert serial[0][0] != serial[1][0]
    for shared in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda call, t=shared: call(t), calls * 100)) == serial * 100


def test_a_translator_can_change_its_language(translator):
    tokenizer, library = translator
    for language in ("ces_Latn", "fra_Latn"):
        tokenizer.src_lang = library.src_lang = language
        assert tokenizer.encode(PROSE) == tokenizer(PROSE).input_ids == library.encode(PROSE)


def test_a_failed_call_leaves_the_source_language(translator):
    tokenizer, library = translator
    with pytest.raises(ValueError, match="must be of type"):
        tokenizer(text_target=5)
    assert tokenizer.encode(PROSE) == library.encode(PROSE)


def test_threads_do_not_wait_for_each_other(folder):
    together = threading.Barrier(3, timeout=60)

    class Meeting(TokenizersBackend):
        def __call__(self, *args, **options):
            together.wait()
            return super().__call__(*args, **options)

    tokenizer = get_tokenizer(folder, tokenizer_cls=Meeting)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda size: len(tokenizer(PROSE, max_length=size).input_ids), [3, 4, 5])) == [3, 4, 5]


@pytest.mark.hub
def test_smollm2s_own_template(subjects):
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert subjects("smol").tokenizer.apply_chat_template(CHAT, add_generation_prompt=True) == expected
