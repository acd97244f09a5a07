"""FlashInfer's norms and XQA decode, compiled once from the installed package's sources behind C entry points."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import util
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.peers import Unavailable, in_folder, installed, installed_path, once

XQA_PAGE_SIZE = 16

_DISTRIBUTION = "flashinfer-python"
_FLAGS = ["-O3", "-std=c++17", "-use_fast_math", "--expt-relaxed-constexpr", "-w", "-shared", "-Xcompiler=-fPIC"]
# XQA's builds define the same symbols, and each must call its own.
_FLAGS += ["-Xlinker=-Bsymbolic"]


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyops", "benchmarks")


def _architecture() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def _include_flags(data: Path) -> list[str]:
    flags = [f"-I{data / folder}" for folder in ("include", "spdlog/include", "csrc/xqa")]
    # The norms include cuBLAS's and cuRAND's headers, which a minimal toolkit lacks and NVIDIA's wheels have.
    wheels = util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        flags += [f"-Xcompiler=-idirafter,{folder}" for folder in sorted(Path(root).glob("*/include"))]
    return flags


def _build(entry: str, definitions: dict[str, object], sources: Sequence[str] = ()) -> Path:
    """The library of our `entry` file and FlashInfer's `sources`, compiled unless the cache has it."""
    version = installed(_DISTRIBUTION).version
    entry_path, arch = Path(__file__).with_name(entry), _architecture()
    flags = [*_FLAGS, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    flags += [f"-D{name}={value}" for name, value in definitions.items()]
    recipe = repr((version, flags, entry_path.read_text()))
    library = _cache_folder() / f"{entry_path.stem}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if library.exists():
        return library

    data = installed_path(_DISTRIBUTION, "flashinfer/data")
    nvcc = shutil.which("nvcc") or shutil.which(
        "nvcc", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    )
    if nvcc is None:
        raise Unavailable("FlashInfer ships as source, and nvcc is neither on PATH nor in CUDA_HOME")
    print(f"Compiling {library}, for this run and later ones", file=sys.stderr, flush=True)
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        partial = Path(folder, library.name)
        command = [nvcc, *flags, *_include_flags(data), entry_path, *(data / each for each in sources), "-o", partial]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if done.returncode:
            errors = [line for line in done.stdout.splitlines() if "error" in line]
            raise RuntimeError(f"nvcc failed on {entry}: {errors[0] if errors else done.stdout}")
        partial.replace(library)
    return library


def _bind(library: Path, name: str, failure_type: type[ctypes.c_char_p | ctypes.c_int]) -> Callable[..., None]:
    """An entry point as a function of tensors and ints that launches on torch's current stream."""
    function = ctypes.CDLL(str(library))[name]
    function.restype = failure_type

    def to_c(value: Tensor | int) -> object:
        return ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else ctypes.c_int(value)

    def launch(*args: Tensor | int) -> None:
        if failure := function(*map(to_c, args), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
            reason = failure.decode() if isinstance(failure, bytes) else f"CUDA error {failure}"
            raise RuntimeError(f"FlashInfer's {name}: {reason}")

    return launch


@once
def norm(name: str) -> Callable[..., None]:
    """`rms_norm` or `add_rms_norm` of flashinfer_norm.cu."""
    library = in_folder("norm.so") or _build("flashinfer_norm.cu", {"FLASHINFER_ENABLE_BF16": 1, "ENABLE_BF16": 1})
    return _bind(library, name, ctypes.c_int)


@once
def xqa_decode(head_dim: int, head_group: int, windowed: bool) -> Callable[..., None]:
    """`decode` of flashinfer_xqa.cu, configured as FlashInfer's own JIT configures bf16 decode."""
    definitions = {
        "HEAD_ELEMS": head_dim,
        "HEAD_GRP_SIZE": head_group,
        "SLIDING_WINDOW": int(windowed),
        "TOKENS_PER_PAGE": XQA_PAGE_SIZE,
        "DTYPE": "__nv_bfloat16",
        **dict.fromkeys(("NDEBUG", "BEAM_WIDTH", "USE_CUSTOM_BARRIER"), 1),
        **dict.fromkeys(("INPUT_FP16", "CACHE_ELEM_ENUM", "LOW_PREC_OUTPUT", "USE_INPUT_KV"), 0),
        **dict.fromkeys(("SPEC_DEC", "MLA_WRAPPER", "USE_SM90_MHA"), 0),  # its Hopper kernel is for FP8 caches
    }
    return _bind(_build("flashinfer_xqa.cu", definitions, ["csrc/xqa/mha.cu"]), "decode", ctypes.c_char_p)
