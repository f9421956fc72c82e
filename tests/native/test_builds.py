"""Run the kernel tests on builds with sanitizers, CUDA emulation and 64-byte vectors."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pybind11
import pytest

from occ_lightning.ops import get_kernel_info

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="requires Linux"),
]
REPOSITORY_ROOT = Path(__file__).parents[2]
EMULATOR_SOURCE = Path(__file__).parent / "emulation" / "runtime.cpp"
MEMORY_SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# A test build compiles one kernel, and aliases the other instruction sets' symbols to it.
SINGLE_KERNEL_FLAGS = [
    "-DOCC_KERNEL=kBaseline",
    "-DkAvx2=kBaseline",
    "-DkAvx512=kBaseline",
    "-fopenmp",
]
CPU_KERNEL_TESTS = ("cpu_ranking", "linear_training")
SANITIZER_TEST_FILTER = "code_path or cases_match_reference and 0]"


def build_module(module_path, sources, flags, source_directory=REPOSITORY_ROOT / "csrc"):
    include_flags = [
        f"-I{path}"
        for path in (source_directory, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    compiler = ["g++", "-std=c++20", "-O1", "-g1", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"]
    compiler += ["-DOCC_LAMBDA="]

    def compile_source(source):
        object_path = module_path.with_name(f"{Path(source).stem}.o")
        subprocess.run(
            [*compiler, *include_flags, *flags, "-c", source_directory / source, "-o", object_path],
            check=True,
        )
        return object_path

    with ThreadPoolExecutor() as pool:
        object_paths = list(pool.map(compile_source, sources))
    subprocess.run([*compiler, *flags, "-shared", *object_paths, "-o", module_path], check=True)
    return module_path


def build_cpu_module(output_directory, flags):
    sources = ["cpu/kernel.cpp", "cpu/schedule.cpp", "cpu/module.cpp"]
    sources += ["cpu/linear/ranking.cpp", "cpu/linear/ranking_bindings.cpp"]
    return build_module(output_directory / "_cpu.so", sources, SINGLE_KERNEL_FLAGS + flags)


def build_emulated_cuda_module(output_directory, flags, **options):
    return build_module(
        output_directory / "_cuda.so", [EMULATOR_SOURCE, "cuda/module.cpp"], flags, **options
    )


def run_kernel_tests(module_path, test_filter="", sanitizer=None, *options):
    command, environment = [], {}
    if sanitizer:
        libraries = (f"lib{sanitizer}.so", "libstdc++.so")
        library_paths = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in libraries]
        environment = {
            "LD_PRELOAD": " ".join(library_paths),
            "ASAN_OPTIONS": "detect_leaks=0",  # the interpreter leaks memory at exit
            "TSAN_OPTIONS": "halt_on_error=1",
        }
        command = ["setarch", platform.machine(), "-R"]  # older sanitizers fail with ASLR
    if module_path.stem == "_cuda":
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command += [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", test_filter]
    command += [*options, f"--kernel-module={module_path}", "tests/ops", "tests/metrics"]
    command += ["tests/head", "tests/test_functional.py"]
    if module_path.stem == "_cuda":  # the shapes of these files target the CPU kernel's thresholds
        command += [f"--ignore=tests/ops/linear/test_{name}.py" for name in CPU_KERNEL_TESTS]
    return subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=os.environ | environment, text=True, capture_output=True
    )


def assert_passed(result):
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-8000:]


def test_cpu_kernel_passes_under_asan_and_ubsan(tmp_path):
    module_path = build_cpu_module(tmp_path, [*MEMORY_SANITIZER_FLAGS, "-march=native"])
    assert_passed(run_kernel_tests(module_path, "not (compiled or opcheck or 31_bits)", "asan"))


def test_cpu_kernel_passes_with_64_byte_vectors(tmp_path):
    """Test the AVX-512 vector width and shuffles without requiring AVX-512 instructions."""
    assert_passed(run_kernel_tests(build_cpu_module(tmp_path, ["-DOCC_VECTOR_BYTES=64"])))


def test_cuda_kernel_passes_in_emulation(tmp_path):
    assert_passed(run_kernel_tests(build_emulated_cuda_module(tmp_path, [])))


def test_cuda_kernel_passes_under_asan_and_ubsan(tmp_path):
    assert_passed(
        run_kernel_tests(
            build_emulated_cuda_module(tmp_path, MEMORY_SANITIZER_FLAGS),
            SANITIZER_TEST_FILTER,
            "asan",
        )
    )


def test_cuda_kernel_passes_under_tsan(tmp_path):
    module_path = build_emulated_cuda_module(tmp_path, ["-fsanitize=thread", "-Wno-tsan"])
    assert_passed(run_kernel_tests(module_path, SANITIZER_TEST_FILTER, "tsan"))


def test_tsan_detects_removed_barrier(tmp_path):
    source_directory = shutil.copytree(REPOSITORY_ROOT / "csrc", tmp_path / "csrc")
    header_path = source_directory / "cuda" / "batches.h"
    header_text = header_path.read_text()
    barrier = "__syncthreads();  // wait for all reads of the previous tile"
    assert barrier in header_text
    header_path.write_text(header_text.replace(barrier, ""))
    module_path = build_emulated_cuda_module(
        tmp_path, ["-fsanitize=thread", "-Wno-tsan"], source_directory=source_directory
    )
    # The race can fail a test before ThreadSanitizer reports it, so do not stop at a failure.
    result = run_kernel_tests(module_path, "code_path", "tsan", "--maxfail=0")
    assert "ThreadSanitizer: data race" in result.stderr, result.stdout[-4000:]


class ResourceUsage(NamedTuple):
    stack_bytes: int
    spilled_bytes: int
    register_count: int


def compile_for_sm_90(nvcc, output_directory):
    """Return the `ResourceUsage` of each float32 or 16-bit kernel, keyed by mangled name."""
    command = [nvcc, "-std=c++20", "-O3", "-I.", "-arch=sm_90", "--resource-usage", "-c"]
    command += ["cuda/runtime.cu", "-o", output_directory / "kernels.o"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT / "csrc", text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes.*\n.*Used (\d+) reg"
    return {
        name: ResourceUsage(*map(int, values))
        for name, *values in re.findall(pattern, result.stderr)
        if "Id" not in name  # "Id" is the mangled template argument `double`
    }


def assert_within_register_limits(usage_by_kernel):
    assert len(usage_by_kernel) == 19
    for name, usage in usage_by_kernel.items():
        assert usage.stack_bytes == 0, name
        assert usage.spilled_bytes == 0, name
    # "Lb1" is the mangled template argument `true`, which specializes a kernel for default options.
    limits = {"RegisterBatch|StreamedBatch.*Lb1": (6, 64), "StagedBatch.*Lb1": (1, 80)}
    for pattern, (expected_kernel_count, register_limit) in limits.items():
        register_counts = [
            usage.register_count
            for name, usage in usage_by_kernel.items()
            if re.search(pattern, name)
        ]
        assert len(register_counts) == expected_kernel_count, pattern
        assert max(register_counts) <= register_limit, pattern


@pytest.mark.skipif(not shutil.which("nvcc"), reason="requires nvcc")
def test_cuda_kernels_stay_within_register_limits(tmp_path):
    assert get_kernel_info()["cuda_kernel_built"]
    assert_within_register_limits(compile_for_sm_90("nvcc", tmp_path))


@pytest.mark.skipif(
    not shutil.which("micromamba") or platform.machine() != "x86_64",
    reason="requires micromamba on x86-64",
)
def test_cuda_kernels_compile_with_minimum_supported_nvcc(tmp_path):
    packages = "cuda-nvcc-impl=12.0", "cuda-cudart-dev=12.0"
    command = [
        "micromamba",
        "create",
        "-y",
        "-p",
        tmp_path / "cuda",
        "-c",
        "conda-forge",
        *packages,
    ]
    assert_passed(subprocess.run(command, text=True, capture_output=True))
    assert len(compile_for_sm_90(tmp_path / "cuda" / "bin" / "nvcc", tmp_path)) == 19
