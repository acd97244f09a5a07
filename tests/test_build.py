"""The build: which architectures it compiles, which GPUs they serve, what a rebuild reuses and what it refuses."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pyops import _library

ROOT = Path(__file__).parents[1]
CMAKE = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))

pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs cmake")
needs_nvcc = pytest.mark.skipif(not (os.environ.get("CUDACXX") or shutil.which("nvcc")), reason="needs nvcc")

PARSE = f"""
cmake_minimum_required(VERSION 3.25)
include("{ROOT}/cmake/architectures.cmake")
pyops_parse_architectures("$ENV{{TORCH_CUDA_ARCH_LIST}}" names flags)
message(STATUS "${{names}} ${{flags}}")
"""

# 128 values stay live across a barrier, and a block of 1024 threads leaves each of them 64 registers.
SPILL = """
__global__ void __launch_bounds__(1024) spill(volatile float* x) {
  float live[128];
#pragma unroll
  for (int i = 0; i < 128; ++i) live[i] = x[i * 1024 + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 128; ++i) x[i * 1024 + threadIdx.x] = live[127 - i];
}
"""

# The accumulator is written while a wgmma is in flight.
SERIALISED_WGMMA = r"""
__global__ void serialised(float* x, unsigned long long a, unsigned long long b) {
  float c[4] = {x[0], x[1], x[2], x[3]};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "l"(a), "l"(b));
    c[0] *= x[4];
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (int i = 0; i < 4; ++i) x[i] = c[i];
}
"""


def run(command, cwd, **variables):
    """Runs a command with no build settings but these. Both streams end up in `stdout`."""
    settings = {"CMAKE_ARGS", "MAX_JOBS", "PYOPS_BUILD_DIR", "TORCH_CUDA_ARCH_LIST"}
    env = {name: value for name, value in os.environ.items() if name not in settings} | variables
    return subprocess.run(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )


@pytest.fixture
def parse(tmp_path):
    (tmp_path / "parse.cmake").write_text(PARSE)
    return lambda requested: run([CMAKE, "-P", "parse.cmake"], tmp_path, TORCH_CUDA_ARCH_LIST=requested)


@pytest.mark.parametrize(
    ("requested", "names"),
    [
        ("8.0", "80"),
        ("8.0 9.0a 10.0 12.0+PTX", "80;90a;100;120+PTX"),
        (" 8.0;8.6, 8.9 ", "80;86;89"),
        ("9.0", "90a"),
        ("9.0 9.0a", "90a"),
        ("9.0+PTX", "90+PTX;90a"),
        ("10.0f 12.1a", "100f;121a"),
        ("7.5+PTX 8.0", "80"),
        ("Turing;Ampere;Hopper", "80;86+PTX;90+PTX;90a"),
        ("Ampere+Tegra Ada", "87;89+PTX"),
        ("Blackwell", "100;103;120;121+PTX"),
    ],
)
def test_architecture_lists(parse, requested, names):
    assert parse(requested).stdout.split()[-2] == names


def test_ptx_is_embedded_only_where_asked_for_and_no_flag_repeats(parse):
    assert parse("9.0a 12.0 12.0+PTX").stdout.split()[-1].split(";") == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]


@pytest.mark.parametrize(
    ("requested", "cause"),
    [("sm_90", "'sm_90'"), ("8.0 90", "'90'"), ("native", "'native'"), ("7.0 7.5", "no architecture of 8.0")],
)
def test_bad_architecture_lists(parse, requested, cause):
    result = parse(requested)
    assert result.returncode != 0
    assert cause in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("compiled", "served"),
    [
        ("", []),
        ("80", [80, 86, 89]),
        ("86", [86, 89]),
        ("89+PTX", [89, 90, 100, 103, 110, 120, 121]),
        ("90a", [90]),
        ("100a+PTX", [100]),
        ("100f+PTX", [100, 103]),
        ("80 90a 100 120+PTX", [80, 86, 89, 90, 100, 103, 120, 121]),
    ],
)
def test_which_gpus_a_build_serves(monkeypatch, compiled, served):
    monkeypatch.setattr(_library, "cuda_architectures", lambda: tuple(compiled.split()))
    gpus = [75, 80, 86, 89, 90, 100, 103, 110, 120, 121]
    assert [gpu for gpu in gpus if _library.runs_on(divmod(gpu, 10))] == served


class Project:
    """The real build files around empty sources. nvcc is slow even on those, so only two kernels stay listed."""

    def __init__(self, root):
        self.root = root
        for name in ["cmake", "csrc", "pyops"]:
            shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("*.so"))
        for name in ["CMakeLists.txt", "README.md", "pyproject.toml", "setup.py"]:
            shutil.copy(ROOT / name, root)
        for source in [*root.glob("csrc/**/*.cu"), *root.glob("csrc/**/*.cpp")]:
            if source.name != "build_info.cpp":
                source.write_text("")
        listing = (root / "CMakeLists.txt").read_text()
        self.hopper_kernel = re.search(r"csrc/\S*hopper\S*\.cu", listing)[0]
        kept = "csrc/norm/rms_norm.cu", self.hopper_kernel
        (root / "CMakeLists.txt").write_text(
            re.sub(r"csrc/\S+\.cu", lambda path: path[0] if path[0] in kept else "", listing)
        )

    def build(self, **variables):
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        return run(command, self.root, CCACHE_DIR=str(self.root / "ccache"), **variables)

    def compile(self):
        """Only the last step of `build`, most of whose time CMake spends identifying nvcc."""
        [folder] = self.root.glob("build/temp.*")
        return run([CMAKE, "--build", folder], self.root, CCACHE_DIR=str(self.root / "ccache"))

    def architectures(self):
        # A process never loads one path twice, so each look is at a copy of its own.
        copy = self.root / f"copy{len(list(self.root.glob('*.so')))}.so"
        shutil.copy(self.root / "pyops/libpyops.so", copy)
        return ctypes.c_char_p.in_dll(ctypes.CDLL(str(copy)), "pyops_architectures").value.decode()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


NO_NVCC = "-DCMAKE_FIND_ROOT_PATH=/nonexistent -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY -DCMAKE_CXX_COMPILER={}".format(
    shutil.which("c++")
)


def test_a_build_without_nvcc_says_so(project):
    result = project.build(CMAKE_ARGS=NO_NVCC, CUDACXX="")
    assert result.returncode == 0, result.stdout
    assert "nvcc was not found, so this build runs on the CPU only" in result.stdout
    assert project.architectures() == ""


def test_a_strict_build_needs_nvcc(project):
    result = project.build(CMAKE_ARGS=f"{NO_NVCC} -DPYOPS_STRICT=ON", CUDACXX="")
    assert result.returncode != 0
    assert "nvcc was not found: put it on PATH" in result.stdout


@pytest.mark.parametrize("jobs", ["0", "many"])
def test_bad_max_jobs(project, jobs):
    result = project.build(MAX_JOBS=jobs)
    assert result.returncode != 0
    assert f"MAX_JOBS must be a positive whole number, got '{jobs}'" in result.stdout


@needs_nvcc
def test_a_rebuild_compiles_what_changed_and_nothing_else(project):
    project.build(CMAKE_ARGS=NO_NVCC, CUDACXX="").check_returncode()
    for requested, names in [("8.0", "80"), ("8.6", "86")]:
        result = project.build(TORCH_CUDA_ARCH_LIST=requested)
        assert "rms_norm.cu" in result.stdout
        assert project.architectures() == names
    assert "no work to do" in project.build(TORCH_CUDA_ARCH_LIST="8.6", MAX_JOBS="1").stdout


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("strict"))
    result = project.build(TORCH_CUDA_ARCH_LIST="9.0a", CMAKE_ARGS="-DPYOPS_STRICT=ON")
    assert result.returncode == 0, result.stdout
    return project


@needs_nvcc
@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [(SPILL, "Registers are spilled"), (SERIALISED_WGMMA, "allows no performance loss")],
    ids=["spill", "wgmma"],
)
def test_a_strict_build_refuses_slow_code(strict, kernel, complaint):
    (strict.root / strict.hopper_kernel).write_text(kernel)
    for _ in "compiled", "from ccache, where it is installed":
        result = strict.compile()
        assert result.returncode != 0
        assert complaint in result.stdout
