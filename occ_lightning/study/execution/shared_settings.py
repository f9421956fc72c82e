"""The settings that all runs of a study share."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback

from occ_lightning.data import ArrayPreprocessor, ClassificationDataModule
from occ_lightning.data.readers.torch_dataset import DatasetEncoder
from occ_lightning.migrations.study_formats import Settings, StudyMigration
from occ_lightning.models import CodeClassifier
from occ_lightning.models.config import BIT_DECODERS
from occ_lightning.study.config import StudyConfig
from occ_lightning.study.digest import digest_object
from occ_lightning.study.grid import Configuration
from occ_lightning.training.callbacks import get_default_monitor
from occ_lightning.training.options import resolve_options
from occ_lightning.training.trainer import build_trainer, suppress_lightning_messages

_SAMPLE_EPOCHS = 7  # keeps a study of the bundled sample short
_UNSUPPORTED_TRAINER_OPTIONS = {
    **dict.fromkeys(("devices", "num_nodes", "strategy"), "each run has one device; use `jobs`"),
    **dict.fromkeys(("default_root_dir", "logger"), "all output is written to `out`"),
    **dict.fromkeys(
        ("limit_val_batches", "limit_test_batches", "fast_dev_run"), "every row is evaluated"
    ),
}
# Trainer options that do not affect whether runs are comparable.
_UNSTORED_TRAINER_OPTIONS = ("accelerator", "enable_progress_bar", "enable_model_summary")
_PER_CONFIGURATION_OPTIONS = ("codebook", "num_outputs", "bits", "loss", "activation", "decoder")


class SharedSettings:
    """Resolves the shared options, and builds every model once to validate them before training.

    Attributes:
        model_options: The `CodeClassifier` arguments, without the grid's axes.
        hparams: The shared model options after defaults are resolved from the data.
        parameter_counts: The number of model parameters of each configuration.
        settings: The content of study.json, which decides whether stored runs can be reused.
    """

    def __init__(
        self,
        config: StudyConfig,
        folds: Sequence[ClassificationDataModule],
        grid: Sequence[Configuration],
        migration: StudyMigration,
    ) -> None:
        data = folds[0]
        self.monitor = config.monitor or get_default_monitor(data.spec)
        self.model_options = {k: v for k, v in (config.model or {}).items() if k != "bits"}
        self.trainer_options = _resolve_trainer_options(config.trainer, data)
        self.stored_trainer_options = {
            name: value
            for name, value in self.trainer_options.items()
            if name not in _UNSTORED_TRAINER_OPTIONS
        }
        self.parameter_counts = {}
        with torch.random.fork_rng(devices=[]):
            for configuration in grid:
                model_options = self.get_model_options(configuration)
                hparams, self.parameter_counts[configuration] = _inspect_model(model_options, data)
        self.hparams = {k: v for k, v in hparams.items() if k not in _PER_CONFIGURATION_OPTIONS}
        if data.spec.has_many_classes and "label_smoothing" not in self.model_options:
            self.hparams["label_smoothing"] = None  # the default depends on each run's `loss`
        self.model_options["num_bins"] = self.hparams["num_bins"]  # fixed across folds
        self.settings = self._create_settings(folds, migration)

    def get_model_options(self, configuration: Configuration) -> dict[str, Any]:
        code = configuration.code
        options = self.model_options | (code.learnt_options or {"codebook": code.codebook})
        options |= {"loss": configuration.loss, "activation": configuration.activation}
        if configuration.activation != "sigmoid" and options.get("decoder") in BIT_DECODERS:
            del options["decoder"]
        return options

    def _create_settings(
        self, folds: Sequence[ClassificationDataModule], migration: StudyMigration
    ) -> Settings:
        digested_options: Settings = {
            "model": {
                name: self.model_options[name]
                for name in ("backbone", "decoder")
                if name in self.model_options and name not in self.hparams
            },
            "trainer": self.stored_trainer_options,
        }
        settings: Settings = {
            "rows": folds[0].create_record().fingerprints,
            "data": _get_data_settings(folds[0]),
            "model": self.hparams | {"decoder": "likelihood"},
            "trainer": {},
            "run": {"folds": len(folds), "monitor": self.monitor},
        }
        for group, options in digested_options.items():
            settings[group] |= {name: digest_object(value) for name, value in options.items()}
        # Round-trip through JSON, so that `settings` matches the values read from study.json.
        settings = json.loads(json.dumps(settings, default=repr))
        return migration.convert_settings(settings, digested_options, folds[0])


def _inspect_model(
    options: Mapping[str, Any], data: ClassificationDataModule
) -> tuple[Mapping[str, Any], int]:
    """Build a model, and return its resolved hyperparameters and parameter count after a fit."""
    model = CodeClassifier(**copy.deepcopy(options))
    model.build_for_dataset(data.train_rows, data.config.image_size)
    # Training replaces a learnt head with a linear layer of `bits` outputs.
    if bits := model.hparams["bits"]:
        model.head = torch.nn.Linear(model.head.linear.in_features, bits)  # type: ignore[assignment]
    return model.hparams, sum(parameter.numel() for parameter in model.parameters())


def _get_data_settings(data: ClassificationDataModule) -> dict[str, Any]:
    """Return the settings that determine the network's inputs for a fixed set of rows."""
    spec = data.spec
    encoders = [rows.encoder for rows in (data.train_rows, data.val_rows, data.require_test_rows())]
    sample_hashes = [x.scan.draws for x in encoders if isinstance(x, DatasetEncoder)]
    preprocessor_state = {
        name: value
        for name, value in vars(spec.preprocessor).items()
        if name not in ("columns", "dropped", "durations")  # covered by the row fingerprints
    }
    # Row fingerprints do not cover array scaling, which depends on `data_version`. Without this
    # entry, differently scaled studies would share a default directory.
    is_array = isinstance(spec.preprocessor, ArrayPreprocessor)
    is_rescaled = is_array or spec.value_range in ("binary", "numbers")
    return {
        **({"data_version": spec.data_version} if is_rescaled and not spec.is_legacy else {}),
        "batch_size": data.batch_size,
        "distortion": data.distortion,
        "elastic": data.config.elastic,
        "input_shape": spec.input_shape,
        "image_size": data.config.image_size if spec.for_pretrained else None,
        "preprocessor": digest_object(preprocessor_state),
        "dataset": digest_object(sample_hashes),
    }


def _resolve_trainer_options(
    overrides: Mapping[str, Any] | None, data: ClassificationDataModule
) -> dict[str, Any]:
    options = dict(overrides or {})
    if type(options.get("devices")) is int and options["devices"] == 1:
        del options["devices"]
    if str(options.get("precision")) in ("32", "32-true"):  # the default
        del options["precision"]
    for name in options.keys() & _UNSUPPORTED_TRAINER_OPTIONS.keys():
        raise ValueError(
            f"`trainer.{name}` is {options[name]!r}, but a study does not support that option: "
            f"{_UNSUPPORTED_TRAINER_OPTIONS[name]}"
        )
    if isinstance(options.get("callbacks"), Callback):
        options["callbacks"] = [options["callbacks"]]
    if data.config.source == "mnist_sample" and "max_steps" not in options:
        options.setdefault("max_epochs", _SAMPLE_EPOCHS)
    options = resolve_options(options, data)
    with suppress_lightning_messages():
        build_trainer(copy.deepcopy(options))  # validates the options
    return options
