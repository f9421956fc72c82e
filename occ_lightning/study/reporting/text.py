"""Formatting findings as sentences and tables, for both the terminal and the HTML report."""

import math
from collections import Counter

from occ_lightning.names import pluralize
from occ_lightning.study.analysis.findings import Findings
from occ_lightning.study.analysis.metrics import METRICS, Metric
from occ_lightning.training.callbacks import MONITORS

_MIN_MARGIN_ROW_COUNT = 4.5  # the confidence bound, in rows, when all predictions agree
Table = list[list[str]]  # the first row is the header


def format_metric_label(metric: Metric) -> str:
    return f"{metric.title}, %" if metric.scale == 100 else metric.title


def create_verdict_tables(findings: Findings) -> dict[str, Table]:
    """Return the tables by title, starting with the one that the recommendation uses."""
    test_table = create_verdict_table(findings, "test")
    if findings.recommendation_split == "test":
        source = "Test rows" if findings.fold_count == 1 else "Cross-validation"
        return {f"{source}, used for the recommendation": test_table}
    val_title = "Validation rows (cross-fitted), used for the recommendation"
    return {val_title: create_verdict_table(findings, "val"), "Test rows": test_table}


def create_verdict_table(findings: Findings, split: str) -> Table:
    """Return each configuration's score and verdict on `split`, which is "val" or "test"."""
    metric, prefix = findings.metric, "val_" if split == "val" else ""
    score_column = f"{split}_{findings.metric_name}"
    key_columns = ["codebook", "loss", "activation"]
    if any(group.configuration.is_median for group in findings.groups):
        key_columns.append("decoder")
    rows = []
    for row in findings.summary.to_dict("records"):
        failures = [f"{row[status]} {status}" for status in ("diverged", "failed") if row[status]]
        difference = row[f"{prefix}difference"]
        cells = {column: row[column] for column in key_columns} | {
            "outputs": f"{row['num_outputs']:,}",
            format_metric_label(metric): _format_score(
                metric, row[score_column], row[f"{score_column}_ci"]
            ),
            "difference": _format_score(metric, difference, row[f"{prefix}high"] - difference, "+"),
            "verdict": ", ".join([row[f"{prefix}verdict"], *failures]),
        }
        if split == "test":
            for name in (name for name in MONITORS if name != findings.metric_name):
                score = _format_score(METRICS[name], row[f"test_{name}"])
                cells[format_metric_label(METRICS[name])] = score
            cells["parameters"] = f"{row['parameters']:,}"
            cells["seconds"] = "-" if math.isnan(row["seconds"]) else f"{row['seconds']:.1f}"
            cells |= {"lr": f"{row['lr']:g}"} if findings.candidate_lrs else {}
        rows.append(cells)
    return [list(rows[0]), *(list(cells.values()) for cells in rows)]


def create_monitor_table(findings: Findings) -> Table:
    """Return each loss's test score for monitor "error", and the changes for "ce" and "mse"."""
    metric, label = findings.metric, f"test {format_metric_label(findings.metric)}"
    table = [["loss", "runs", "runs where the picks differ", label, "if ce picks", "if mse picks"]]
    for row in findings.picking.to_dict("records"):
        changes = (
            _format_score(metric, row[monitor] - row["error"], row[f"{monitor}_ci"], "+")
            for monitor in ("ce", "mse")
        )
        counts = str(row["runs"]), str(row["differing"])
        table.append([row["loss"], *counts, _format_score(metric, row["error"]), *changes])
    return table


def format_monitor_conclusion(findings: Findings) -> str:
    """Return one sentence, covering all losses, on which monitor selected better epochs."""
    rows, clauses = findings.picking.to_dict("records"), []
    for row in rows:
        if row["wins"]:
            best_monitor = Counter(better for better, _ in row["wins"]).most_common(1)[0][0]
            worse_titles = " or ".join(
                METRICS[worse].title for better, worse in row["wins"] if better == best_monitor
            )
            suffix = f" for the {row['loss']} loss" if len(rows) > 1 else ""
            clauses.append(
                f"{METRICS[best_monitor].title} picked better epochs than {worse_titles}{suffix}"
            )
    if clauses:
        return f"Validation {', and '.join(clauses)}."
    if not any(row["differing"] for row in rows):
        return "Validation error, cross-entropy and MSE picked equally good epochs." if rows else ""
    return "None of validation error, cross-entropy and MSE was shown to pick better epochs."


def format_method(findings: Findings) -> str:
    """Describe the study's design and the meaning of its intervals."""
    seeds, fold_count = pluralize(findings.seed_count, "seed"), findings.fold_count
    val_count, test_count = len(findings.held_out["val"]), len(findings.held_out["test"])
    rows = f"{val_count:,} validation and {test_count:,} test rows"
    if findings.seed_count * fold_count == 1:
        return f"One seed on {rows}. One seed gives no interval and no verdict."
    design, sources = f"{seeds} on {rows}", "seeds and rows"
    if fold_count > 1:
        design = f"{seeds} of {fold_count}-fold cross-validation on {test_count:,} rows"
        sources = "seeds, rows and folds that share training rows"
    return (
        f"Means of {design}, with {100 - 100 * findings.alpha:g}% confidence intervals that "
        f"account for {sources}. Differences are from {findings.baseline.configuration}, and "
        "their intervals hold simultaneously. Equivalent means within "
        f"{_format_margin(findings)}, by two one-sided tests."
    )


def list_caveats(findings: Findings) -> list[str]:
    caveats, lrs = [], findings.candidate_lrs
    if findings.fold_count == 1 and not findings.is_cross_fitted:
        caveats.append(
            "The recommendation uses the test rows, because runs stored by release 0.1.0 or 0.2.0 "
            "have no cross-fitted validation scores. To use validation rows only, run the study "
            "in a new output directory."
        )
    if findings.fold_count in (2, 3):
        caveats.append("Fewer than four folds give very wide intervals; use five or more.")
    elif (findings.seed_count, findings.fold_count) == (2, 1):
        caveats.append("Two seeds give very wide intervals; use five or more.")
    if len(findings.held_out["test"]) * findings.margin < _MIN_MARGIN_ROW_COUNT:
        caveats.append("There are too few rows to show equivalence within this `margin`.")
    if len(lrs) > 2 and any(group.lr in (min(lrs), max(lrs)) for group in findings.groups):
        caveats.append(
            "A best learning rate is the minimum or maximum of `lrs`; try a wider range."
        )
    return caveats


def format_recommendation(findings: Findings) -> str:
    if (recommendation := findings.recommendation) is None:
        return "No recommendation: not all of the baseline's runs succeeded."
    metric, configuration = findings.metric, recommendation.group.configuration
    margin, is_single_split = _format_margin(findings), findings.fold_count == 1
    split_name = "validation" if findings.recommendation_split == "val" else "test"
    sample_name = f"{split_name} rows" if is_single_split else "folds"
    score_name = f"{split_name if is_single_split else 'cross-validated'} {metric.title}"
    verb = "keep" if recommendation.group is findings.baseline else "use"
    outputs = pluralize(configuration.code.num_outputs, "output")
    headline = f"Recommended: {verb} {configuration}, with {outputs}."
    if len(findings.groups) == 1:
        return f"{headline} It was the only configuration; add others with `codebooks` or `losses`."
    if recommendation.challenger is None or recommendation.difference is None:
        is_successful = all(group.is_successful for group in findings.groups)
        qualifier = "" if is_successful else " whose runs all succeeded"
        return (
            f"{headline} The {sample_name} show that no other configuration{qualifier} is clearly "
            f"better, or shorter and within {margin} of it."
        )
    mean = recommendation.difference.mean
    half_width = recommendation.difference.compute_half_width(findings.comparison_alpha)
    comparison = (
        f"{_format_score(metric, abs(mean), half_width)}{' points' if metric.scale == 100 else ''} "
        f"{'worse' if mean > 0 else 'better'} than the baseline's"
    )
    if recommendation.reason != "undecided":
        result = "better" if recommendation.reason == "better" else f"no more than {margin} worse"
        return (
            f"{headline} Its {score_name} is {comparison}, and a one-sided test shows that it "
            f"is {result}."
        )
    seed_count, row_factor = recommendation.required_seed_count, recommendation.row_factor
    requirements = [f"{seed_count} seeds"] if seed_count else []
    if row_factor:
        row_count = row_factor * len(findings.held_out[findings.recommendation_split])
        requirements.append(
            f"{float(f'{row_count:.2g}'):,.0f} {sample_name if is_single_split else 'rows'} "
            f"({row_factor:g} times as many)"
        )
    required_size = (
        f"About {' and '.join(requirements)}"
        if requirements
        else "Only far more rows or a wider `margin`"
    )
    return (
        f"{headline} The {sample_name} do not show that any other configuration is better, or "
        f"shorter and within {margin} of it. The nearest is "
        f"{recommendation.challenger.configuration}, whose {score_name} is {comparison}. "
        f"{required_size} would decide."
    )


def list_run_failures(findings: Findings) -> list[str]:
    remedies = {
        "diverged": "All its rows count as misclassified; try a lower learning rate.",
        "failed": "Run the study again to retry it.",
    }
    return [
        f"{run.codebook} {run.loss} {run.activation}, seed {run.seed}, "
        f"{f'fold {run.fold}, ' if findings.fold_count > 1 else ''}{run.status}"
        f"{': ' if run.message else ''}{run.message.rstrip('.')}. {remedies[run.status]}"
        for run in findings.runs.itertuples()
        if run.status != "ok" and run.decoder != "median"
    ]


def _format_margin(findings: Findings) -> str:
    margin = findings.metric.scale * findings.margin
    unit = " points" if margin > 1 else " point"
    return f"{margin:g}{unit if findings.metric.scale == 100 else ''}"


def _format_score(
    metric: Metric, value: float, half_width: float = math.nan, sign: str = ""
) -> str:
    if math.isnan(value):
        return "-"
    decimals = 2 if metric.scale == 100 else 4
    half_width = min(half_width, 1) if metric.scale == 100 else half_width  # a fraction is <= 1
    score = f"{metric.scale * value:{sign}.{decimals}f}"
    return (
        score if math.isnan(half_width) else f"{score} ± {metric.scale * half_width:.{decimals}f}"
    )
