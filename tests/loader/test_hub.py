"""A hub id as the source: against a mock hub, and a few real checkpoints."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from safetensors.torch import load_file

from pyops import stream_weights
from pyops._utils import hub as hub_client
from pyops.cli import main
from pyops.loader import CheckpointError, get_lock
from tests.forked import run_forked
from tests.gpt_oss.checkpoints import write_checkpoint
from tests.loader.mock_hub import REPOSITORY, MockHub
from tests.loader.support import BECOME_ANOTHER_USER, assert_same, run_python, save, save_index
from tests.tokenizers.checkpoints import byte_level

INDEX, A, B = "model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
TENSORS = {"a": torch.tensor([1.0]), "b": torch.tensor([2.0])}
OTHER = {"c": torch.tensor([3.0])}

# Four ranks load each revision together, and print a line each: the values or the refusal.
RANKS = """if True:
    import multiprocessing, sys
    from huggingface_hub import HfApi, hf_hub_download
    from pyops.loader import CheckpointError, stream_weights

    def load(revision, barrier):
        barrier.wait()
        try:
            outcome = [tensor.item() for _, tensor in stream_weights(sys.argv[1], revision=revision)]
        except CheckpointError as error:
            outcome = str(error).rpartition(". ")[2]
        sys.stdout.write(f"{outcome}\\n")

    context = multiprocessing.get_context("fork")
    for revision in sys.argv[2:]:
        barrier = context.Barrier(4)
        ranks = [context.Process(target=load, args=(revision, barrier)) for _ in range(4)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
"""


@pytest.fixture
def upstream(tmp_path):
    folder = tmp_path / "upstream"
    save(folder / A, {"a": TENSORS["a"]})
    save(folder / B, {"b": TENSORS["b"]})
    save_index(folder / INDEX, {"a": A, "b": f"./{B}"})
    for name in ("consolidated.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "vae/w[1].safetensors"):
        save(folder / name, OTHER)
    save(folder / "text/part/w.bin", OTHER)
    save_index(folder / "text/pytorch_model.bin.index.json", {"c": "part/w.bin"})
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(upstream, cache, monkeypatch):
    server = MockHub()
    server.publish(upstream)
    # The client reads its environment on import, so this process needs its constants changed too.
    switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in (switches | {"HF_HUB_CACHE": str(cache)}).items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    yield server
    server.stop()


@pytest.fixture
def snapshot(hub, cache):
    """The cache's folder for the main branch, after one load."""
    stream_weights(REPOSITORY)
    hub.take_downloads()
    hub.requests.clear()
    return cache / "models--owner--name/snapshots" / hub.branches["main"]


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def no_backoff(monkeypatch):
    """The client would wait a second before it retries."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def cut_short(path):
    os.truncate(path, path.stat().st_size - 2)


@pytest.mark.parametrize(
    ("options", "files", "tensors"),
    [
        ({}, [A, B, INDEX], TENSORS),
        ({"key_filter": lambda name: name == "b"}, [B, INDEX], {"b": TENSORS["b"]}),
        ({"key_filter": lambda name: False}, [INDEX], {}),
        ({"variant": "fp16"}, ["model.fp16.safetensors"], OTHER),
        ({"subfolder": "vae"}, ["vae/w[1].safetensors"], OTHER),
        ({"subfolder": "./text/"}, ["text/part/w.bin", "text/pytorch_model.bin.index.json"], OTHER),
    ],
)
def test_only_the_needed_files_are_downloaded_and_only_once(hub, go_offline, options, files, tensors):
    for expected in (files, []):
        assert_same(stream_weights(REPOSITORY, **options), tensors)
        assert hub.take_downloads() == expected
    go_offline()
    assert_same(stream_weights(REPOSITORY, **options), tensors)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1", None], ids=["branch", "pull request", "commit"])
def test_a_revision_loads_online_and_then_offline(hub, snapshot, tmp_path, go_offline, revision):
    commit = hub.publish(save(tmp_path / "v2/model.safetensors", OTHER).parent, revision or "other")
    assert_same(stream_weights(REPOSITORY, revision=revision or commit), OTHER)
    assert hub.take_downloads() == ["model.safetensors"]
    go_offline()
    assert_same(stream_weights(REPOSITORY, revision=revision or commit), OTHER)
    assert_same(stream_weights(REPOSITORY), TENSORS)


def test_cache_dir_and_token_reach_the_client(hub, cache, tmp_path, monkeypatch):
    hub.token = "hf_test"
    monkeypatch.chdir(tmp_path)
    assert_same(stream_weights(REPOSITORY, cache_dir="mine", token="hf_test"), TENSORS)
    [repository] = scan_cache_dir(tmp_path / "mine").repos
    assert repository.refs["main"].commit_hash == hub.branches["main"] and not cache.exists()


def test_the_client_finds_its_own_cache_in_order_after_a_load(snapshot, cache):
    assert scan_cache_dir(cache).warnings == []


def test_inspect_takes_a_hub_id(hub, upstream, tmp_path, capsys):
    hub.publish(upstream, "v2")
    assert main(["inspect", REPOSITORY, "--revision", "v2", "--cache-dir", str(tmp_path / "mine")]) == 0
    assert f"mine/models--owner--name/snapshots/{hub.branches['v2']}/{B}: 1 tensor" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("owner/typo", {}, "'owner/typo' is not a local path.*Repository Not Found"),
        (REPOSITORY, {"revision": "v9"}, "revision 'v9'.*Revision Not Found"),
        (REPOSITORY, {"variant": "bf16"}, "owner/name has no weights of the variant 'bf16'"),
        (REPOSITORY, {"subfolder": "unet"}, "owner/name/unet has no weights"),
        (REPOSITORY, {"subfolder": "text", "variant": "fp16"}, "owner/name/text has no weights"),
    ],
)
def test_what_the_hub_lacks_is_refused(hub, source, options, cause):
    with pytest.raises(CheckpointError, match=cause):
        stream_weights(source, **options)
    assert hub.downloads == []


def test_a_shard_that_the_hub_lacks_is_refused_before_the_others_are_downloaded(hub, upstream):
    (upstream / B).unlink()
    hub.publish(upstream)
    with pytest.raises(CheckpointError, match=f"owner/name lacks 1 file.*{B}"):
        stream_weights(REPOSITORY)
    assert hub.downloads == [INDEX]


def test_offline_mode_makes_no_request(hub, snapshot, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(stream_weights(REPOSITORY), TENSORS)
    with pytest.raises(CheckpointError, match=r"owner/other.*offline mode is on"):
        stream_weights("owner/other")
    (snapshot / B).unlink()
    with pytest.raises(CheckpointError, match=f"offline mode is on.*lacks 1 file.*{B}"):
        stream_weights(REPOSITORY)
    assert hub.requests == []


@pytest.mark.parametrize("status", [None, 503, 429, 401])
@pytest.mark.usefixtures("no_backoff")
def test_the_cache_serves_when_the_hub_does_not(hub, snapshot, status):
    hub.status = status or hub.stop()
    assert_same(stream_weights(REPOSITORY), TENSORS)


@pytest.mark.parametrize("failure", [503, 429, None], ids=["503", "429", "dropped connection"])
@pytest.mark.usefixtures("no_backoff")
def test_a_listing_that_fails_is_retried(hub, failure):
    hub.failures = [failure]
    assert_same(stream_weights(REPOSITORY), TENSORS)
    assert sum(path.startswith("/api/") for path in hub.requests) == 2


@pytest.mark.usefixtures("no_backoff")
def test_one_failure_does_not_leave_a_load_with_half_a_cache(hub):
    hf_hub_download(REPOSITORY, INDEX)
    hub.failures = [502]
    assert_same(stream_weights(REPOSITORY), TENSORS)


def test_the_steps_of_one_command_share_a_listing(hub, tmp_path):
    with hub_client.listing_once():
        stream_weights(REPOSITORY, subfolder="vae")
        hub.publish(save(tmp_path / "v2/model.safetensors", OTHER).parent)
        with hub_client.listing_once():
            assert_same(stream_weights(REPOSITORY), TENSORS)
    assert hub.count_listings() == 1
    assert_same(stream_weights(REPOSITORY), OTHER)


def test_generate_lists_the_repository_once(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "gpt-oss")
    byte_level(tmp_path / "tokenizer")
    hub.publish(shutil.copytree(folder, tmp_path / "tokenizer", dirs_exist_ok=True))
    hub.failures = [503]
    command = ["generate", REPOSITORY, "hi", "--raw", "--device", "cpu", "--max-new-tokens", 1]
    run_forked("import sys; from pyops.cli import main; assert main(sys.argv[1:]) == 0", *command)
    assert hub.count_listings() == 2


def test_a_whole_file_beside_an_outdated_index_loads(hub, upstream):
    for name in (A, B):
        (upstream / name).unlink()
    hub.publish(save(upstream / "model.safetensors", OTHER).parent)
    with pytest.warns(UserWarning, match="owner/name: reading model.safetensors"):
        assert_same(stream_weights(REPOSITORY), OTHER)


def test_ctrl_c_ends_a_download_and_leaves_the_cache_usable(hub, cache):
    stalled, released = threading.Event(), threading.Event()

    def stall(name, content):
        if name == B and not released.is_set():
            stalled.set()
            released.wait()
            return None
        return content

    hub.on_download = stall
    script = f"""if True:
        import signal, pyops
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        pyops.stream_weights({REPOSITORY!r})
    """
    environment = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "1000"}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            assert stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == -signal.SIGINT
        finally:
            released.set()
    assert_same(stream_weights(REPOSITORY), TENSORS)
    assert hub.downloads == [INDEX, A, B, B]
    assert scan_cache_dir(cache).warnings == []


def test_a_cache_that_cannot_be_written_gives_its_os_error(hub, public_path):
    script = f"""if True:
        import errno, os, pytest, resource, sys
        from pyops import stream_weights
        def number(cache_dir):
            with pytest.raises(OSError) as caught:
                stream_weights(sys.argv[1], cache_dir=os.path.join(sys.argv[2], cache_dir))
            return caught.value.errno
        stream_weights(sys.argv[1])
        {BECOME_ANOTHER_USER}
        assert number("read-only") == errno.EACCES
        assert number("file/cache") == errno.ENOTDIR
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        assert number("limited") == errno.EFBIG
    """
    (public_path / "read-only").mkdir(0o555)
    (public_path / "file").touch()
    run_forked(script, REPOSITORY, public_path)


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_a_quota_that_xet_reports_as_text_gives_its_os_error(hub, monkeypatch, kind):
    def download(*args, **options):
        raise kind(f"I/O error: Disk quota exceeded (os error {errno.EDQUOT})")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(OSError, match="quota") as caught:
        stream_weights(REPOSITORY)
    assert caught.value.errno == errno.EDQUOT


def test_files_cached_under_the_commit_load_offline_once_the_branch_was_asked_for(hub, go_offline):
    for name in (INDEX, A, B):
        hf_hub_download(REPOSITORY, name, revision=hub.branches["main"])
    hub.take_downloads()
    stream_weights(REPOSITORY)
    go_offline()
    assert_same(stream_weights(REPOSITORY), TENSORS)
    assert hub.downloads == []


def test_a_branch_that_moves_during_a_load_does_not_mix_commits(hub, tmp_path):
    newer = save(tmp_path / "v2/model.safetensors", OTHER).parent
    hub.on_download = lambda name, content: hub.publish(newer) and content
    assert_same(stream_weights(REPOSITORY), TENSORS)
    assert_same(stream_weights(REPOSITORY), OTHER)


def test_an_update_that_fails_leaves_the_old_commit_for_offline_use(hub, snapshot, upstream, go_offline):
    save(upstream / B, {"b": torch.zeros(1)})
    hub.publish(upstream)
    hub.on_download = lambda name, content: None
    with pytest.raises(CheckpointError, match=f"{B} of owner/name did not download.*403"):
        stream_weights(REPOSITORY)
    go_offline()
    assert_same(stream_weights(REPOSITORY), TENSORS)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (B, cut_short),
        (INDEX, cut_short),
        (B, lambda path: path.write_bytes(b"")),
        (B, lambda path: path.write_bytes(bytes(path.stat().st_size))),
        (B, lambda path: path.write_bytes(path.read_bytes().replace(b'"b"', b'"x"'))),
        (B, lambda path: path.write_bytes(path.read_bytes().replace(b"F32", b"F33"))),
        (B, lambda path: path.resolve().unlink()),
        (B, lambda path: (path.unlink(), path.write_bytes(b"cut"))),
    ],
    ids=["shard", "index", "empty", "zeros", "name", "dtype", "broken link", "copy in place of a link"],
)
def test_a_damaged_file_is_downloaded_again_once(hub, snapshot, cache, name, damage):
    paths = set(cache.rglob("*"))
    damage(snapshot / name)
    for expected in ([name], []):
        assert_same(stream_weights(REPOSITORY), TENSORS)
        assert hub.take_downloads() == expected
    assert set(cache.rglob("*")) >= paths


def test_a_download_that_arrives_damaged_is_repeated(hub):
    hub.on_download = lambda name, content: content if hub.downloads.count(name) > 1 else bytes(len(content))
    assert_same(stream_weights(REPOSITORY, subfolder="text"), OTHER)
    assert hub.take_downloads() == ["text/part/w.bin"] * 2 + ["text/pytorch_model.bin.index.json"] * 2


def test_a_file_that_is_damaged_upstream_is_refused_after_one_more_download(hub, upstream, cache):
    cut_short(upstream / B)
    hub.publish(upstream)
    with pytest.raises(CheckpointError, match=f"{B} is cut short.*no better"):
        stream_weights(REPOSITORY)
    assert hub.take_downloads() == [A, B, B, INDEX]
    assert next(cache.rglob(B)).read_bytes() == (upstream / B).read_bytes()


def test_a_refusal_that_is_not_damage_downloads_nothing_again(hub, tmp_path):
    hub.publish(save(tmp_path / "v2/pytorch_model.bin", torch.nn.Linear(1, 1)).parent)
    with pytest.raises(CheckpointError, match="allow_pickle"):
        stream_weights(REPOSITORY)
    assert hub.downloads == ["pytorch_model.bin"]


@pytest.mark.parametrize("why", ["offline mode is on", "503", "403"])
@pytest.mark.usefixtures("no_backoff")
def test_a_damaged_file_that_cannot_be_replaced_is_refused_and_kept(hub, snapshot, go_offline, why):
    cut_short(snapshot / B)
    damaged = (snapshot / B).read_bytes()
    hub.on_download = lambda name, content: None
    if why == "503":
        hub.status = 503
    elif why != "403":
        go_offline()
    with pytest.raises(CheckpointError, match=f"{B} is cut short.*{why}"):
        stream_weights(REPOSITORY)
    assert (snapshot / B).read_bytes() == damaged


def test_downloads_wait_for_get_lock(hub, cache):
    with ThreadPoolExecutor() as pool:
        with get_lock(REPOSITORY, cache):
            stream = pool.submit(stream_weights, REPOSITORY, cache_dir=cache)
            time.sleep(0.3)
            assert hub.downloads == []
        assert_same(stream.result(), TENSORS)


def test_ranks_that_start_together_download_once(hub, upstream, tmp_path):
    for branch, name in [("damaged", "d.safetensors"), ("hopeless", "h.safetensors")]:
        cut = save(tmp_path / branch / name, {branch: torch.tensor(3)})
        if branch == "hopeless":
            cut_short(cut)
        hub.publish(cut.parent, branch)
        os.truncate(hf_hub_download(REPOSITORY, name, revision=branch), 20)
    hub.take_downloads()
    hub.on_download = lambda name, content: time.sleep(1.5 * (name == "h.safetensors")) or content
    lines = run_python(RANKS, REPOSITORY, "main", "damaged", "hopeless").stdout.splitlines()
    assert lines == ["[1.0, 2.0]"] * 4 + ["[3]"] * 4 + ["A fresh download from owner/name is no better"] * 4
    assert hub.take_downloads() == ["d.safetensors", "h.safetensors", A, B, INDEX]


def test_a_read_only_cache_or_folder_loads(hub, snapshot, cache, public_path):
    copy = shutil.copytree(cache, public_path / "cache", symlinks=True)
    hub.branches["unrecorded"] = hub.branches["main"]
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o555)
    script = f"""if True:
        import os, sys
        from pyops import stream_weights
        def check(source, **options):
            assert [tensor.item() for _, tensor in stream_weights(source, cache_dir=sys.argv[2], **options)] == [1, 2]
        check(sys.argv[1])
        {BECOME_ANOTHER_USER}
        assert not os.access(sys.argv[2], os.W_OK)
        check(sys.argv[1])
        check(sys.argv[1], revision="unrecorded")
        check(sys.argv[3])
        os.environ["HF_HUB_OFFLINE"] = "1"
        check(sys.argv[1])
    """
    run_forked(script, REPOSITORY, copy, copy / snapshot.relative_to(cache))
    assert hub.downloads == []


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_real_checkpoint_loads_as_the_library_loads_it(name):
    assert_same(dict(stream_weights(name)), load_file(hf_hub_download(name, "model.safetensors")))
