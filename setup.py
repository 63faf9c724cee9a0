"""Builds fastrec._C with CMake. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path
from subprocess import check_call

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        settings = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        check_call(["cmake", "-S", Path(__file__).parent, "-B", self.build_temp, *settings])
        check_call(["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count() or 1)])


setup(ext_modules=[Extension("fastrec._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
