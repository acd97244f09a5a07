"""Modes, the resolution of arguments, and the caches."""

import contextlib
import functools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig, PreTrainedConfig

import pyops
from pyops.tokenizers import (
    TokenizerLike,
    TokenizerRegistry,
    cached_get_tokenizer,
    cached_resolve_tokenizer_args,
    cached_tokenizer_from_config,
    get_tokenizer,
    resolve_tokenizer_args,
    tokenizer_args_from_config,
)
from tests.forked import run_forked

from . import checkpoints


class Recorder(SimpleNamespace):
    is_fast = True

    @classmethod
    def from_pretrained(cls, name, *args, **kwargs):
        return cls(name=name, args=args, kwargs=kwargs)


@pytest.fixture
def registry():
    return type(TokenizerRegistry)()


def test_a_registered_mode_gets_the_arguments(monkeypatch):
    monkeypatch.setattr(TokenizerRegistry, "tokenizers", dict(TokenizerRegistry.tokenizers))
    TokenizerRegistry.register("recorder", __name__, "Recorder")
    loaded = pyops.get_tokenizer("a/b", 1, tokenizer_mode="recorder", revision="v2", colour="red")
    common = {"trust_remote_code": False, "download_dir": None, "truncation_side": "left"}
    assert loaded == Recorder(name="a/b", args=(1,), kwargs=common | {"revision": "v2", "colour": "red"})
    assert TokenizerRegistry.load_tokenizer("recorder", "c", d=1) == Recorder(name="c", args=(), kwargs={"d": 1})


def test_the_table_of_modes(registry):
    registry.register("registered", __name__, "Recorder")
    assert registry.tokenizers["registered"] == (__name__, "Recorder")
    registry.tokenizers["assigned"] = registry.tokenizers["hf"]
    assert registry.load_tokenizer_cls("assigned") is registry.load_tokenizer_cls("hf")


def test_a_mode_is_imported_on_first_use(registry):
    registry.register("late", "no_such_module", "Tokenizer")
    with pytest.raises(ImportError, match="no_such_module"):
        registry.load_tokenizer_cls("late")
    registry.register("misnamed", __name__, "Absent")
    with pytest.raises(ImportError, match="Absent"):
        registry.load_tokenizer_cls("misnamed")


def test_importing_the_package_imports_no_mode():
    heavy = {"transformers", "tokenizers", "mistral_common", "tiktoken", "fastokens", "modelscope"}
    script = f"import sys, pyops.tokenizers; assert not {heavy} & set(sys.modules)"
    run_forked(script)


def test_registering_again_warns_and_replaces(registry):
    with pytest.warns(UserWarning, match="'hf' is already registered"):
        registry.register("hf", __name__, "Recorder")
    assert registry.load_tokenizer_cls("hf") is Recorder


def test_bad_registrations(registry):
    with pytest.raises(ValueError, match="reserved"):
        registry.register("auto", __name__, "Recorder")
    with pytest.raises(TypeError, match="class_name"):
        registry.register("mine", __name__, Recorder)


def test_an_unknown_mode_lists_the_known_ones(folder):
    with pytest.raises(ValueError, match=r"'nope'.*deepseek_v32, deepseek_v4, harmony, hf, kimi_audio, mistral"):
        get_tokenizer(folder, tokenizer_mode="nope")


def test_other_packages_add_modes(registry, tmp_path, monkeypatch):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    points = f"[pyops.tokenizers]\nmine = {__name__}:Recorder\nbroken = absent:Thing\nhf = {__name__}:Recorder\n"
    (metadata / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="'hf' is taken"):
        assert "mine" in registry.tokenizers
    assert registry.load_tokenizer_cls("mine") is Recorder
    assert registry.load_tokenizer_cls("hf") is not Recorder


@pytest.mark.parametrize(("runner_type", "side"), [("generate", "left"), ("draft", "left"), ("pooling", "right")])
def test_the_runner_type_chooses_the_truncation_side(folder, runner_type, side):
    assert resolve_tokenizer_args(folder, 1, runner_type=runner_type) == ("hf", folder, (1,), {"truncation_side": side})
    assert get_tokenizer(folder, runner_type=runner_type).truncation_side == side
    other = "left" if side == "right" else "right"
    assert get_tokenizer(folder, runner_type=runner_type, truncation_side=other).truncation_side == other


@pytest.mark.parametrize("options", [{}, {"truncation_side": "left"}])
def test_an_unknown_runner_type(folder, options):
    with pytest.raises(ValueError, match=r"generate, draft, pooling, got 'rank'"):
        resolve_tokenizer_args(folder, runner_type="rank", **options)


def test_slow(folder):
    mode, _, _, kwargs = resolve_tokenizer_args(folder, tokenizer_mode="slow")
    assert (mode, kwargs["use_fast"]) == ("hf", False)
    assert get_tokenizer(folder, tokenizer_mode="slow").is_fast  # transformers 5 ignores the flag
    with pytest.raises(ValueError, match="use_fast"):
        resolve_tokenizer_args(folder, tokenizer_mode="slow", use_fast=True)


@pytest.mark.parametrize(
    ("files", "mode"),
    [
        ("consolidated.safetensors tekken.json", "mistral"),
        ("consolidated-00001-of-00002.safetensors tokenizer.model.v3 tokenizer.json", "mistral"),
        ("consolidated.safetensors tokenizer.model", "hf"),
        ("model.safetensors tekken.json", "hf"),
        ("consolidated.pth tekken.json", "hf"),
        ("tekken.json", "hf"),
    ],
)
def test_auto(tmp_path, files, mode):
    for name in files.split():
        (tmp_path / name).touch()
    assert resolve_tokenizer_args(tmp_path)[0] == mode


@pytest.mark.parametrize(("name", "mode"), [("byte_level", "auto"), ("spm_v3", "auto"), ("deepseek_v4", "deepseek_v4")])
def test_vllms_defaults_leave_the_choice_to_the_mode(subjects, name, mode):
    subject = subjects(name)
    loaded = get_tokenizer(subject.source, tokenizer_mode=mode, tokenizer_cls=TokenizerLike, code_revision=None)
    assert type(loaded) is type(subject.tokenizer)


def test_tokenizer_cls_overrides_the_mode():
    assert get_tokenizer("a/b", tokenizer_cls=Recorder).name == "a/b"
    assert get_tokenizer("a/b", tokenizer_cls=Recorder, tokenizer_mode="mistral").name == "a/b"


@pytest.mark.parametrize(
    ("module", "package", "variable", "mode"),
    [
        ("mistral_common", "mistral-common", None, "mistral"),
        ("tiktoken", "tiktoken", None, "kimi_audio"),
        ("fastokens", "fastokens", "PYOPS_USE_FASTOKENS", "hf"),
        ("modelscope", "modelscope", "PYOPS_USE_MODELSCOPE", "hf"),
    ],
)
def test_a_missing_extra_is_named(folder, monkeypatch, module, package, variable, mode):
    checkpoints.write_ranks(folder / "tiktoken.model", [b"a"])
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    if variable:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(ImportError, match=rf"needs {package} .*pip install 'pyops-kernels\["):
        get_tokenizer("a/b" if module == "modelscope" else folder, tokenizer_mode=mode)


def test_the_same_arguments_give_the_same_object(folder):
    first = cached_get_tokenizer(folder)
    assert cached_get_tokenizer(str(folder), tokenizer_mode="auto") is first
    assert cached_get_tokenizer(folder, runner_type="pooling") is not first
    assert cached_resolve_tokenizer_args(folder, a=[1]) is cached_resolve_tokenizer_args(folder, a=[1])
    cached_get_tokenizer.cache_clear()
    assert cached_get_tokenizer(folder) is not first


@pytest.mark.parametrize("cached", [cached_get_tokenizer, cached_resolve_tokenizer_args])
def test_cache_info_counts_as_functools_does(folder, cached):
    reference = functools.cache(cached.__wrapped__)
    cached.cache_clear()
    for runner_type in ("generate", "generate", "pooling", "unknown", "generate"):
        assert cached.cache_info()._asdict() == reference.cache_info()._asdict()
        for function in (cached, reference):
            with contextlib.suppress(ValueError):
                function(folder, runner_type=runner_type)
    assert cached.cache_info() == (2, 3, None, 2)
    cached.cache_clear()
    assert cached.cache_info() == (0, 0, None, 0)


def test_dicts_and_lists_among_the_keywords(folder):
    first = cached_get_tokenizer(folder, extra_special_tokens=["<a>"], notes={"x": [1], "y": {2}})
    assert "<a>" in first.all_special_tokens
    assert cached_get_tokenizer(folder, notes={"y": {2}, "x": [1]}, extra_special_tokens=["<a>"]) is first
    assert cached_get_tokenizer(folder, extra_special_tokens=["<b>"], notes={"x": [1], "y": {2}}) is not first


def test_the_cache_tells_similar_values_apart():
    unhashable = SimpleNamespace()
    values = [1, True, "1", [1], (1,), {1: 1}, [(1, 1)], unhashable, SimpleNamespace(a=1)]
    loaded = [cached_get_tokenizer("a/b", tokenizer_cls=Recorder, value=value) for value in values]
    assert len(set(map(id, loaded))) == len(values)
    assert cached_get_tokenizer("a/b", tokenizer_cls=Recorder, value=unhashable) is loaded[-2]


def test_threads_that_ask_at_once_share_one_tokenizer(folder):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(cached_get_tokenizer, [folder] * 8))
    assert len(set(map(id, loaded))) == 1


def test_a_failure_is_not_cached(tmp_path):
    with pytest.raises(FileNotFoundError):
        cached_get_tokenizer(tmp_path / "late")
    assert cached_get_tokenizer(checkpoints.byte_level(tmp_path / "late")).encode("hello")


def engine_config(folder, **more):
    fields = {
        "runner_type": "pooling",
        "tokenizer_mode": "auto",
        "tokenizer_revision": "v1",
        "trust_remote_code": False,
    }
    return SimpleNamespace(tokenizer=str(folder), **fields, **more)


def test_from_an_engines_config(folder):
    config = engine_config(folder)
    kwargs = {"revision": "v1", "trust_remote_code": False, "truncation_side": "right", "padding_side": "left"}
    assert tokenizer_args_from_config(config, padding_side="left") == ("hf", str(folder), (), kwargs)
    assert cached_tokenizer_from_config(config).truncation_side == "right"
    assert cached_tokenizer_from_config(config) is cached_tokenizer_from_config(engine_config(folder))
    assert cached_tokenizer_from_config(config, runner_type="draft").truncation_side == "left"
    assert cached_tokenizer_from_config(engine_config(folder, skip_tokenizer_init=True)) is None


def test_a_configs_code_revision_is_for_the_models_own_tokenizer():
    own, other = (engine_config("a/b", model=model, code_revision="v2") for model in ("a/b", "c/d"))
    own.tokenizer_mode = other.tokenizer_mode = "hf"
    assert tokenizer_args_from_config(own)[3]["code_revision"] == "v2"
    assert cached_tokenizer_from_config(own, tokenizer_cls=Recorder).kwargs["code_revision"] == "v2"
    assert cached_tokenizer_from_config(own, tokenizer_cls=Recorder, code_revision="v3").kwargs["code_revision"] == "v3"
    assert "code_revision" not in tokenizer_args_from_config(other)[3]


def test_a_custom_hf_config_is_registered(folder, monkeypatch):
    class LighthouseConfig(PreTrainedConfig):
        model_type = "lighthouse"

    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    checkpoints.write_json(folder / "config.json", {"model_type": "lighthouse"})
    for hf_config in (LlamaConfig(), LighthouseConfig(), LighthouseConfig()):
        assert cached_tokenizer_from_config(engine_config(folder, hf_config=hf_config)).encode("hello")
    assert type(AutoConfig.from_pretrained(folder)) is LighthouseConfig
    assert list(CONFIG_MAPPING._extra_content) == ["lighthouse"]


@pytest.mark.parametrize("function", [cached_get_tokenizer, cached_resolve_tokenizer_args])
def test_a_cached_function_can_go_to_a_process_pool(function):
    assert pickle.loads(pickle.dumps(function)) is function
