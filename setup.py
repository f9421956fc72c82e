import platform

from setuptools import setup

if platform.system() == "Windows":
    # Skip CMake: the kernels require GCC or Clang, and CMake fails without Visual Studio.
    setup()
else:
    setup(cmake_source_dir="csrc")
