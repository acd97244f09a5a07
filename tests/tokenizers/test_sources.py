"""The hub, its cache and ModelScope, with the services replaced by stand-ins."""

import fnmatch
import inspect
import shutil
import socket
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
from filelock import FileLock, Timeout

from pyops.tokenizers import get_tokenizer, resolve_tokenizer_args
from tests.forked import run_forked
from tests.loader import test_hub
from tests.loader.mock_hub import REPOSITORY

from . import checkpoints
from .checkpoints import PROSE

COMMIT = "0123456789" * 4

cache, hub = test_hub.cache, test_hub.hub  # fixtures


@pytest.fixture
def upstream(tmp_path):
    """What `hub` serves."""
    return checkpoints.byte_level(tmp_path / "upstream")


@pytest.fixture
def connections(monkeypatch):
    """Cuts the network, and lists the attempts to use it."""
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("the network is down")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    huggingface_hub.close_session()  # or an open connection would be used again
    return attempts


def put_in_cache(cache, folder, revision="main", commit=COMMIT):
    repository = cache / "models--example--model"
    shutil.copytree(folder, repository / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors"))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return cache


def test_a_folder_needs_no_network(subjects, connections):
    for name in ("byte_level", "deepseek_v4"):
        subject = subjects(name)
        assert get_tokenizer(subject.source, tokenizer_mode=subject.mode).encode(PROSE)
    assert connections == []


@pytest.mark.parametrize("name", ["byte_level", "byte_fallback", "spm_v3", "deepseek_v4", "kimi_audio"])
@pytest.mark.parametrize("offline", [False, True])
def test_the_cache_stands_in_for_the_hub(subjects, tmp_path, connections, monkeypatch, name, offline):
    subject = subjects(name)
    if offline:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    mode = "auto" if subject.mode in ("hf", "mistral") else subject.mode
    cache = put_in_cache(tmp_path, subject.source, "v2")
    tokenizer = get_tokenizer("example/model", tokenizer_mode=mode, download_dir=cache, revision="v2")
    assert tokenizer.encode(PROSE) == subject.tokenizer.encode(PROSE)
    assert len(connections) <= (0 if offline else 3)  # one retried request would make six


def test_a_revision_that_is_not_cached(folder, tmp_path, connections):
    cache = put_in_cache(tmp_path / "cache", folder)
    assert get_tokenizer("example/model", download_dir=cache, revision=COMMIT, local_files_only=True).encode(PROSE)
    with pytest.raises(OSError, match=r"'v2' of it is not in .*cache.*offline"):
        get_tokenizer("example/model", download_dir=cache, revision="v2", local_files_only=True)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_code_revision_chooses_the_code(tmp_path, connections, monkeypatch, has_config, encoding):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    auto_map = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    folder = checkpoints.byte_level(tmp_path / "model", tokenizer_class="OwnTokenizer", auto_map=auto_map)
    if has_config:
        checkpoints.write_json(folder / "config.json", {"model_type": "own"})
    (folder / "chat_template.jinja").write_text("hello", encoding=encoding)
    code = "from transformers import TokenizersBackend\nclass OwnTokenizer(TokenizersBackend): edition = {}\n"
    (folder / "own.py").write_text(code.format(1))
    cache = put_in_cache(tmp_path / "cache", folder)
    (folder / "own.py").write_text(code.format(2))
    put_in_cache(cache, folder, "v2", commit="2" * 40)

    options = {"download_dir": cache, "local_files_only": True, "trust_remote_code": True}
    assert get_tokenizer("example/model", **options).edition == 1
    assert get_tokenizer("example/model", code_revision="v2", **options).edition == 2
    with pytest.raises(OSError):
        get_tokenizer("example/model", code_revision="absent", **options)


def test_a_subfolder(folder):
    assert get_tokenizer(folder.parent, subfolder=folder.name).encode(PROSE) == get_tokenizer(folder).encode(PROSE)


@pytest.mark.parametrize(
    ("weights", "mode"), [("consolidated.safetensors", "mistral"), ("a/consolidated.safetensors", "hf")]
)
def test_auto_lists_the_repository(hub, upstream, weights, mode):
    for name in (weights, "tekken.json"):
        (upstream / name).parent.mkdir(exist_ok=True)
        (upstream / name).touch()
    hub.publish(upstream, "v2")
    hub.token = "secret"
    assert resolve_tokenizer_args(REPOSITORY, revision="v2", token="secret")[0] == mode


def test_a_first_download_outlasts_a_503_and_then_loads_offline(hub, upstream, cache):
    (upstream / "additional_chat_templates").mkdir()
    (upstream / "additional_chat_templates/brief.jinja").write_text("brief")
    hub.publish(upstream)
    hub.failures = [503]
    # transformers keeps a client for the first hub that it sees, so this takes a process of its own.
    script = f"""if True:
        from pyops.tokenizers import get_tokenizer
        for offline in (False, True):
            tokenizer = get_tokenizer({REPOSITORY!r}, local_files_only=offline)
            print(tokenizer.encode({PROSE!r}), tokenizer.chat_template["brief"])
    """
    assert run_forked(script).splitlines() == [f"{get_tokenizer(upstream).encode(PROSE)} brief"] * 2
    assert hub.count_listings() == 2


@pytest.mark.hub
def test_download_dir_gets_the_tokenizer_and_no_weights(tmp_path):
    assert get_tokenizer(checkpoints.HUB["gpt2"], download_dir=tmp_path).encode("hello world") == [31373, 995]
    names = {path.name for path in tmp_path.rglob("*")}
    assert "tokenizer.json" in names
    assert "model.safetensors" not in names


@pytest.fixture
def modelscope(monkeypatch, folder, connections):
    """Records downloads, after checking each call against the real package's signature."""
    hub, api = pytest.importorskip("modelscope.hub.snapshot_download"), pytest.importorskip("modelscope.hub.api")
    service = SimpleNamespace(calls=[], files=[], on_download=lambda: None)
    download_signature, list_signature = map(inspect.signature, (hub.snapshot_download, api.HubApi().get_model_files))

    def snapshot_download(*args, **kwargs):
        service.calls.append(download_signature.bind(*args, **kwargs).arguments)
        service.on_download()
        return str(folder)

    def get_model_files(*args, **kwargs):
        list_signature.bind(*args, **kwargs)
        return [{"Path": name} for name in service.files]

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(api, "HubApi", lambda: SimpleNamespace(get_model_files=get_model_files))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("PYOPS_USE_MODELSCOPE", "1")
    return service


def test_modelscope_fetches_all_but_the_weights(modelscope, tmp_path, folder):
    assert get_tokenizer("example/model", revision="v2", download_dir=tmp_path).name_or_path == str(folder)
    (call,) = modelscope.calls
    ignored = call.pop("ignore_file_pattern")
    assert call == {
        "model_id": "example/model",
        "revision": "v2",
        "cache_dir": str(tmp_path),
        "local_files_only": False,
    }
    weights = ["model.safetensors", "pytorch_model.bin", "original/consolidated.00.pth", "model.gguf"]
    others = ["tokenizer.json", "tokenizer.model", "tokenizer.model.v3", "merges.txt", "tokenization_own.py"]
    assert [name for name in weights + others if any(fnmatch.fnmatch(name, glob) for glob in ignored)] == weights


def test_modelscope_holds_a_lock(modelscope, tmp_path):
    def try_to_lock():
        (path,) = (tmp_path / "new").glob("*.lock")
        with pytest.raises(Timeout):
            FileLock(path).acquire(timeout=0)

    modelscope.on_download = try_to_lock
    resolve_tokenizer_args("example/" + "m" * 300, download_dir=tmp_path / "new")
    assert len(modelscope.calls) == 1


def test_modelscope_offline(modelscope, monkeypatch):
    resolve_tokenizer_args("example/model", local_files_only=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    resolve_tokenizer_args("example/model")
    assert [call["local_files_only"] for call in modelscope.calls] == [True, True]


def test_modelscope_out_of_reach(modelscope, folder):
    down = ConnectionError("the network is down")
    modelscope.on_download = mock.Mock(side_effect=[down, None, down, ValueError("not cached")])
    assert resolve_tokenizer_args("example/model")[1] == str(folder)
    assert [call["local_files_only"] for call in modelscope.calls] == [False, True]
    with pytest.raises(ConnectionError):
        resolve_tokenizer_args("example/model")


def test_modelscope_has_no_code_revision(modelscope):
    with pytest.warns(UserWarning, match="code_revision is ignored"):
        resolve_tokenizer_args("example/model", code_revision="v2")


def test_modelscope_leaves_local_paths_alone(modelscope, folder):
    assert resolve_tokenizer_args(folder)[1] == folder
    assert modelscope.calls == []


def test_auto_sees_the_weights_that_modelscope_skipped(modelscope, folder):
    (folder / "tekken.json").touch()
    assert resolve_tokenizer_args("example/model")[0] == "hf"
    modelscope.files.append("consolidated.safetensors")
    assert resolve_tokenizer_args("example/model")[0] == "mistral"
