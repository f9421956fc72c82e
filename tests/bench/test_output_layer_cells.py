"""The benchmark's output-layer cells: their baselines, their validation and their report."""

from functools import partial

import pytest
import torch
from helpers.doc_pages import run_python_blocks

from occ_lightning import functional
from occ_lightning.bench import cells, report, suite, timing
from occ_lightning.bench.batch import create_layer_batch
from occ_lightning.bench.output_layers import objectives, retrieval, steps

CPU = torch.device("cpu")
create_cell = partial(cells.Cell, rows=70, classes=301, features=8, k=10)
measure_cell = partial(suite.measure_cell, device=CPU, min_seconds=0, include_compiled=False)


@pytest.mark.parametrize("task", cells.LAYER_TASKS)
def test_every_variant_matches_chunked_reference(monkeypatch, task):
    monkeypatch.setattr(steps, "_REFERENCE_CHUNK_SCORES", 9 * 301)
    monkeypatch.setattr(retrieval, "_CLASS_CHUNK_SCORE_COUNTS", [70 * 37])  # The last has 5 < k.
    comparison = suite.create_comparison(create_cell(task), CPU)
    for name, call in {"ours": comparison.ours, **comparison.eager}.items():
        assert comparison.is_correct(call()), name


@pytest.mark.parametrize("task", cells.LAYER_TASKS)
def test_bfloat16_result_passes_validation(task):
    comparison = suite.create_comparison(create_cell(task, dtype="bfloat16"), CPU)
    assert comparison.is_correct(comparison.ours())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["linear_margin", "linear_softcap", "linear_rank"])
def test_compiled_baseline_matches_reference(task):
    comparison = suite.create_comparison(create_cell(task), CPU)
    assert comparison.is_correct(comparison.compiled())


@pytest.mark.parametrize(
    ("task", "function_name", "overrides"),
    [
        ("linear_rank", "linear_target_rank", {"excluded_classes": None}),
        ("linear_margin", "linear_logsumexp", {"softcap": 100.0}),
        ("linear_softcap", "linear_cross_entropy", {"softcap": None}),
        ("linear_softcap", "linear_cross_entropy", {"z_loss_weight": 0.0}),
        ("linear_padded", "linear_cross_entropy", {"reduction": "sum"}),
    ],
)
def test_incorrect_option_raises_before_timing(monkeypatch, task, function_name, overrides):
    function = getattr(functional, function_name)
    monkeypatch.setattr(
        functional, function_name, lambda *args, **kwargs: function(*args, **kwargs | overrides)
    )
    with pytest.raises(RuntimeError, match="differs"):
        measure_cell(create_cell(task))


def test_margin_cell_computes_documented_recipe():
    input, weight, target = create_layer_batch(create_cell("linear_margin"), CPU)
    objective = objectives.get_objective("linear_margin")
    recipe = run_python_blocks("docs/losses.md")["compute_margin_loss"]
    torch.testing.assert_close(
        objective.fused_loss(input, objective.transform_weight(weight), target),
        recipe(input, weight, target, arc_margin=0.5),
    )


def test_padded_cell_ignores_70_percent_of_rows_and_times_valid_rows():
    cell = create_cell("linear_padded")
    assert (create_layer_batch(cell, CPU)[2] == -100).sum() == 49
    assert "ours on the 21 valid rows only" in report.format_result(measure_cell(cell))


@pytest.mark.parametrize(
    ("task", "product_count", "row_count"),
    [("linear", 3, 70), ("linear_padded", 3, 21), ("linear_rank", 1, 70)],
)
def test_matmul_share_counts_required_products(task, product_count, row_count):
    result = measure_cell(create_cell(task))
    flop_rate = product_count * 2 * row_count * 8 * 301 / result["seconds"]["ours"]
    assert result["matmul_share"] == pytest.approx(flop_rate / result["matmul_rate"])
    assert f"{result['matmul_share']:.0%} of the matmul rate" in report.format_result(result)


def test_matmul_rate_is_maximum_over_sizes_up_to_first_slow_product(monkeypatch):
    seconds_by_size = {256: 0.001, 512: 0.002, 1024: 0.1}
    monkeypatch.setattr(timing, "time_calls", lambda call, _: seconds_by_size[len(call.args[0])])
    assert timing.measure_matmul_rate(CPU, torch.float32) == 2 * 512**3 / 0.002


def test_top_k_cell_uses_k_and_has_its_own_summary():
    cell = create_cell("linear_top_k", k=100)
    assert suite.create_comparison(cell, CPU).ours()[1].shape == (70, 100)
    assert report.summarize_results([measure_cell(cell)]).keys() == {
        "linear_top_k, k=100, small batches"
    }


def test_recommender_cells_are_in_grid():
    assert set(cells.list_recommender_cells()) <= set(cells.list_grid_cells())
