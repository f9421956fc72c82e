"""Formatting of benchmark results as a table, a summary and a chart."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from occ_lightning.bench.cells import CODES, Cell

Result = dict[str, Any]

# Below both thresholds, Python and autograd overhead dominates the time of a call.
_SMALL_BATCH_ROW_COUNT = 1024
_SMALL_BATCH_SCORE_COUNT = 2**15
_COLUMNS = ("ours", "eager", "compiled")
_MARKERS = "osD^v"
HEADER = (
    "Microseconds (medians, or means where there are pauses) and their interquartile range;\n"
    "! marks a baseline whose result is outside the tolerance.\n"
    "The percentage in the copy column is the copy's time divided by ours.\n"
    f"{'cell':<60}{'threads':>7}{'ours':>15}{'eager':>15}{'compiled':>15}{'copy':>15}"
    f"{'speed-up':>9}  peak MB: ours, eager, compiled"
)


def format_title(machine: dict[str, Any]) -> str:
    kernel = machine["kernel"] or "no"
    return f"{machine['device']}, {kernel} kernel, torch {machine['torch']}"


def format_result(result: Result) -> str:
    """Format one cell as a table row, followed by a row for each third-party library."""
    seconds = result["seconds"]

    def format_timing(name: str) -> str:
        if name not in seconds:
            return "-"
        prefix = "!" if name in result["inexact"] else ""
        return f"{prefix}{seconds[name] * 1e6:.0f} {result['spread'][name]:4.0%}"

    cell = Cell(*(result[field] for field in Cell._fields))
    megabytes = {name: f"{size / 1e6:.1f}" for name, size in result["peak_bytes"].items()}
    timing_columns = "".join(f"{format_timing(name):>15}" for name in _COLUMNS)
    copy_column = f"{seconds['copy'] * 1e6:.0f} {seconds['copy'] / seconds['ours']:4.0%}"
    memory_column = ", ".join(megabytes[name] for name in _COLUMNS if name in megabytes)
    lines = [
        f"{cell!s:<60}{cell.threads:>7}{timing_columns}{copy_column:>15}"
        f"{result['speedup']:>8.2f}x  {memory_column}"
    ]
    if "matmul_share" in result:
        lines.append(
            f"  ours is at {result['matmul_share']:.0%} of the matmul rate, "
            f"{result['matmul_rate'] / 1e9:.0f} GFLOP/s; eager is {result['eager_formulation']}"
        )
    variant_labels = {
        "unpadded": f"  ours on the {cell.valid_row_count} valid rows only",
        "ours_compiled": "  ours under torch.compile",
    }
    for name in variant_labels.keys() & seconds.keys():
        speedup = result["speedup"] * seconds["ours"] / seconds[name]
        lines.append(f"{variant_labels[name]:<67}{format_timing(name):>15}{speedup:>53.2f}x")
    for peer, speedup in result["peer_speedups"].items():
        label = f"  {peer}, {result['peer_variants'][peer]}"
        lines.append(f"{label:<82}{format_timing(peer):>15}{speedup:>38.2f}x  {megabytes[peer]}")
    lines += [f"  {peer} failed: {error}" for peer, error in result["peer_errors"].items()]
    return "\n".join(lines)


def _is_small_batch(result: Result) -> bool:
    row_count: int = result["rows"]
    score_count: int = row_count * result["classes"]
    return row_count < _SMALL_BATCH_ROW_COUNT and score_count < _SMALL_BATCH_SCORE_COUNT


def _get_group_name(result: Result) -> str:
    """Return the summary group of `result`.

    Small batches and trellis codes form separate groups, since they would skew the task's mean.
    """
    qualifiers = [] if result["k"] == Cell().k else [f"k={result['k']}"]
    if _is_small_batch(result):
        qualifiers.append("small batches")
    elif result["trellis"]:
        qualifiers.append("on a trellis")
    if result["dtype"] != "float32":
        qualifiers.append(result["dtype"])
    return ", ".join([result["task"], *qualifiers])


def summarize_results(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Return the cell count and the geometric mean, minimum and maximum speedup of each group."""
    speedups_by_group = defaultdict(list)
    for result in results:
        speedups_by_group[_get_group_name(result)].append(result["speedup"])
    return {
        name: {
            "cells": len(speedups),
            "geometric_mean": geometric_mean(speedups),
            "worst": min(speedups),
            "best": max(speedups),
        }
        for name, speedups in speedups_by_group.items()
    }


def format_summary(results: Sequence[Result]) -> list[str]:
    return [
        f"{name}: {group['geometric_mean']:.2f}x the faster baseline as a geometric mean of "
        f"{group['cells']} cells, from {group['worst']:.2f}x to {group['best']:.2f}x"
        for name, group in summarize_results(results).items()
    ]


def _get_chart_label(result: Result) -> str:
    if _is_small_batch(result):
        return f"{result['task']}, small batches"
    if result["task"] == "train":
        return f"train, {result['rows']:,} x {result['classes']:,}"
    return str(result["task"])


def draw_chart(results: Sequence[Result], chart_title: str) -> Figure:
    """Plot each cell's speedup, with one row for each `train` shape and for each other task."""
    labels = list(dict.fromkeys(map(_get_chart_label, results)))
    figure = Figure(figsize=(8, 1.6 + 0.36 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for index, code in enumerate(CODES):
        if code_results := [result for result in results if result["code"] == code]:
            offset = (index - 2) * 0.14
            y_values = [labels.index(_get_chart_label(result)) + offset for result in code_results]
            speedups = [result["speedup"] for result in code_results]
            style: dict[str, Any] = {"color": f"C{index}", "marker": _MARKERS[index], "alpha": 0.7}
            axes.scatter(speedups, y_values, 16, label=code, **style)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", ylim=(len(labels) - 0.5, -0.5), title=chart_title)
    axes.set_xlabel("times as fast as the faster of eager and compiled PyTorch")
    axes.set_yticks(range(len(labels)), labels)
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(CODES), frameon=False)
    return figure
