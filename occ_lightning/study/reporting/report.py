"""Writing a study's output files: the CSV tables, the recommended config and report.html."""

import base64
import io
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import yaml
from matplotlib.figure import Figure

from occ_lightning.codes import has_free_length
from occ_lightning.codes.plot import MAX_DRAWN_BITS
from occ_lightning.data import IN_MEMORY_SOURCE, ClassificationDataModule
from occ_lightning.files import write_text
from occ_lightning.study.analysis.findings import Findings
from occ_lightning.study.analysis.statistics import ConfigurationRuns
from occ_lightning.study.config import filter_serializable
from occ_lightning.study.execution.shared_settings import SharedSettings
from occ_lightning.study.reporting import charts, text
from occ_lightning.tables.writing import escape_formula, write_rows
from occ_lightning.training.run_directory import save_codebook

REPORT_FILE_NAME, CONFIG_FILE_NAME = "report.html", "recommended.yaml"
_MAX_MATRIX_CLASS_COUNT, _MAX_LISTED_CONFUSION_COUNT = 64, 10


def write_outputs(
    findings: Findings,
    shared: SharedSettings,
    data: ClassificationDataModule,
    data_summary: str,
    directory: Path,
) -> None:
    for name, frame in ("runs.csv", findings.runs), ("summary.csv", findings.summary):
        rows = (map(_format_cell, row) for row in frame.itertuples(index=False))
        write_rows(directory / name, [frame.columns, *rows])
    config = ""
    (directory / CONFIG_FILE_NAME).unlink(missing_ok=True)  # an earlier recommendation is stale
    if findings.recommendation:
        config = _create_fit_config(findings.recommendation.group, shared, data, directory)
        write_text(directory / CONFIG_FILE_NAME, config)
    html = _render_report(findings, shared, data.spec.class_names, data_summary, config)
    write_text(directory / REPORT_FILE_NAME, html)


def _format_cell(value: object) -> object:
    if isinstance(value, float):  # Lightning logs in float32, which has 7 significant digits
        return "" if math.isnan(value) else f"{value:.7g}"
    return "" if value is None else escape_formula(value)


def _create_fit_config(
    group: ConfigurationRuns,
    shared: SharedSettings,
    data: ClassificationDataModule,
    directory: Path,
) -> str:
    """Return the YAML config that trains `group`, and save its codebook if it has no name."""
    code = group.configuration.code
    model: dict[str, Any] = dict.fromkeys(("codebook", "num_outputs", "loss", "activation"))
    model |= shared.get_model_options(group.configuration) | shared.hparams | {"lr": group.lr}
    if group.configuration.is_median:
        model["decoder"] = "median"
    if code.standard_name is None:
        # The digest in the name prevents a later recommendation from overwriting the file.
        path = directory / f"codebook_{code.digest}.csv"
        model["codebook"] = save_codebook(code.codebook, data.spec, path)
    elif not code.learnt_options:
        model["codebook"] = code.standard_name
        if has_free_length(code.standard_name):
            model["num_outputs"] = code.num_outputs
    data_options = asdict(data.config)
    if data.config.source == IN_MEMORY_SOURCE:  # an omitted source would select the bundled sample
        data_options["source"] = "PATH_TO_YOUR_DATA"
    if code.standard_name and data.spec.unseen:  # classes that only another codebook lists
        data_options["classes"] = list(data.spec.class_names)
    config: dict[str, Any] = {
        "monitor": shared.monitor,
        "model": filter_serializable(model),
        "data": filter_serializable(data_options),
        "trainer": filter_serializable(shared.trainer_options),
    }
    omitted = [f"trainer.{x}" for x in shared.trainer_options if x not in config["trainer"]]
    comment = f"# The study also had {', '.join(omitted)}.\n" if omitted else ""
    return comment + str(
        yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=False)
    )


def _render_report(
    findings: Findings,
    shared: SharedSettings,
    class_names: tuple[str, ...],
    data_summary: str,
    config: str,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    codes = dict.fromkeys(group.configuration.code for group in findings.groups)
    return environment.get_template("report.html.jinja").render(
        findings=findings,
        text=text,
        data_summary=data_summary,
        config=config,
        settings={name: shared.settings[name] for name in ("model", "data", "trainer", "run")},
        score_chart=_to_data_url(charts.plot_scores(findings)),
        curve_chart=_to_data_url(charts.plot_learning_curves(findings)),
        codebooks={
            code.label: _to_data_url(charts.plot_codebook(code))
            for code in codes
            if not code.learnt_options
            and code.codebook.num_classes * code.num_outputs <= MAX_DRAWN_BITS
        },
        class_names=class_names,
        confusions={
            str(group.configuration): _summarize_confusions(findings, group, class_names)
            for group in findings.groups
        },
    )


def _summarize_confusions(
    findings: Findings, group: ConfigurationRuns, class_names: tuple[str, ...]
) -> dict[str, Any]:
    counts = {pair: int(count) for pair, count in findings.count_confusions(group).items()}
    errors = [
        (class_names[actual], class_names[predicted], count)
        for (actual, predicted), count in counts.items()
        if actual != predicted
    ]
    indices = range(len(class_names)) if len(class_names) <= _MAX_MATRIX_CLASS_COUNT else ()
    return {
        "matrix": [[counts.get((row, column), 0) for column in indices] for row in indices],
        "errors": errors[:_MAX_LISTED_CONFUSION_COUNT],
        "max_error_count": errors[0][2] if errors else 1,
    }


def _to_data_url(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
