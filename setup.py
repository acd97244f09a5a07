"""Drives CMakeLists.txt, which alone lists the sources and flags."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def build_tool(name: str, directory_attribute: str) -> str:
    """The program from its PyPI package, even in a virtual environment that is not activated; else the one on PATH."""
    try:
        return str(Path(getattr(importlib.import_module(name), directory_attribute), name))
    except (ImportError, AttributeError):
        return name


def torch_directory() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("pyops compiles against torch's headers: install torch, or drop --no-build-isolation")
    return Path(spec.origin).parent


class BuildWithCMake(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"  # not a Python module, so no interpreter tag

    def build_extension(self, extension: Extension) -> None:
        cmake = build_tool("cmake", "CMAKE_BIN_DIR")
        build = Path(os.environ.get("PYOPS_BUILD_DIR", self.build_temp)).resolve()
        # --fresh forgets the last build's compiler and options; ninja still keeps the objects that are up to date.
        configure = [cmake, "--fresh", "-S", ROOT, "-B", build, "-G", "Ninja"]
        configure += [f"-DCMAKE_MAKE_PROGRAM={build_tool('ninja', 'BIN_DIR')}", f"-DTORCH_DIR={torch_directory()}"]
        subprocess.run([*configure, *shlex.split(os.environ.get("CMAKE_ARGS", ""))], check=True)
        jobs = ["--parallel", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([cmake, "--build", build, *jobs], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(build / target.name), str(target))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("pyops.libpyops", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
