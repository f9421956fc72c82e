"""Validation and output of the benchmark. No assertion depends on the machine's speed."""

import json
import time
from itertools import pairwise

import pytest
import torch

from occ_lightning import ClassificationDataModule, functional
from occ_lightning.bench import cells, fitting, plain_mnist, report, suite, timing
from occ_lightning.cli import main

CPU = torch.device("cpu")


def test_command_times_all_implementations_and_writes_json_and_chart(tmp_path, capsys):
    assert main(["bench", "--rows=64", "--classes=5", "--threads=1", "--seconds=0"]) == 0
    content = json.loads((tmp_path / "bench.json").read_text())
    (result,) = content["cells"]
    seconds = result["seconds"]
    assert result["speedup"] == min(seconds["eager"], seconds["compiled"]) / seconds["ours"]
    assert content["summary"]["train, small batches"]["worst"] == result["speedup"]
    assert result["peak_bytes"]["ours"] >= 64 * 5 * 4
    assert seconds["copy"] > 0
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "train 64x5 one_hot softmax ce float32" in capsys.readouterr().out


@pytest.mark.parametrize("code", ["one_hot", "custom"])
def test_fused_and_eager_implementations_match_reference(code):
    shape = {"rows": [128], "classes": [7], "code": [code]}
    loss_choices = {"loss": ["ce", "mse"], "activation": ["softmax", "sigmoid"]}
    loss_cells = cells.expand_cells(shape | loss_choices | {"task": ["train", "loss"]})
    tasks = [task for task in cells.TASKS if code == "one_hot" or task not in cells.LAYER_TASKS]
    task_cells = cells.expand_cells(shape | {"task": tasks})
    for cell in loss_cells + task_cells:
        comparison = suite.create_comparison(cell, CPU)
        for name, call in {"ours": comparison.ours, **comparison.eager}.items():
            assert comparison.is_correct(call()), (cell, name)


@pytest.mark.parametrize("corrupted_output", ["loss", "classes", "gradient"])
def test_incorrect_loss_result_raises_before_timing(monkeypatch, corrupted_output):
    original_function = functional.loss_and_decode

    def compute_corrupted_result(input, target, **options):
        loss, classes = original_function(input, target, **options)
        return {
            "loss": (loss + 0.1, classes),
            "classes": (loss, classes.flip(0)),
            "gradient": (2 * loss - loss.detach(), classes),
        }[corrupted_output]

    monkeypatch.setattr(functional, "loss_and_decode", compute_corrupted_result)
    with pytest.raises(RuntimeError, match="differs"):
        suite.measure_cell(cells.Cell(rows=64), CPU, min_seconds=0, include_compiled=False)


@pytest.mark.parametrize("output_index", [0, 1], ids=["log_probs", "classes"])
def test_incorrect_top_k_result_raises_before_timing(monkeypatch, output_index):
    original_function = functional.top_k

    def compute_corrupted_result(*arguments, **options):
        outputs = list(original_function(*arguments, **options))
        outputs[output_index] = outputs[output_index].flip(1)
        return outputs

    monkeypatch.setattr(functional, "top_k", compute_corrupted_result)
    with pytest.raises(RuntimeError, match="differs"):
        suite.measure_cell(cells.Cell("top_k", rows=64), CPU, min_seconds=0, include_compiled=False)


def test_pause_separates_consecutive_calls():
    start_times = []
    calls = {"record_time": lambda: start_times.append(time.perf_counter())}
    timing.time_interleaved(calls, CPU, min_seconds=0, pause=0.02)
    assert len(start_times) == 5
    assert min(end - start for start, end in pairwise(start_times)) >= 0.02


def test_peak_bytes_is_maximum_of_simultaneous_allocations():
    def allocate_tensors():
        torch.empty(4000, dtype=torch.uint8)
        return torch.empty(1000, dtype=torch.uint8), torch.empty(2000, dtype=torch.uint8)

    assert timing.measure_peak_bytes(allocate_tensors, CPU) == 4000


def test_cpu_sample_is_subset_of_grid():
    assert set(cells.list_cpu_sample_cells()) <= set(cells.list_grid_cells())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows 0", "at least 1"),
        ("--rows 1000000 --classes 1000000", "limit"),
        ("--full --rows 7", "no cell of the grid"),
        ("--recommender --rows 7", "omit --recommender"),
        ("--recommender --full", "not allowed with"),
        ("--k 0", "--k to be at least 1"),
        ("--device tpu", "got 'tpu'"),
        ("--json nowhere/bench.json", "existing directory"),
        ("--tasks soft --losses mse", "softmax cross-entropy only"),
    ],
)
def test_invalid_option_prints_single_line_error(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_plain_mnist_converges_and_returns_accuracy_per_epoch():
    datamodule = ClassificationDataModule()
    train_set = datamodule.train_rows.select_rows(torch.arange(400))
    test_set = datamodule.test_rows.select_rows(torch.arange(400))
    accuracies = plain_mnist.train_network(train_set, test_set, max_epochs=2)
    assert len(accuracies) == 2
    assert accuracies[-1] > 0.5


def test_time_steps_measures_fit_and_plain_loop():
    datamodule = ClassificationDataModule(val_size=9900, batch_size=16)
    assert fitting.time_steps(datamodule, epoch_count=2).keys() == {"occ fit", "bare loop"}


@pytest.mark.parametrize("module_name", ["faiss", "liger_kernel", "cut_cross_entropy"])
def test_installed_peer_is_validated_and_timed(module_name):
    pytest.importorskip(module_name)
    cell, device = cells.Cell("linear_top_k", 64, 3000, features=32), CPU
    if module_name != "faiss":
        if not torch.cuda.is_available():
            pytest.skip(f"{module_name} requires a CUDA device")
        cell, device = cell._replace(task="linear", dtype="bfloat16"), torch.device("cuda")
    result = suite.measure_cell(cell, device, min_seconds=0, include_compiled=False)
    peer = module_name.removesuffix("_kernel")
    assert result["peer_errors"] == {}
    assert result["peer_speedups"][peer] == result["seconds"][peer] / result["seconds"]["ours"]
    assert f"{peer}, {result['peer_variants'][peer]}" in report.format_result(result)
    if peer != "cut_cross_entropy":  # Its default filter drops small gradient terms.
        assert peer not in result["inexact"]


def test_failing_peer_is_reported_and_inexact_peer_is_flagged():
    comparison = suite.create_comparison(cells.Cell("linear_top_k", 8, 30, features=4), CPU)
    comparison.compiled = None
    comparison.peers = {
        "failing": {"default": lambda: 1 / 0},
        "inexact": {"default": lambda: (None, comparison.ours()[1].flip(1))},
    }
    result = comparison.run_benchmark(CPU, min_seconds=0)
    assert result["peer_errors"] == {"failing": "ZeroDivisionError: division by zero"}
    assert result["inexact"] == ["inexact"]
