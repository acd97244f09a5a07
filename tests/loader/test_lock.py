"""`get_lock`."""

import os
import stat
import tempfile
from pathlib import Path

import filelock
import pytest

from pyops.loader import get_lock
from tests.forked import run_forked
from tests.loader.support import BECOME_ANOTHER_USER


@pytest.mark.parametrize("name", ["owner/name", "x" * 300, "🌶" * 300, "/", "../..", "", "a\0b", "\udcff"], ids=ascii)
def test_any_name_has_a_lock_of_its_own_in_cache_dir(tmp_path, name):
    with get_lock(name, tmp_path) as lock, get_lock("_" + name, tmp_path).acquire(timeout=0):
        assert isinstance(lock, filelock.BaseFileLock) and Path(lock.lock_file).parent == tmp_path
        with pytest.raises(filelock.Timeout):
            get_lock(name, str(tmp_path)).acquire(timeout=0)
    with get_lock(name, tmp_path).acquire(timeout=0):
        pass


def test_names_that_read_alike_differ_and_a_path_is_its_text(tmp_path):
    files = [get_lock(name, tmp_path).lock_file for name in (Path("a/b"), "a/b", "a-b", "a b")]
    assert files[0] == files[1] and len(set(files)) == 3


@pytest.mark.parametrize("cache_dir", ["new/cache", "./new/cache/", "~/new/cache", Path("new/cache")])
def test_a_relative_cache_dir_is_made_and_stays_put(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lock = get_lock("name", cache_dir)
    monkeypatch.chdir("new")
    with lock:
        assert Path(lock.lock_file).parent == tmp_path / "new/cache" and os.path.isfile(lock.lock_file)


def test_the_default_is_the_temporary_folder_and_any_user_may_open_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    umask = os.umask(0o077)
    try:
        with get_lock("name") as lock:
            assert Path(lock.lock_file).parent == tmp_path and stat.S_IMODE(os.stat(lock.lock_file).st_mode) == 0o666
    finally:
        os.umask(umask)


def test_with_a_cache_dir_no_temporary_folder_is_needed(tmp_path, monkeypatch):
    monkeypatch.delattr(tempfile, "gettempdir")
    with get_lock("name", tmp_path) as lock:
        assert lock.is_locked


def test_a_link_in_the_locks_place_is_not_followed(tmp_path):
    (target := tmp_path / "notes").write_text("kept")
    Path(get_lock("name", tmp_path).lock_file).symlink_to(target)
    with get_lock("name", tmp_path):
        assert target.read_text() == "kept"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_shares_a_lock_and_gets_past_files_and_folders_closed_to_them(public_path):
    (public_path / "read-only").mkdir(mode=0o555)
    Path(get_lock("private", public_path).lock_file).touch(mode=0o600)
    with get_lock("free", public_path):
        pass
    script = f"""if True:
        import encodings.ascii, os, sys, tempfile, filelock
        from pyops.loader import get_lock
        tempfile.tempdir = folder = sys.argv[1]
        {BECOME_ANOTHER_USER}
        def is_held(*args):
            try:
                with get_lock(*args).acquire(timeout=0):
                    return False
            except filelock.Timeout:
                return True
        assert is_held("held", folder)
        for args in [("free", folder), ("private", folder), ("new", folder + "/read-only")]:
            with get_lock(*args):
                assert is_held(*args)
            assert not is_held(*args)
    """
    with get_lock("held", public_path):
        run_forked(script, public_path)
