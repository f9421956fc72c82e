"""`occ fit`, `occ validate`, `occ test`, `occ predict` and `occ export`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger

from occ_lightning import training
from occ_lightning.cli.allocator import configure_allocator
from occ_lightning.cli.config_cli import ConfigCLI
from occ_lightning.cli.parser import UsageError
from occ_lightning.cli.printing import (
    print_data_summary,
    print_majority_baseline,
    print_message,
    print_metrics,
    print_recall,
)
from occ_lightning.codes import CODE_NAMES
from occ_lightning.config import require_same_config
from occ_lightning.data import ClassificationDataModule, get_run_seed, summarize_test_source
from occ_lightning.files import AnyPath, parse_path, write_text
from occ_lightning.models import CodeClassifier
from occ_lightning.models.checkpoint import (
    SECTION,
    get_init_arguments,
    read_checkpoint,
)
from occ_lightning.models.extra_state import ExtraState
from occ_lightning.ops import get_kernel_info
from occ_lightning.outputs import validate_output_path
from occ_lightning.training.callbacks import Monitor
from occ_lightning.training.evaluation import run_evaluation
from occ_lightning.training.fitting import create_fit_trainer, run_fit
from occ_lightning.training.run_directory import (
    BEST_FILENAME,
    DEFAULT_ROOT,
    find_checkpoint,
    save_codebook,
)
from occ_lightning.training.trainer import build_trainer
from occ_lightning.validation import filter_init_arguments

_PREDICT_DATA_OPTIONS = {"id", "header", "handwriting"}
_OUTPUT_COMMANDS: dict[str, Callable[..., str]] = {
    "predict": training.predict,
    "export": training.export,
}


def run(name: str, description: str, arguments: list[str]) -> None:
    configure_allocator()
    CodeCLI(args=[name, *arguments])


class _ExportTrainer(Trainer):
    """Adds `export`, since LightningCLI derives each subcommand from a Trainer method."""

    def export(self, ckpt_path: str | None = None) -> None:
        """Write a checkpoint as one ONNX or .pt2 file."""


class CodeCLI(ConfigCLI):
    """The LightningCLI of `occ fit`, `validate`, `test`, `predict` and `export`.

    It adds run directories, the data summary and the predictions file. Stock LightningCLI passes a
    checkpoint's hyperparameters to its parser, which instantiates any class that they name. This
    class never does; it uses them only as defaults for the options that are not set explicitly.

    Args:
        model_class: `CodeClassifier` or a subclass.
        datamodule_class: `ClassificationDataModule` or a subclass.
        args: The command-line arguments, or a config. By default, `sys.argv[1:]`.
        options: Other arguments of `LightningCLI`.

    Example:
        >>> cli = CodeCLI(args=["fit", "--trainer.max_steps=1"])  # doctest: +ELLIPSIS
        Data:  mnist_sample: ...
    """

    model: CodeClassifier
    datamodule: ClassificationDataModule

    def __init__(
        self,
        model_class: type[CodeClassifier] = CodeClassifier,
        datamodule_class: type[ClassificationDataModule] = ClassificationDataModule,
        *,
        args: Any = None,
        **options: Any,
    ) -> None:
        args = sys.argv[1:] if args is None else args
        candidates = [args["subcommand"]] if "subcommand" in args else args
        subcommands: dict[str, set[str]] = LightningCLI.subcommands() | {"export": set()}
        command = next((name for name in candidates if name in subcommands), None)
        self._subcommands = {command: subcommands[command]} if command else subcommands
        if "export" in self._subcommands:
            options.setdefault("trainer_class", _ExportTrainer)
        super().__init__(command, model_class, datamodule_class, args=args, **options)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Return only the requested subcommand, since each subparser is slow to build."""
        return self._subcommands

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument("--monitor", type=Monitor | None)
        parser.add_argument("--test", type=bool, default=True)
        if function := _OUTPUT_COMMANDS.get(self.command):
            skipped: set[str | int] = {"model", "trainer", "overwrite", "id", "header"}
            parser.add_function_arguments(
                function,
                fail_untyped=False,
                skip=skipped & {*signature(function).parameters},
                as_group=False,
            )
            parser.add_argument("--overwrite", action="store_true")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        options, self.ckpt_path, self.checkpoint = self.options, None, None
        # Remove `ckpt_path`, or LightningCLI would parse the checkpoint's hyperparameters.
        if (location := options.pop("ckpt_path", None)) is not None:
            root = parse_path(options.trainer.default_root_dir or DEFAULT_ROOT)
            self.ckpt_path, note = find_checkpoint(
                location, root, "last" if self.command == "fit" else "best"
            )
            self.checkpoint = read_checkpoint(self.ckpt_path)
            if note:
                print_message(note)
        elif self.command != "fit":
            raise UsageError(
                f"occ {self.command} requires --ckpt_path: a file, a run directory, or best "
                "for the newest run's checkpoint"
            )
        if options.get("lr_scheduler") and not options.get("optimizer"):
            raise UsageError("--lr_scheduler requires --optimizer")
        for name in "lr", "backbone_lr", "weight_decay":
            if options.get("optimizer") and self.flag_counts[f"--model.{name}"]:
                raise UsageError(
                    f"--model.{name} has no effect with --optimizer; "
                    f"use --optimizer.{name.removeprefix('backbone_')}"
                )

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.parser.instantiators = [
            (self._create_model, CodeClassifier, True),
            (self._create_datamodule, ClassificationDataModule, True),
        ]

    def _get_input_shape(self) -> Sequence[int]:
        if self.checkpoint:
            return ExtraState.from_tensor(
                self.checkpoint["state_dict"]["_extra_state"]
            ).spec.input_shape
        return super()._get_input_shape()

    def _create_model(self, cls: type[CodeClassifier], **values: Any) -> CodeClassifier:
        self._model_options = options = self.get_arguments("model", values, bool(self.checkpoint))
        if self.checkpoint:
            self.model = cls(**get_init_arguments(cls, self.checkpoint, options))
            self.model.load_weights(self.checkpoint)
        else:
            self.model = cls(**options)
        return self.model

    def _create_datamodule(self, cls: type[ClassificationDataModule], **values: Any) -> Any:
        self._data_options = options = self.get_arguments("data", values, bool(self.checkpoint))
        if self.command in _OUTPUT_COMMANDS:
            return None
        if self.checkpoint:
            return cls.from_record(self.model.spec, self.model.data_record, **options)
        # Build the layers now, since LightningCLI instantiates `--optimizer` before the fit.
        self.model.prepare_fit(data := cls(**options))
        return data

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self.command == "export":
            return _ExportTrainer(accelerator="cpu", barebones=True)
        instances = self.config_init.get(self.command, self.config_init)
        options = (
            self.get_arguments("trainer", vars(instances.trainer), bool(self.checkpoint)) | kwargs
        )
        options["callbacks"] = [
            options.get("callbacks"),
            self.trainer_defaults.get("callbacks"),
            *(instances[key] for key in self.command_parser.callback_keys),
        ]
        if self.command != "fit":
            return build_trainer(options)
        if self.checkpoint and "seed_everything" in self.explicit_options:
            seed = self.options.seed_everything
            saved_seed = self.checkpoint[SECTION].get("run", {}).get("seed", seed)
            require_same_config({"seed_everything": seed}, {"seed_everything": saved_seed})
        return create_fit_trainer(
            self.model, self.datamodule, self.ckpt_path, self.options.monitor, options
        )

    def fit(self, **_: Any) -> None:
        result = run_fit(
            self.trainer, self.model, self.datamodule, self.options.test, self._on_run_start
        )
        csv_loggers = (logger for logger in self.trainer.loggers if isinstance(logger, CSVLogger))
        log_paths = (parse_path(logger.log_dir) / "metrics.csv" for logger in csv_loggers)
        log_path = next((path for path in log_paths if path.is_file()), None)
        log_name = "metrics.csv" if log_path == result.folder / "metrics.csv" else log_path
        log_note = f"; in {log_name} it is epoch {result.epoch}" if log_name else ""
        print_message(
            f"Trained in {result.seconds:.1f} s. Kept epoch {result.epoch + 1}, by "
            f"val_{result.monitor}{log_note}."
        )
        print_metrics(result.folder / BEST_FILENAME, result.measures)
        split = "test" if "test_accuracy" in result.measures else "val"
        print_majority_baseline(self.datamodule, split, result.measures)

    def validate(self, **_: Any) -> None:
        metrics = run_evaluation(self.trainer, self.command, self.model, self.datamodule)
        if self.command == "test" and self.datamodule.config.test_source:
            print_data_summary(summarize_test_source(self.datamodule.splits))
        print_metrics(self.ckpt_path, metrics)
        print_recall(self.model.test_recall)

    test = validate

    def predict(self, **_: Any) -> None:
        options = {name: self.options[name] for name in ("input", "format", "handwriting")}
        for name, value in sorted(self._data_options.items()):
            if name in _PREDICT_DATA_OPTIONS:
                options[name] = value
            elif self.flag_counts[f"--data.{name}"]:
                raise UsageError(f"--data.{name} has no effect on occ predict, which reads --input")
        self._write_output(**options, trainer=self.trainer)

    def export(self, **_: Any) -> None:
        self._write_output()

    def _write_output(self, **options: Any) -> None:
        options |= {name: self.options[name] for name in ("output", "top_k", "overwrite")}
        # Reject an `output` that is the checkpoint, a config file or the codebook file. The
        # function in `_OUTPUT_COMMANDS` checks the remaining inputs.
        inputs = [self.ckpt_path, *self.config_files, self._model_options.get("codebook")]
        output = Path(options["output"]).expanduser()
        validate_output_path("output", output, self.command, overwrite=True, inputs=inputs)
        summary = _OUTPUT_COMMANDS[self.command](self.model, **options)
        print_message(f"{summary} The model is {self.ckpt_path}.")

    def _on_run_start(self, run_directory: AnyPath) -> None:
        self._save_config(run_directory / "config.yaml")
        codebook = self.model.codebook
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        print_data_summary(self.datamodule.describe())
        print_message(
            f"Model: {codebook.name}, {codebook.num_classes} classes on "
            f"{self.model.head.num_outputs} outputs, {parameter_count:,} parameters. "
            f"CPU kernel: {get_kernel_info()['cpu_kernel'] or 'none'}."
        )
        resume_note = f" (resumed from {self.ckpt_path})" if self.ckpt_path else ""
        print_message(f"Run:   {run_directory}{resume_note}")

    def _save_config(self, path: AnyPath) -> None:
        config = yaml.safe_load(self.command_parser.dump(self.explicit_options))
        config.pop("ckpt_path", None)
        model_options = _get_init_arguments(config.setdefault("model", {}))
        data_options = _get_init_arguments(config.setdefault("data", {}))
        model_options |= filter_init_arguments(
            type(self.model), {**self.model.get_serializable_hparams(), **model_options}
        )
        data_options |= filter_init_arguments(
            type(self.datamodule), asdict(self.datamodule.create_record().config)
        )
        codebook = model_options.get("codebook", "")
        is_file = (
            self.model.explicit_codebook
            and isinstance(codebook, str)
            and codebook not in CODE_NAMES
        )
        if is_file and isinstance(path, Path):  # A codebook cannot be read from a URL.
            # Point the config at a copy of the codebook, since the original file may change.
            copy_path = save_codebook(
                self.model.codebook, self.model.spec, path.with_name("codebook.csv")
            )
            model_options |= filter_init_arguments(type(self.model), {"codebook": copy_path})
        write_text(
            path, yaml.safe_dump(config | {"seed_everything": get_run_seed()}, sort_keys=False)
        )


def _get_init_arguments(group: dict[str, Any]) -> Any:
    return group.setdefault("init_args", {}) if "class_path" in group else group
