"""Drives CMakeLists.txt, which alone lists the sources and flags."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NO_NVCC = (
    "pyops: nvcc was not found, so this build runs on the CPU only. "
    "For the CUDA kernels, put nvcc on PATH or set CUDA_HOME, and install again."
)


def build_tool(name: str, directory_attribute: str) -> str:
    """The program from its PyPI package, even in a virtual environment that is not activated; else the one on PATH."""
    try:
        return str(Path(getattr(importlib.import_module(name), directory_attribute), name))
    except (ImportError, AttributeError):
        return name


def package_directory(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(f"pyops compiles against {name}'s headers: install {name}, or drop --no-build-isolation")
    return Path(spec.origin).parent


def parallel_options() -> list[str]:
    jobs = os.environ.get("MAX_JOBS", "").strip()
    if jobs and not (jobs.isdecimal() and int(jobs) > 0):
        raise SystemExit(f"MAX_JOBS must be a positive whole number, got {jobs!r}")
    return ["--parallel", jobs] if jobs else []


def run(*command: str | Path) -> None:
    """A failure ends with the program's own message, not with a traceback after it."""
    if status := subprocess.run(command).returncode:
        raise SystemExit(f"pyops did not build: {Path(command[0]).name} exited with status {status}; see above")


def tell_user(message: str) -> None:
    """pip hides the output of a build that succeeds, so this also goes straight to the terminal, if there is one."""
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


class BuildWithCMake(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith("libpyops"):  # not a Python module, so no interpreter tag
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        cmake = build_tool("cmake", "CMAKE_BIN_DIR")
        build = Path(os.environ.get("PYOPS_BUILD_DIR") or self.build_temp).resolve()
        jobs = parallel_options()
        # Forget the last build's compiler and options. Unlike `cmake --fresh`, this keeps up-to-date objects.
        cache = build / "CMakeCache.txt"
        cache.unlink(missing_ok=True)
        options = [
            f"-DCMAKE_MAKE_PROGRAM={build_tool('ninja', 'BIN_DIR')}",
            f"-DTORCH_DIR={package_directory('torch')}",
            f"-Dpybind11_DIR={package_directory('pybind11') / 'share/cmake/pybind11'}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        run(cmake, "-S", ROOT, "-B", build, "-G", "Ninja", *options, *shlex.split(os.environ.get("CMAKE_ARGS", "")))
        if "CMAKE_CUDA_COMPILER-NOTFOUND" in cache.read_text():
            tell_user(NO_NVCC)
        run(cmake, "--build", build, *jobs)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(build / target.name, target)  # whatever its age: the last may come from another build folder


setup(
    ext_modules=[Extension("pyops.libpyops", sources=[]), Extension("pyops.loader._reader", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
