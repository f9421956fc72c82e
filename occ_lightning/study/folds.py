"""The data modules of a study: a copy of the caller's data module, and a module per fold."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from occ_lightning.data import IN_MEMORY_SOURCE, ClassificationDataModule
from occ_lightning.data.splitting.folds import FoldSplits
from occ_lightning.data.splitting.splits import Splits
from occ_lightning.study.config import StudyConfig

_DEFAULT_FOLD_COUNT = 5
_CROSS_VALIDATION_ROW_LIMIT = 10_000


def create_data_module(
    config: StudyConfig, saved_options: Mapping[str, Any]
) -> ClassificationDataModule:
    """Return a new data module for `config.data`, with unset options from `saved_options`."""
    if isinstance(config.data, ClassificationDataModule):
        return _copy_data_module(config.data, saved_options)
    options = {"source": config.data} if isinstance(config.data, str | Path) else config.data
    if not isinstance(options, Mapping | None):
        raise TypeError(
            f"Expected `data` to be a data module, a source or a dict, got {type(options).__name__}"
            "; pass arrays as ClassificationDataModule.from_datasets(..., test_size=0.2)"
        )
    options = {**saved_options, **(options or {})}
    if options.get("source") == IN_MEMORY_SOURCE:
        raise ValueError(
            f"The study in {config.out} does not record a data source; pass its data as `data`"
        )
    return ClassificationDataModule(**options)


def _copy_data_module(
    original: ClassificationDataModule, saved_options: Mapping[str, Any]
) -> ClassificationDataModule:
    data = copy.copy(original)
    data.trainer = None  # otherwise an earlier fit's Trainer is pickled for every worker
    overrides = {
        name: saved_options[name]
        for name, value in asdict(data.config).items()
        if value is None and saved_options.get(name) is not None
    }
    if overrides or data.splits.requirements.is_shared:
        data.config = replace(data.config, **overrides)
        data.splits = Splits(data.config, data.splits.datasets)
    return data


def create_folds(
    data: ClassificationDataModule, fold_count: int | None
) -> list[ClassificationDataModule]:
    """Return a data module for each fold, or `[data]` for a single split."""
    fold_count = fold_count or _get_default_fold_count(data)
    if fold_count == 1:
        if data.test_rows is None:
            raise ValueError(
                "A study with `folds` of 1 requires test rows, but the data has none; "
                "set `test_size` or `test_source`, or increase `folds`"
            )
        return [data]
    return [
        data.with_splits(FoldSplits(data.splits, index, fold_count)) for index in range(fold_count)
    ]


def _get_default_fold_count(data: ClassificationDataModule) -> int:
    has_separate_test = data.test_rows is not None and "test" not in data.splits.held_out
    has_separate_split = has_separate_test or "val" not in data.splits.held_out
    has_split_size = data.config.val_size is not None or data.config.test_size is not None
    is_large = data.spec.num_rows >= _CROSS_VALIDATION_ROW_LIMIT
    return 1 if is_large or has_separate_split or has_split_size else _DEFAULT_FOLD_COUNT
