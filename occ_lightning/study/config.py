"""The options of a study, and their merge with the options saved in its directory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from occ_lightning.codes import LEARNT
from occ_lightning.config import Config, declare_option
from occ_lightning.data import ClassificationDataModule
from occ_lightning.ops.options import Activation, Loss
from occ_lightning.study.analysis.metrics import METRICS, MetricName
from occ_lightning.study.grid import CodeChoice, to_unique_list
from occ_lightning.training.callbacks import MONITORS, Monitor
from occ_lightning.validation import validate_choice, validate_integer, validate_real

MAX_SEED_COUNT = 1000

# Each axis of the grid, and the model option that supplies its value when the axis is None.
_AXIS_MODEL_OPTIONS = {
    "codebooks": "codebook",
    "num_outputs": "num_outputs",
    "losses": "loss",
    "activations": "activation",
}


def _validate_lrs(name: str, lrs: Any) -> list[float]:
    return [validate_real(name, lr, 1e-12) for lr in to_unique_list(lrs)]


def _validate_jobs(name: str, jobs: Any) -> int:
    return -1 if jobs == -1 else validate_integer(name, jobs, 1)


@dataclass(frozen=True)
class StudyConfig(Config):
    """The options documented in `Study`. None selects the saved value, or else the default."""

    data: ClassificationDataModule | Mapping[str, Any] | str | Path | None = None
    codebooks: Sequence[CodeChoice] | CodeChoice | None = declare_option(
        None, lambda _, choices: to_unique_list(choices)
    )
    losses: Sequence[Loss] | Loss | None = None
    activations: Sequence[Activation] | Activation | None = None
    seeds: int | None = declare_option(None, validate_integer, 1, MAX_SEED_COUNT)
    _: KW_ONLY
    num_outputs: Sequence[int] | int | None = None
    folds: int | None = declare_option(None, validate_integer, 1, 100)
    metric: MetricName | None = declare_option(None, validate_choice, METRICS)
    monitor: Monitor | None = declare_option(None, validate_choice, MONITORS)
    lrs: Sequence[float] | None = declare_option(None, _validate_lrs)
    baseline: Sequence[str] | str | None = None
    margin: float | None = declare_option(None, validate_real, 0, 100)
    alpha: float | None = declare_option(None, validate_real, 1e-6, 0.5)
    out: str | os.PathLike[str] | None = None
    jobs: int | None = declare_option(None, _validate_jobs)
    threads: int | None = declare_option(None, validate_integer, 1, 4096)
    model: Mapping[str, Any] | None = None
    trainer: Mapping[str, Any] | None = None

    def get_axis(self, name: str, default: Any) -> list[Any]:
        """Return the option `name`, or `default` if it is None, as a list of unique values."""
        value = getattr(self, name)
        return to_unique_list(default if value is None else value)


def merge_saved_options(config: StudyConfig, saved: Mapping[str, Any]) -> StudyConfig:
    """Return `config` with each unset option taken from `config.model`, or else from `saved`.

    The grid's axes are removed from `model`. `data` and `baseline` are not merged here: the data
    module has its own defaults, and the saved baseline may be absent from the new grid.
    """
    model, trainer = (
        {name: value for name, value in (options or {}).items() if value is not None}
        for options in (config.model, config.trainer)
    )
    if config.lrs is not None and "lr" in model:
        raise ValueError(
            f"Expected `lrs` or `model.lr`, not both; got {config.lrs} and {model['lr']}"
        )
    fallbacks = {name: value for name, value in saved.items() if name not in ("data", "baseline")}
    for axis, model_option in _AXIS_MODEL_OPTIONS.items():
        fallbacks[axis] = model.pop(model_option, saved.get(axis))
    if "lr" in model:
        fallbacks["lrs"] = None
    if config.metric not in (None, saved.get("metric")):
        fallbacks["margin"] = None  # the unit of `margin` depends on `metric`
    saved_model = dict(saved.get("model", {}))
    if LEARNT not in config.get_axis("codebooks", LEARNT):
        saved_model.pop("bits", None)
    options: dict[str, Any] = {
        name: fallbacks.get(name) for name, value in vars(config).items() if value is None
    }
    options |= {"model": saved_model | model, "trainer": saved.get("trainer", {}) | trainer}
    return replace(config, **options)


def filter_serializable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that JSON and YAML can store, excluding those that are None."""
    return {name: value for name, value in options.items() if _is_serializable(value)}


def _is_serializable(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_serializable, value.values()))
    items = value if isinstance(value, list) else [value]
    return all(type(item) in (bool, int, float, str) for item in items)
