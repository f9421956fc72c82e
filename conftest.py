"""Keeps tests and doctests from writing to the checkout or to the user's cache."""

import importlib.util

import pytest

# Collecting doctests imports every module, but torch installs Triton only on Linux.
collect_ignore = (
    [] if importlib.util.find_spec("triton") else ["occ_lightning/ops/linear/triton/kernels"]
)


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
