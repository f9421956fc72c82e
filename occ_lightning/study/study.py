"""Planning and running a study."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from occ_lightning.codes import has_free_length
from occ_lightning.config import accept_options_of
from occ_lightning.data import DataRequirements, SplitRules, summarize_splits
from occ_lightning.files import parse_local_path
from occ_lightning.migrations.study_formats import StudyMigration
from occ_lightning.models.config import BIT_DECODERS, require_ordered_classes
from occ_lightning.models.pretrained import get_pretrained_image_size, is_pretrained_name
from occ_lightning.study.analysis.findings import HELD_OUT_SPLITS, Findings
from occ_lightning.study.analysis.metrics import METRICS
from occ_lightning.study.analysis.statistics import ConfigurationRuns, HeldOutRows
from occ_lightning.study.config import (
    MAX_SEED_COUNT,
    StudyConfig,
    filter_serializable,
    merge_saved_options,
)
from occ_lightning.study.execution.shared_settings import SharedSettings
from occ_lightning.study.execution.trial import Trial
from occ_lightning.study.execution.workers import WorkerPool
from occ_lightning.study.folds import create_data_module, create_folds
from occ_lightning.study.grid import (
    Code,
    Configuration,
    create_codes,
    create_grid,
    find_baseline,
    get_listed_classes,
    to_unique_list,
)
from occ_lightning.study.reporting.report import write_outputs
from occ_lightning.study.run_result import RunResult
from occ_lightning.study.storage import StudyDirectory, get_default_directory, to_file_name
from occ_lightning.training.callbacks import create_sort_key

_DEFAULT_CODEBOOKS = ("one_hot", "binary", "constant_weight")
_DEFAULT_ORDINAL_CODEBOOKS = ("one_hot", "ordinal")
# No compared run uses this seed, so tuning `lr` does not bias the compared scores.
_TUNING_SEED = 2**31


class Study:
    """A validated plan to train codebooks x losses x activations x seeds on one data set.

    If `out` contains a study, omitted options take the values that it saved.

    Args:
        data: A data module, its source, or a dict of its arguments. By default, the bundled sample.
        codebooks: Names of codes, or CSV files. By default one_hot, binary and constant_weight; or
            for mae and kappa, one_hot and ordinal.
        losses: Any of ce, mse and target_mse. By default ce.
        activations: softmax, sigmoid or both. By default softmax.
        seeds: The number of seeds, starting from 0. By default 3.
        num_outputs: The code lengths to compare for max_distance and learnt.
        folds: Folds of cross-validation, or 1 for a single split. By default 5 for under 10,000
            rows that come with no split and no val_size or test_size, and otherwise 1.
        metric: The metric that is compared: error (the default), ce, mse, balanced_accuracy or
            macro_f1; or, for ordered classes, mae or kappa.
        monitor: The validation metric that selects each run's epoch: error, ce or mse. By default
            ce for a table or timm backbone, and otherwise error.
        lrs: Learning rates to try for each configuration. The best on validation rows is used.
        baseline: The codebook, loss or activation of the configuration to compare with. By
            default the one closest to one_hot, ce and softmax.
        margin: Smaller differences count as ties. By default 0.2 percentage point of error,
            balanced_accuracy or macro_f1; 0.01 of ce or kappa; 0.005 of mse; or 0.02 of mae.
        alpha: The maximum probability that any of the study's verdicts is false. By default 0.05.
        out: The study's directory. By default one in studies/, named by a digest of the settings.
        jobs: The number of parallel runs, or -1 for one on each core or GPU. By default 1.
        threads: Threads for each run. By default the cores are divided among the jobs.
        model: Arguments of `CodeClassifier`. Its `codebook`, `num_outputs`, `loss` and `activation`
            apply if the corresponding list is omitted.
        trainer: Arguments of the Trainer.

    Example:
        >>> len(Study(codebooks=["one_hot", "binary"], losses=["ce", "mse"]).grid)
        4
    """

    @accept_options_of(StudyConfig)
    def __init__(self, config: StudyConfig) -> None:
        directory = StudyDirectory(parse_local_path("out", config.out)) if config.out else None
        saved_options = directory.load_options() if directory else {}
        migration = directory.migration if directory else StudyMigration()
        has_explicit_lengths = config.num_outputs is not None
        config = merge_saved_options(config, saved_options)
        self.data = create_data_module(config, saved_options.get("data", {}))
        overrides = migration.migrate_inputs(vars(config), self.data, create_codes)
        config = replace(config, **overrides)

        self.seeds = range(config.seeds or 3)
        self.metric_name = config.metric or "error"
        self.metric = METRICS[self.metric_name]
        self.margin = self.metric.default_margin if config.margin is None else config.margin
        self.alpha = config.alpha or 0.05
        self.lrs = config.get_axis("lrs", ())
        self.workers = WorkerPool(config.jobs, config.threads, config.trainer or {})
        codes = self._create_codes(config, has_explicit_lengths, migration.split_rules)
        self.grid = self._create_grid(config, codes)
        self.baseline = self._find_baseline(config, saved_options.get("baseline"))
        self.folds = create_folds(self.data, config.folds)
        self.shared = SharedSettings(config, self.folds, self.grid, migration)
        self.held_out = {x: HeldOutRows.from_folds(self.folds, x) for x in HELD_OUT_SPLITS}
        self.path = directory.path if directory else get_default_directory(self.shared.settings)

    def _create_codes(
        self, config: StudyConfig, has_explicit_lengths: bool, split_rules: SplitRules
    ) -> list[Code]:
        """Freeze the splits with the class names in `config.codebooks`, then create the codes."""
        model = config.model or {}
        defaults = _DEFAULT_ORDINAL_CODEBOOKS if self.metric.is_ordinal else _DEFAULT_CODEBOOKS
        choices = config.get_axis("codebooks", defaults)
        class_names, backbone = get_listed_classes(choices), model.get("backbone", "auto")
        image_size = get_pretrained_image_size(backbone) if is_pretrained_name(backbone) else None
        self.data.prepare_splits(
            DataRequirements("fit", class_names, image_size, split_rules, is_shared=True)
        )
        spec = self.data.spec
        if self.metric.is_ordinal:
            require_ordered_classes(f"`metric` {self.metric_name}", spec)
            if not spec.has_ordinal_metrics:
                raise ValueError(
                    f"`metric` {self.metric_name} requires 3 to 200 ordered classes that are not "
                    f"handwritten characters, but the data has {spec}"
                )
        uses_lengths = has_explicit_lengths or any(map(has_free_length, choices))
        lengths = config.get_axis("num_outputs", ()) if uses_lengths else []
        return create_codes(choices, lengths, spec, model.get("bits"))

    def _create_grid(self, config: StudyConfig, codes: list[Code]) -> list[Configuration]:
        losses = config.get_axis("losses", "ce")
        grid = create_grid(codes, losses, config.get_axis("activations", "softmax"))
        decoder = (config.model or {}).get("decoder")
        if decoder in BIT_DECODERS and all(x.activation != "sigmoid" for x in grid):
            raise ValueError(
                f"`model.decoder` {decoder} applies only to sigmoid runs, and the study has none; "
                "add sigmoid to `activations`"
            )
        if self.metric.is_ordinal and decoder != "median":
            return [replace(x, is_median=is_median) for x in grid for is_median in (False, True)]
        return grid

    def _find_baseline(self, config: StudyConfig, saved_names: list[str] | None) -> Configuration:
        saved_matches = [x for x in self.grid if list(map(to_file_name, x.names)) == saved_names]
        if config.baseline is None and saved_matches:
            return saved_matches[0]
        return find_baseline(self.grid, to_unique_list(config.baseline or ()))

    @property
    def tuning_run_count(self) -> int:
        """The number of learning-rate tuning runs for each configuration."""
        return len(self.lrs) * len(self.folds) if len(self.lrs) > 1 else 0

    def describe_data(self) -> str:
        summary = summarize_splits(self.folds[0].splits)
        if len(self.folds) == 1:
            return summary
        rows = f"{len(self.held_out['test']):,} of the {self.data.spec.num_rows:,} rows"
        return f"{len(self.folds)}-fold cross-validation on {rows}. The first fold is:\n{summary}"

    def run(self, progress: bool = True) -> Findings:
        """Train the runs that are missing from the directory, then write the tables and report.

        Args:
            progress: Whether to show a progress bar.

        Returns:
            The `Findings`, with the DataFrames `runs`, `summary` and `picking`.

        Example:
            >>> study = Study(codebooks="binary", seeds=1, trainer={"max_steps": 1})
            >>> study.run(progress=False).summary["verdict"].tolist()
            ['baseline']
        """
        directory = StudyDirectory(self.path)
        trained_count = sum(not configuration.is_median for configuration in self.grid)
        run_count = trained_count * (len(self.seeds) * len(self.folds) + self.tuning_run_count)
        with (
            directory.lock(self.shared.settings),
            tqdm(total=run_count, unit="run", smoothing=0, disable=not progress) as progress_bar,
        ):
            directory.save_labels(self.data.spec, self.held_out)
            codes = to_unique_list(configuration.code for configuration in self.grid)
            directory.save_options(self._get_resolved_options(codes), codes, self.data.spec)
            groups = self._run_grid(directory, progress_bar)
            findings = Findings(
                list(groups.values()),
                groups[self.baseline],
                self.held_out,
                self.metric_name,
                self.margin / self.metric.scale,
                self.alpha,
                self.lrs,
            )
            write_outputs(findings, self.shared, self.data, self.describe_data(), self.path)
        return findings

    def _get_resolved_options(self, codes: list[Code]) -> dict[str, Any]:
        """Return the options that recreate this study even if the library's defaults change."""
        shared, data = self.shared, self.folds[0]
        model = shared.model_options | shared.hparams | ({"lr": None} if self.lrs else {})
        model["bits"] = next((x.learnt_options["bits"] for x in codes if x.learnt_options), None)
        data_options = asdict(data.create_record().config) | {"distortion": data.distortion}
        return {
            "model": filter_serializable(model),
            "data": filter_serializable(data_options),
            "trainer": filter_serializable(shared.stored_trainer_options),
            "num_outputs": to_unique_list(
                code.learnt_options.get("num_outputs", code.num_outputs)
                for code in codes
                if has_free_length(code.standard_name)
            ),
            "losses": to_unique_list(configuration.loss for configuration in self.grid),
            "activations": to_unique_list(configuration.activation for configuration in self.grid),
            "seeds": len(self.seeds),
            "folds": len(self.folds),
            "metric": self.metric_name,
            "monitor": shared.monitor,
            "lrs": self.lrs or None,
            "baseline": [to_file_name(name) for name in self.baseline.names],
            "margin": self.margin,
            "alpha": self.alpha,
        }

    def _run_grid(
        self, directory: StudyDirectory, progress_bar: tqdm
    ) -> dict[Configuration, ConfigurationRuns]:
        fold_indices = range(len(self.folds))
        lrs, failures = self._tune_lrs(directory, progress_bar)
        progress_bar.update(len(failures) * len(self.seeds) * len(self.folds))
        # Seed-major order, so that an interrupted study has complete seeds.
        trials = {
            (configuration, seed, fold): self._create_trial(configuration, lr, seed, fold)
            for seed, fold, (configuration, lr) in product(self.seeds, fold_indices, lrs.items())
            if configuration not in failures
        }
        runs = self._run_trials(trials, directory, progress_bar)
        groups = {}
        for configuration, lr in lrs.items():
            results = [
                [failures.get(configuration) or runs[configuration, seed, x] for x in fold_indices]
                for seed in self.seeds
            ]
            parameter_count = self.shared.parameter_counts[configuration]
            groups[configuration] = ConfigurationRuns(configuration, lr, parameter_count, results)
        return groups

    def _tune_lrs(
        self, directory: StudyDirectory, progress_bar: tqdm
    ) -> tuple[dict[Configuration, float], dict[Configuration, RunResult]]:
        """Return each configuration's best `lr`, and a failed result if its tuning failed."""
        if not self.tuning_run_count:
            return dict.fromkeys(
                self.grid, self.lrs[0] if self.lrs else self.shared.hparams["lr"]
            ), {}
        fold_indices, val_rows = range(len(self.folds)), self.held_out["val"]
        trials = {
            (configuration, lr, fold): self._create_trial(configuration, lr, _TUNING_SEED, fold)
            for configuration, lr, fold in product(self.grid, self.lrs, fold_indices)
        }
        runs = self._run_trials(trials, directory, progress_bar)

        def get_sort_key(configuration: Configuration, lr: float) -> tuple[float, ...]:
            fold_runs = [runs[configuration, lr, fold] for fold in fold_indices]
            # A median configuration shares its base configuration's runs, and therefore its `lr`.
            group = ConfigurationRuns(replace(configuration, is_median=False), lr, 0, [fold_runs])
            score, ce = (
                metric.sign * float(group.compute_row_values(metric, "val", val_rows).mean())
                for metric in (self.metric, METRICS["ce"])
            )
            ce = fold_runs[0].measures.get("val_ce", ce)  # format 1 stored only the mean
            return create_sort_key(score if group.is_successful else math.inf, ce)

        failures = {
            configuration: RunResult("failed", f"tuning at lr {lr:g}: {run.message}")
            for (configuration, lr, _), run in runs.items()
            if run.status == "failed"
        }
        best_lrs = {x: min(sorted(self.lrs), key=lambda lr: get_sort_key(x, lr)) for x in self.grid}
        return best_lrs, failures

    def _create_trial(self, configuration: Configuration, lr: float, seed: int, fold: int) -> Trial:
        is_tuning, is_cross_validated = seed == _TUNING_SEED, len(self.folds) > 1
        key = f"{configuration.code.digest}-{configuration.loss}-{configuration.activation}"
        key += f"-lr{lr!r}-tuning" if is_tuning else f"-lr{lr!r}-seed{seed}"
        return Trial(
            key=f"{key}-fold{fold}" if is_cross_validated else key,
            seed=seed + fold * MAX_SEED_COUNT,  # offset per fold for independent RNG streams
            fold=fold,
            monitor=self.shared.monitor,
            evaluates_test=not is_tuning,
            is_cross_fitted=not (is_tuning or is_cross_validated),
            model_options=self.shared.get_model_options(configuration) | {"lr": lr},
            trainer_options=self.shared.trainer_options,
        )

    def _run_trials[Index](
        self, trials: Mapping[Index, Trial], directory: StudyDirectory, progress_bar: tqdm
    ) -> dict[Index, RunResult]:
        trials_by_key = {trial.key: trial for trial in trials.values()}
        runs = directory.load_completed_runs(trials_by_key)
        if not progress_bar.disable:
            progress_bar.initial += len(runs)  # excludes stored runs from the time estimate
        progress_bar.update(len(runs))
        pending_trials = [trial for key, trial in trials_by_key.items() if key not in runs]
        for key, run in self.workers.run_trials(pending_trials, self.folds):
            directory.save_run(key, run)
            runs[key] = run
            if run.status != "ok":
                progress_bar.set_postfix_str(f"a run has {run.status}", refresh=False)
            progress_bar.update()
        return {index: runs[trial.key] for index, trial in trials.items()}


def compare(*args: Any, progress: bool = True, **options: Any) -> pd.DataFrame:
    """Run a `Study`, and return a row for each of its runs.

    Args:
        args: The positional arguments of `Study`, from `data` to `seeds`.
        progress: Whether to show a progress bar.
        options: The keyword arguments of `Study`.

    Returns:
        The rows of the study's runs.csv.

    Example:
        >>> runs = compare(codebooks="binary", seeds=1, trainer={"max_steps": 1}, progress=False)
        >>> runs[["codebook", "num_outputs", "status"]].values.tolist()
        [['binary', 4, 'ok']]
    """
    return Study(*args, **options).run(progress).runs
