"""`occ bench`. Modules that load torch are imported inside functions, to keep `--help` fast."""

import argparse
import json
from pathlib import Path
from typing import Any

from occ_lightning.bench import cells
from occ_lightning.cli.charts import parse_chart_path, save_chart
from occ_lightning.cli.lists import normalize_list_arguments
from occ_lightning.cli.parser import Parser, UsageError
from occ_lightning.files import write_text
from occ_lightning.outputs import record_output, validate_output_path

# Option name: (field of `Cell`, keyword arguments of `add_argument`).
_CELL_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "tasks": ("task", {"choices": cells.TASKS, "metavar": "TASK"}),
    "rows": ("rows", {"type": int}),
    "features": ("features", {"type": int}),
    "classes": ("classes", {"type": int}),
    "k": ("k", {"type": int}),
    "codebooks": ("code", {"choices": cells.CODES}),
    "losses": ("loss", {"choices": ["ce", "mse"]}),
    "activations": ("activation", {"choices": ["softmax", "sigmoid"]}),
    "dtypes": ("dtype", {"choices": ["float32", "float64", "bfloat16", "float16"]}),
    "threads": ("threads", {"type": int}),
}
_JSON_HEADER_PATTERN = rb'(?s)\{\s*"machine": \{.*?\},\s*"(summary|process)": '


def run(name: str, description: str, arguments: list[str]) -> None:
    arguments = normalize_list_arguments(
        arguments, [f"--{option}" for option in _CELL_OPTIONS], as_json=False
    )
    options = _create_parser(name, description).parse_args(arguments)
    selected_cells = _select_cells(options)
    if options.json.resolve() == options.chart.resolve():
        raise UsageError(f"--json and --chart name the same file, {options.json}")
    policy = {"overwrite": options.overwrite, "inputs": (options.fit, options.source)}
    validate_output_path(
        "json", options.json, "bench", header_pattern=_JSON_HEADER_PATTERN, **policy
    )
    if options.fit:
        _benchmark_fit(options)
    elif options.language_model:
        _benchmark_language_model(options)
    else:
        validate_output_path("chart", options.chart, "bench", **policy)
        _benchmark_cells(selected_cells, options)


def _benchmark_fit(options: argparse.Namespace) -> None:
    if not options.fit.is_file():
        raise UsageError(f"--fit: config file not found: {options.fit}")

    from occ_lightning.bench import fitting

    print("Timing occ fit, then a plain PyTorch script, which takes minutes.", flush=True)
    content = fitting.measure_fit(options.fit, options.source)
    _write_json(options.json, content)
    print(*fitting.format_report(content), f"Wrote {options.json}.", sep="\n")


def _benchmark_language_model(options: argparse.Namespace) -> None:
    from occ_lightning.bench import language_model, suite

    device, use_compile = suite.resolve_device(options.device), not options.no_compile
    content = language_model.measure_training_step(
        options.language_model, device, options.seconds, use_compile
    )
    _write_json(options.json, content)
    print(*language_model.format_report(content), f"Wrote {options.json}.", sep="\n")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1))
    record_output(path, "bench")


def _benchmark_cells(selected_cells: list[cells.Cell], options: argparse.Namespace) -> None:
    from tqdm.auto import tqdm

    from occ_lightning.bench import report, suite

    device = suite.resolve_device(options.device)
    machine = suite.describe_machine(device)
    print(report.format_title(machine), report.HEADER, sep="\n")
    results: list[report.Result] = []
    failures = []
    for cell in tqdm(selected_cells, unit="cell", leave=False, disable=None):
        try:
            results.append(
                suite.measure_cell(
                    cell, device, options.seconds, not options.no_compile, options.pause
                )
            )
        except RuntimeError as error:  # Out of memory, or a result that fails validation.
            failures.append(f"{cell}: {error}")
            tqdm.write(f"{cell} failed.")
            continue
        tqdm.write(report.format_result(results[-1]))
        content = {
            "machine": machine,
            "summary": report.summarize_results(results),
            "cells": results,
        }
        # Write after every cell, so that an interrupt loses at most one result.
        _write_json(options.json, content)
    if results:
        save_chart(report.draw_chart(results, report.format_title(machine)), options.chart)
        record_output(options.chart, "bench")
        print("", *report.format_summary(results), sep="\n")
        print(f"Wrote {options.json} and {options.chart}.")
    if failures:
        raise ValueError(
            f"{len(failures)} of {len(selected_cells)} cells failed: {'; '.join(failures)}"
        )


def _select_cells(options: argparse.Namespace) -> list[cells.Cell]:
    filters = {
        field: values
        for option, (field, _) in _CELL_OPTIONS.items()
        if (values := getattr(options, option))
    }
    if not (options.full or options.recommender):
        get_sample = (
            cells.list_cpu_sample_cells if options.device == "cpu" else cells.list_gpu_sample_cells
        )
        return cells.expand_cells(filters) if filters else get_sample()
    grid = cells.list_grid_cells() if options.full else cells.list_recommender_cells()
    selected_cells = [
        cell
        for cell in grid
        if all(getattr(cell, field) in values for field, values in filters.items())
    ]
    if not selected_cells:
        flag = "--full" if options.full else "--recommender"
        raise UsageError(f"no cell of the grid matches {filters}; omit {flag} to time those values")
    return selected_cells


def _create_parser(name: str, description: str) -> Parser:
    parser = Parser(
        prog=f"occ {name}",
        description=description,
        epilog="example:\n  occ bench --rows 8192 --classes 1000 --no-compile\n\ntasks:\n"
        + "\n".join(f"  {task:<16}{text}" for task, text in cells.TASKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add_grid = parser.add_mutually_exclusive_group().add_argument
    add_grid("--full", action="store_true", help="time the whole grid rather than a sample of it")
    add_grid(
        "--recommender",
        action="store_true",
        help="time the grid's cells of padded steps, ranks, top-k, margins and softcaps",
    )
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--json", type=Path, default="bench.json", metavar="FILE", help="default: bench.json")
    add(
        "--chart",
        type=parse_chart_path,
        default="bench.png",
        metavar="FILE",
        help="default: bench.png",
    )
    add("--overwrite", action="store_true", help="replace files that are not earlier results")
    add("--seconds", type=float, default=0.5, help="the minimum time spent timing a cell")
    add("--pause", type=float, default=1.0, help="seconds between a large cell's calls; default: 1")
    add("--language-model", metavar="NAME", help="time a training step of this model instead")
    add("--no-compile", action="store_true", help="omit torch.compile, which is slow to start")
    add(
        "--fit", type=Path, metavar="CONFIG", help="time occ fit with this config instead, on a CPU"
    )
    add("--source", default="mnist", help="with --fit, the source of MNIST; default: mnist")
    group = parser.add_argument_group(
        "custom cells",
        "Every combination of these values is timed; with --full or --recommender, they filter\n"
        "the grid.\n"
        f"The codebooks custom and wide are random, with {cells.CUSTOM_OUTPUT_COUNT} and "
        f"{cells.WIDE_OUTPUT_COUNT} outputs. 0 threads means all.",
    )
    for option, (field, kwargs) in _CELL_OPTIONS.items():
        default = cells.Cell._field_defaults[field]
        group.add_argument(f"--{option}", nargs="+", help=f"default: {default}", **kwargs)
    return parser
