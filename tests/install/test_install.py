"""Install the package outside the checkout, using this environment's dependencies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
REPOSITORY_ROOT = Path(__file__).parents[2]
FALLBACK_WARNING = "plain-PyTorch reference"


def run_command(*command, cwd, **environment_variables):
    environment = os.environ | {name: str(value) for name, value in environment_variables.items()}
    return subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True)


def check_command(*command, cwd, **environment_variables):
    """Run `command`, assert that its exit status is 0 and return the completed process."""
    result = run_command(*command, cwd=cwd, **environment_variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "source"
    ignore_build_artifacts = shutil.ignore_patterns("*.so", "__pycache__")
    for name in "csrc", "occ_lightning":
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=ignore_build_artifacts)
    for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md":
        shutil.copy(REPOSITORY_ROOT / name, directory)
    return directory


def build_install_command(requirement):
    return sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", requirement


def run_installed_cli(directory):
    """Return the parsed `occ info` and the output of `occ fit` for `directory / "site"`."""
    site_directory = directory / "site"
    options = {"cwd": directory, "PYTHONPATH": site_directory}
    script = "import occ_lightning; print(occ_lightning.__file__)"
    assert str(site_directory) in check_command(sys.executable, "-c", script, **options).stdout
    occ_command = sys.executable, site_directory / "bin" / "occ"
    info_result = check_command(*occ_command, "info", "--json", **options)
    fit_result = check_command(*occ_command, "fit", "--trainer.max_steps=3", **options)
    assert list(directory.rglob("best.ckpt"))
    return json.loads(info_result.stdout), fit_result.stdout + fit_result.stderr


def test_wheel_built_from_sdist_runs_fit_and_compare(source_directory, tmp_path):
    dist_directory = tmp_path / "dist"
    check_command(sys.executable, "-m", "build", "--outdir", dist_directory, cwd=source_directory)
    (wheel_path,) = dist_directory.glob("*.whl")
    check_command(*build_install_command(wheel_path), cwd=tmp_path)
    kernel_info, fit_output = run_installed_cli(tmp_path)
    assert kernel_info["cpu_kernel"] is not None
    assert FALLBACK_WARNING not in fit_output
    command = [sys.executable, "-m", "occ_lightning", "compare", "--seeds=1", "--codebooks=binary"]
    command += ["--trainer.max_steps=3", "--out=study"]
    check_command(*command, cwd=tmp_path, PYTHONPATH=tmp_path / "site")
    assert (tmp_path / "study" / "report.html").is_file()


def test_git_url_install_without_compiler_warns_once(source_directory, tmp_path):
    git_command = "git", "-c", "user.name=test", "-c", "user.email="
    check_command(*git_command, "init", cwd=source_directory)
    check_command(*git_command, "add", ".", cwd=source_directory)
    check_command(*git_command, "commit", "-m", "Initial commit", cwd=source_directory)
    install_command = build_install_command(f"git+{source_directory.as_uri()}")
    check_command(*install_command, cwd=tmp_path, CXX="no-such-compiler")
    kernel_info, fit_output = run_installed_cli(tmp_path)
    assert kernel_info["cpu_kernel"] is None
    assert fit_output.count(FALLBACK_WARNING) == 1


def test_windows_install_does_not_run_cmake(source_directory, tmp_path):
    """Select the NMake generator, so that any CMake run fails without Visual Studio."""
    setup_path = source_directory / "setup.py"
    platform_patch = "import platform\nplatform.system = lambda: 'Windows'\n"
    setup_path.write_text(platform_patch + setup_path.read_text())
    install_command = build_install_command(source_directory)
    check_command(*install_command, cwd=tmp_path, CMAKE_GENERATOR="NMake Makefiles")
    assert not list((tmp_path / "site").rglob("*.so"))
    _, fit_output = run_installed_cli(tmp_path)
    assert fit_output.count(FALLBACK_WARNING) == 1


def test_compile_error_fails_install(source_directory, tmp_path):
    (source_directory / "csrc" / "problem.h").write_text("#error injected compile error\n")
    result = run_command(*build_install_command(source_directory), cwd=tmp_path)
    assert result.returncode != 0
    assert "injected compile error" in result.stdout + result.stderr
