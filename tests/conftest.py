"""Fixtures that run a test on each kernel or back end, and the `--kernel-module` option."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from helpers.triton_interpreter import enable_interpreter

from occ_lightning.ops import native, rowwise


def pytest_addoption(parser):
    parser.addoption(
        "--kernel-module",
        type=Path,
        help="run the kernel tests on this extension module: a _cpu.so, or an emulated _cuda.so",
    )


def pytest_configure(config):
    if path := config.getoption("kernel_module"):
        spec = importlib.util.spec_from_file_location(f"test_build.{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        native.cpu, native.cuda = (module, None) if path.stem == "_cpu" else (None, module)
        native.supports_tensor = lambda input: input.is_cpu


def pytest_generate_tests(metafunc):
    gpu_names = ["cuda"] if torch.cuda.is_available() else []
    names_by_fixture = {
        "kernel": [*(native.get_kernel_info()["cpu_kernels_built"] or ["cpu"]), *gpu_names],
        "device": ["cpu", *gpu_names, "reference"],
        "triton_device": gpu_names,
    }
    if os.environ.get("TRITON_INTERPRET") == "1":
        names_by_fixture |= {"device": ["interpreter"], "triton_device": ["interpreter"]}
    uses_test_build = metafunc.config.getoption("kernel_module")
    for fixture in names_by_fixture.keys() & set(metafunc.fixturenames):
        names = ["test_build"] if uses_test_build else names_by_fixture[fixture]
        names = names_by_fixture[fixture] if fixture == "triton_device" else names
        metafunc.parametrize(fixture, names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("kernel_module"):
        items[:] = [item for item in items if "test_build" in item.name or "emulat" in item.nodeid]


def get_kernel_device(kernel_name):
    device = torch.device("cuda" if kernel_name == "cuda" else "cpu")
    assert native.supports_tensor(torch.empty(0, device=device)), f"No kernel built for {device}"
    return device


@pytest.fixture(autouse=True)
def fixed_torch_seed():
    torch.manual_seed(0)


@pytest.fixture
def kernel(request):
    """Run the test once per compiled kernel, and return the device for its tensors."""
    device = get_kernel_device(request.param)
    if request.param in native.get_kernel_info()["cpu_kernels_built"]:
        default_instruction_set = native.cpu.get_instruction_set()
        request.addfinalizer(lambda: native.cpu.select_instruction_set(default_instruction_set))
        try:
            native.cpu.select_instruction_set(request.param)
        except ValueError as error:
            pytest.skip(str(error))
    return device


@pytest.fixture
def device(request, monkeypatch):
    """Run the test on each device's default kernel and on the reference, and return the device."""
    if request.param == "interpreter":
        return enable_interpreter(monkeypatch)
    if request.param != "reference":
        return get_kernel_device(request.param)
    monkeypatch.setattr(native, "cpu", None)
    monkeypatch.setattr(rowwise, "_warned_devices", {"cpu"})
    return torch.device("cpu")


@pytest.fixture
def triton_device(request, monkeypatch):
    """Run the test on a GPU, or in Triton's interpreter if TRITON_INTERPRET=1."""
    return torch.device("cuda") if request.param == "cuda" else enable_interpreter(monkeypatch)


@pytest.fixture(params=["high_loss", "low_loss"])
def worked_example(request):
    """Return probabilities, targets, and the expected error rate, cross-entropy and MSE."""
    if request.param == "high_loss":
        probabilities = [[0.3, 0.3, 0.4], [0.3, 0.4, 0.3], [0.1, 0.2, 0.7]]
        expected = 1 / 3, 1.378389, 0.806667
    else:
        probabilities = [[0.1, 0.2, 0.7], [0.1, 0.7, 0.2], [0.3, 0.4, 0.3]]
        expected = 1 / 3, 0.639108, 0.34
    return torch.tensor(probabilities), torch.tensor([2, 1, 0]), expected
