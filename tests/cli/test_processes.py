"""Tests that need subprocesses: startup imports, SIGKILL and distributed runs."""

import re
import socket
import subprocess
import sys
import time

import pytest
import torch
from helpers.digit_directories import TINY_MODEL_FLAGS, write_digits
from helpers.printed import parse_metrics

from occ_lightning import training

OCC_COMMAND = [sys.executable, "-m", "occ_lightning"]
FIT_ARGUMENTS = ["fit", *TINY_MODEL_FLAGS, "--data.source=digits", "--trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def loopback_environment(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def start_process(command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_processes(*processes):
    try:
        outputs = [process.communicate(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def assert_matches_single_process(output, run_directory):
    model, data = training.load(run_directory / "best.ckpt")
    expected_metrics = {}
    for stage in ("validate", "test"):
        expected_metrics |= training.evaluate(model, data, stage, accelerator="cpu")
    actual_metrics = parse_metrics(output)
    assert len(actual_metrics) == 9
    assert actual_metrics == pytest.approx(
        {name: expected_metrics[name] for name in actual_metrics}, abs=1e-5
    )
    assert [path.name for path in run_directory.parent.iterdir()] == [run_directory.name]


def test_help_does_not_import_torch():
    ((output, imports),) = wait_for_processes(
        start_process([sys.executable, "-X", "importtime", *OCC_COMMAND[1:], "--help"])
    )
    assert "validate" in output
    assert "torch" not in imports


@pytest.mark.slow
def test_killed_fit_resumes_to_the_same_weights_as_an_uninterrupted_fit(tmp_path):
    write_digits(tmp_path / "digits")
    command = [*OCC_COMMAND, *FIT_ARGUMENTS, "--data.batch_size=8", "--trainer.max_epochs=6"]
    uninterrupted, killed = (
        start_process([*command, "--trainer.default_root_dir=uninterrupted"]),
        start_process(command),
    )
    last_path = tmp_path / "runs/version_0/last.ckpt"
    while killed.poll() is None and not (
        last_path.exists() and torch.load(last_path)["epoch"] >= 1
    ):
        time.sleep(0.01)
    killed.kill()
    killed.communicate()
    assert 1 <= torch.load(last_path)["epoch"] < 5

    (expected, stderr), (resumed, _) = wait_for_processes(
        uninterrupted, start_process([*OCC_COMMAND, "fit", "--ckpt_path=last"])
    )
    assert parse_metrics(resumed) == parse_metrics(expected)
    checkpoint_paths = ("runs/version_1/last.ckpt", "uninterrupted/version_0/last.ckpt")
    torch.testing.assert_close(
        *(torch.load(path)["state_dict"] for path in checkpoint_paths), rtol=0, atol=0
    )
    # stderr must contain only the progress bar: no warnings, tips or deprecation notices.
    lines = (line.strip() for line in stderr.splitlines())
    assert [line for line in lines if line and not re.fullmatch(r".*%\|.*\]", line)] == []


def test_two_devices_count_101_test_rows_and_1_validation_row_once(tmp_path):
    write_digits(tmp_path / "digits", test_count=101)
    flags = ["--trainer.devices=2", "--trainer.max_epochs=2", "--data.val_size=1"]
    ((output, _),) = wait_for_processes(start_process([*OCC_COMMAND, *FIT_ARGUMENTS, *flags]))
    assert_matches_single_process(output, tmp_path / "runs/version_0")


@pytest.mark.slow
def test_two_torchrun_nodes_count_1_test_row_and_101_validation_rows_once(tmp_path):
    write_digits(tmp_path / "digits", test_count=1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    flags = ["--trainer.num_nodes=2", "--trainer.max_epochs=2", "--data.val_size=101"]
    (rank_0_output, _), (rank_1_output, _) = wait_for_processes(
        *(
            start_process(
                [*torchrun, f"--node-rank={rank}", *OCC_COMMAND[1:], *FIT_ARGUMENTS, *flags]
            )
            for rank in range(2)
        )
    )
    assert rank_1_output == ""
    assert_matches_single_process(rank_0_output, tmp_path / "runs/version_0")
