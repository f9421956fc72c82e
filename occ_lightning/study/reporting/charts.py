"""The charts of a study's report.

A color identifies a code. A marker or line style identifies a variant: a loss, an activation and
a decoder.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from occ_lightning.codes.plot import draw_codebook
from occ_lightning.study.analysis.findings import Findings
from occ_lightning.study.analysis.metrics import METRICS
from occ_lightning.study.grid import Code
from occ_lightning.study.reporting.text import format_metric_label

_MARKERS = "osD^vPX<>*"
_LINE_STYLES: tuple[Any, ...] = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def plot_scores(findings: Findings) -> Figure:
    """Plot each configuration's test score against its number of outputs."""
    metric, column = findings.metric, f"test_{findings.metric_name}"
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, summary = figure.add_subplot(), findings.summary
    lengths = sorted(set(summary["num_outputs"]))
    # Offset configurations of equal length horizontally around that length's tick.
    by_length = summary.groupby("num_outputs")["loss"]
    positions = summary["num_outputs"].map(lengths.index)
    positions += 0.5 * ((by_length.cumcount() + 0.5) / by_length.transform("size") - 0.5)
    colors, variant_indices = _assign_styles(findings)
    scores, half_widths = (metric.scale * summary[name] for name in (column, f"{column}_ci"))
    for group, position, score, half_width in zip(
        findings.groups, positions, scores, half_widths, strict=True
    ):
        names = group.configuration.names
        axes.errorbar(
            position,
            score,
            np.nan_to_num(half_width),
            color=colors[names[0]],
            marker=_MARKERS[variant_indices[names[1:]]],
            capsize=3,
        )
        if group is findings.baseline and not np.isnan(score):
            margin = metric.scale * findings.margin
            axes.axhspan(score - margin, score + margin, color="grey", alpha=0.12, linewidth=0)
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set(
        xlabel="outputs (the band is the baseline ± the margin)",
        ylabel=f"test {format_metric_label(metric)}",
        xlim=(-0.5, len(lengths) - 0.5),
        ylim=np.clip(
            axes.get_ylim(), -1 if column == "test_kappa" else 0, 102 if metric.scale > 1 else None
        ),
    )
    axes.grid(axis="y", alpha=0.3)
    _add_legend(figure, colors, variant_indices, uses_markers=True)
    return figure


def plot_learning_curves(findings: Findings) -> Figure:
    """Plot each configuration's mean validation metrics, truncated to its shortest run."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    colors, variant_indices = _assign_styles(findings)
    for axes, name in zip(figure.subplots(1, 3), ("error", "ce", "mse"), strict=True):
        for group in (x for x in findings.groups if not x.configuration.is_median):
            names = group.configuration.names
            validations = list(zip(*(run.curve for run in group if run.curve), strict=False))
            means = [np.mean([x[f"val_{name}"] for x in entries]) for entries in validations]
            axes.plot(
                [entries[0]["epoch"] for entries in validations],
                np.multiply(means, METRICS[name].scale),
                color=colors[names[0]],
                linestyle=_LINE_STYLES[variant_indices[names[1:]]],
                marker="." if len(validations) < 2 else "",
            )
        axes.set(xlabel="epoch", title=f"validation {format_metric_label(METRICS[name])}")
        axes.grid(alpha=0.3)
        axes.xaxis.get_major_locator().set_params(integer=True)
        min_value, max_value = axes.dataLim.intervaly
        if 0 < 8 * min_value < max_value:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_locator(NullLocator())
    _add_legend(figure, colors, variant_indices, uses_markers=False)
    return figure


def plot_codebook(code: Code) -> Figure:
    figure = Figure(figsize=(3.6, 3), layout="constrained")
    draw_codebook(code.codebook, figure.add_subplot(), code.label)
    return figure


def _assign_styles(findings: Findings) -> tuple[dict[str, str], dict[tuple[str, ...], int]]:
    names = [group.configuration.names for group in findings.groups]
    labels = dict.fromkeys(x[0] for x in names)
    variants = dict.fromkeys(sorted((x[1:] for x in names), key=len))  # median variants sort last
    colors = {label: f"C{index}" for index, label in enumerate(labels)}
    return colors, {variant: index for index, variant in enumerate(variants)}


def _add_legend(
    figure: Figure,
    colors: dict[str, str],
    variant_indices: dict[tuple[str, ...], int],
    uses_markers: bool,
) -> None:
    handles = {label: Line2D([], [], color=color, linewidth=6) for label, color in colors.items()}
    for variant, index in variant_indices.items():
        label = ", ".join(variant)
        if uses_markers:
            handles[label] = Line2D([], [], color="grey", linestyle="", marker=_MARKERS[index])
        elif "median" not in variant:
            handles[label] = Line2D([], [], color="grey", linestyle=_LINE_STYLES[index], marker="")
    legend = figure.legend(handles.values(), handles, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
