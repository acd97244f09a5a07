"""`pyops inspect`."""

import argparse
import hashlib
import os

import pytest
import torch

from pyops.cli import main
from pyops.loader import compute_weights_checksum
from tests.forked import run_forked
from tests.loader.support import bytes_of, random_tensor, save, save_index, save_raw


@pytest.fixture
def inspect(capsys):
    def run(*args):
        return main(["inspect", *map(str, args)]), *capsys.readouterr()

    return run


def test_it_lists_files_tensors_and_sizes(tmp_path, inspect):
    first = save(tmp_path / "a.safetensors", {"embed": torch.ones(100, 30), "scale": torch.tensor(1).bfloat16()})
    second = save(tmp_path / "b.safetensors", {"head": torch.ones(999_600, dtype=torch.uint8)})
    expected = (
        f"{first}: 2 tensors, 12 kB\n"
        "  embed  float32   [100, 30]  12 kB\n"
        "  scale  bfloat16  []           2 B\n"
        f"{second}: 1 tensor, 1 MB\n"
        "  head  uint8  [999600]  1 MB\n"
        "2 files, 3 tensors, 1.01 MB (1,011,602 bytes)\n"
    )
    assert inspect(tmp_path) == inspect(first, second) == (0, expected, "")


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_the_checksum_is_in_name_order_across_shards(tmp_path, inspect, suffix):
    tensors = {name: random_tensor((5,), torch.float16, seed) for seed, name in enumerate(["a", "b", "c", "é"])}
    for file, names in {"x": "éb", "y": "ca"}.items():
        save(tmp_path / f"{file}.{suffix}", {name: tensors[name] for name in names})
    digest = hashlib.sha256(b"".join(name.encode() + bytes(bytes_of(each)) for name, each in tensors.items()))
    assert inspect(tmp_path, "--checksum")[1].splitlines()[-1] == f"SHA-256 {digest.hexdigest()}"
    assert digest.hexdigest() == compute_weights_checksum(tensors)


def test_the_checksum_does_not_hold_the_checkpoint_in_memory(tmp_path):
    size, number = 8 << 20, 32
    header = {
        f"w{n}": {"dtype": "U8", "shape": [size], "data_offsets": [n * size, (n + 1) * size]} for n in range(number)
    }
    path = save_raw(tmp_path / "model.safetensors", header)
    os.truncate(path, path.stat().st_size + number * size)
    script = """if True:
        import re, sys
        import pyops.loader
        from pyops.cli import main
        def peak_bytes():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        pyops.loader._native._AHEAD_BYTES = 32 << 20
        before = peak_bytes()
        assert main(["inspect", sys.argv[1], "--checksum"]) == 0
        print(peak_bytes() - before)
    """
    assert int(run_forked(script, path).split()[-1]) < number * size / 2


def test_what_is_wrong_is_one_line_and_status_1(tmp_path, inspect):
    path = save(tmp_path / "model.safetensors", {"w": torch.ones(100)})
    os.truncate(path, (size := path.stat().st_size) - 10)
    message = f"pyops: error: {path} is cut short: it has {size - 10} bytes and needs {size}; download it again\n"
    assert inspect(tmp_path, "--checksum") == (1, "", message)


@pytest.mark.parametrize(
    ("name", "extra", "option"),
    [
        ("model.fp16.safetensors", {}, ["--variant", "fp16"]),
        ("unet/model.safetensors", {}, ["--subfolder", "unet"]),
        ("model.pt", {"args": argparse.Namespace()}, ["--allow-pickle"]),
    ],
)
def test_a_refusal_names_the_option_that_helps(tmp_path, inspect, name, extra, option):
    save(tmp_path / name, {"w": torch.ones(1)} | extra)
    status, _, message = inspect(tmp_path)
    assert status == 1 and option[0] in message
    status, listing, _ = inspect(tmp_path, *option)
    assert status == 0 and listing.endswith("1 file, 1 tensor, 4 B (4 bytes)\n")


def test_control_codes_in_names_do_not_reach_the_terminal(tmp_path, inspect):
    save(tmp_path / "model.safetensors", {"é\x1b[2J\n": torch.ones(1)})
    assert "  é\\x1b[2J\\n  float32" in inspect(tmp_path)[1]
    save_index(tmp_path / "model.safetensors.index.json", {"v": "model.safetensors", "w": "\x1b[2J"})
    assert inspect(tmp_path)[2].endswith("names: \\x1b[2J\n")
