"""The LightningModule that trains a network's outputs to be codewords."""

import inspect
import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, Self, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from occ_lightning import functional
from occ_lightning.codes import LEARNT, Codebook
from occ_lightning.config import accept_options_of, require_same_config
from occ_lightning.data import (
    MANY_CLASSES,
    UNKNOWN_ROWS,
    Batch,
    ClassificationDataModule,
    DataRecord,
    DataRequirements,
    DataSpec,
    EncodedDataset,
    SeenRows,
    Stage,
    TrainingHistory,
)
from occ_lightning.data.model_inputs import preprocess_inputs
from occ_lightning.data.preprocessing.images import compute_scaled_size
from occ_lightning.data.resolve import complete_seen_rows
from occ_lightning.head import CodeHead, LearntHead
from occ_lightning.loss import CodeLoss
from occ_lightning.models import backbone_record, step
from occ_lightning.models.backbones import replace_mlp_encoding
from occ_lightning.models.calibration import TemperatureFit
from occ_lightning.models.checkpoint import (
    FORMAT_VERSION,
    SECTION,
    Checkpoint,
    CheckpointSource,
    get_init_arguments,
    get_section,
    get_stored_codebook,
    prepare_resume,
    read_checkpoint,
    read_hparams_file,
    replace_head_state,
)
from occ_lightning.models.config import (
    CHANGEABLE_AFTER_TRAINING,
    DATA_DEPENDENT_OPTIONS,
    ModelConfig,
    compute_class_weights,
    resolve_codebook,
    resolve_model_config,
)
from occ_lightning.models.extra_state import ExtraState
from occ_lightning.models.input_encoding import (
    InputEncoding,
    fit_mlp_encoding,
    fit_offsets,
    get_default_bin_count,
)
from occ_lightning.models.metrics import ClassMetrics, MetricStore
from occ_lightning.models.modes import BATCH_NORMS, train_unless_frozen, use_eval_mode
from occ_lightning.models.network import (
    UnknownSizesError,
    build_network,
    create_placeholders,
    materialize_placeholders,
)
from occ_lightning.models.optimization import WarmUpAndDecay, create_optimizer
from occ_lightning.models.pretrained import (
    PretrainedBackbone,
    get_pretrained_image_size,
    is_pretrained_name,
    validate_pretrained_inputs,
)
from occ_lightning.models.rounding import CodewordRounding, compute_rounded_head_state
from occ_lightning.names import create_index_names
from occ_lightning.ops import Options, Results, Total, evaluate, linear
from occ_lightning.tracing import get_methods, is_customized
from occ_lightning.validation import filter_init_arguments

_MNIST_CLASS_COUNT, _MNIST_SHAPE = 10, (1, 28, 28)
_BUILT_ATTRIBUTES = ("backbone", "neck", "head", "criterion", "spec", "codebook", "temperature")


class CodeClassifier(LightningModule):
    """A classifier whose outputs are the bits of a codeword: a backbone, a neck and a CodeHead.

    It takes its classes and input shape from a ClassificationDataModule. With custom loaders, pass
    `num_classes` and `input_shape` unless they are MNIST's. Calling it maps inputs of shape
    (rows, *input_shape) to raw outputs of shape (rows, outputs).

    Example:
        >>> model = CodeClassifier("constant_weight", num_classes=10, input_shape=(1, 28, 28))
        >>> model(torch.zeros(2, 1, 28, 28)).shape
        torch.Size([2, 5])
    """

    backbone: nn.Module
    neck: nn.Sequential
    head: CodeHead
    criterion: nn.Module
    spec: DataSpec

    @accept_options_of(ModelConfig)
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # Pass `caller_frame`: in this frame, Lightning would expect a local variable per option.
        caller_frame = cast(FrameType, inspect.currentframe()).f_back
        with suppress(KeyError):  # LightningCLI supplies this only in subclass mode
            self.save_hyperparameters("_class_path", frame=caller_frame)
        self.save_hyperparameters(config.to_hparams(), frame=caller_frame)
        self.register_load_state_dict_pre_hook(CodeClassifier._prepare_for_state_dict)

        self.explicit_codebook = config.codebook if isinstance(config.codebook, Codebook) else None
        self.input_encoding = InputEncoding()
        self.data_record: DataRecord | None = None
        self.is_trained = False
        self.keeps_real_codewords = False  # exempts a loaded checkpoint from `bits` until a fit
        self.has_stale_optimizer_state = False  # whether the head was replaced after the last fit
        self._initial_config = config
        self._weight_seed = int(torch.randint(2**62, ()))
        self._builtin_modules: list[nn.Module] = []
        self._frozen_modules: list[nn.Module] = []
        self._seen_rows = SeenRows()
        self._seen_classes: step.SeenClasses | None = None
        self._metrics = MetricStore()
        self._resumed_parameter_count: int | None = None

        if isinstance(config.backbone, nn.Module):
            self.backbone = config.backbone
        elif is_pretrained_name(config.backbone):
            self.backbone = PretrainedBackbone(config.backbone)
            self._builtin_modules = [self.backbone]
        if hasattr(self, "backbone"):
            backbone_record.register_state_dict_hooks(self.backbone)
        if config.input_shape and (config.num_classes or self.explicit_codebook):
            self.build()
        else:
            self.placeholders = create_placeholders(config)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _BUILT_ATTRIBUTES:
                raise UnknownSizesError from None
            raise

    @property
    def is_built(self) -> bool:
        return hasattr(self, "head")

    @property
    def has_builtin_backbone(self) -> bool:
        """False if `backbone` is a custom module, passed to `__init__` or assigned later."""
        return not hasattr(self, "backbone") or self.backbone in self._builtin_modules

    @property
    def pretrained(self) -> PretrainedBackbone | None:
        backbone = getattr(self, "backbone", None)
        return backbone if isinstance(backbone, PretrainedBackbone) else None

    @property
    def codebook(self) -> Codebook:
        if self.explicit_codebook and not self.is_built:
            return self.explicit_codebook
        return self.head.codebook

    @property
    def temperature(self) -> float:
        return self.head.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self.head.temperature = value

    @property
    def has_unrounded_codewords(self) -> bool:
        return self.hparams["bits"] is not None and isinstance(self.head, LearntHead)

    @property
    def seen_rows(self) -> SeenRows:
        """The rows of all earlier fits, including fits of `backbone` as part of other models."""
        if hasattr(self, "backbone"):
            self._seen_rows = self._seen_rows.merge(backbone_record.get_seen_rows(self.backbone))
        return self._seen_rows

    @seen_rows.setter
    def seen_rows(self, seen_rows: SeenRows) -> None:
        self._seen_rows = seen_rows
        backbone_record.set_seen_rows(self.backbone, seen_rows)

    @property
    def test_recall(self) -> dict[str, float]:
        """Each class's recall in the last test, by label."""
        return getattr(self._metrics.class_metrics, "recall", {})

    # Setup: read, split and preprocess the data, then build the layers.

    @LightningModule.trainer.setter  # type: ignore[attr-defined, untyped-decorator]
    def trainer(self, trainer: Any) -> None:
        """Register the model's callbacks.

        `configure_callbacks` would put `_DataSetup` after the callbacks that need the layers.
        """
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        callbacks = getattr(trainer, "callbacks", None)
        if callbacks is not None and not any(isinstance(x, _DataSetup) for x in callbacks):
            callbacks.insert(0, _DataSetup())
            if not any(isinstance(callback, CodewordRounding) for callback in callbacks):
                callbacks.append(CodewordRounding())

    def prepare_fit(self, data: ClassificationDataModule, download_weights: bool = True) -> None:
        """Split `data` for a new fit of this model, and build the layers for it."""
        history = TrainingHistory(seen_rows=self.seen_rows)
        if self.is_trained:
            history = replace(history, spec=self.spec, record=self.data_record)
            self._seen_rows = complete_seen_rows(history, data.splits)
            history = replace(history, seen_rows=self.seen_rows)
        requirements = DataRequirements(
            codebook_classes=getattr(self.explicit_codebook, "class_names", None) or (),
            image_size=get_pretrained_image_size(self.pretrained.name) if self.pretrained else None,
        )
        data.prepare_splits(requirements, history)
        self.build_for_dataset(data.train_rows, data.config.image_size, download_weights)
        self.data_record = data.create_record()

    def restore_splits(
        self, data: ClassificationDataModule, stage: Stage, spec: DataSpec | None = None
    ) -> None:
        """Restore the training splits in `data`, or raise if its rows have changed."""
        history = TrainingHistory(spec or self.spec, self.data_record, self.seen_rows)
        data.prepare_splits(DataRequirements(stage), history)

    def build_for_dataset(
        self,
        dataset: EncodedDataset,
        image_size: int | Sequence[int] | None = None,
        download_weights: bool = True,
    ) -> None:
        """Fit the input encoding and the class weights to `dataset`, and call `build`."""
        spec, hparams = dataset.spec, self.hparams
        is_mlp = (
            len(spec.input_shape) == 1 and self.has_builtin_backbone and hparams["hidden"] != []
        )
        if hparams["num_bins"] and not is_mlp:
            raise ValueError(f"`num_bins` applies to the mlp backbone on features, not to {spec}")
        encoding = self.input_encoding
        if not self.is_trained and not self.has_builtin_backbone:
            encoding = replace(encoding, offsets=getattr(self.backbone, "occ_input_offsets", {}))
        elif not self.is_trained and not self.pretrained:
            encoding = replace(encoding, offsets=fit_offsets(dataset))
        if is_mlp and not self.is_built:
            if hparams["num_bins"] is None and spec.is_tabular:
                hparams["num_bins"] = get_default_bin_count(dataset)
            bin_count = hparams["num_bins"] or 0
            encoding = fit_mlp_encoding(dataset, encoding.offsets, bin_count)
        elif hparams["num_bins"] and not (self.is_trained or self.spec.num_rows):
            raise ValueError(
                f"`num_bins` is {hparams['num_bins']}, but bins are fitted when the layers are "
                "built from the data; omit `num_classes` and `input_shape`"
            )
        if self.pretrained and image_size and len(spec.input_shape) == 3:
            size = compute_scaled_size(image_size, *spec.input_shape[1:])
            if self.is_trained and size != self.pretrained.size:
                raise ValueError(
                    f"`image_size` {image_size} resolves to {size}, but the model was trained with "
                    f"{self.pretrained.size}"
                )
            self.pretrained.set_image_size(size)
        self.build(spec, encoding, download_weights)
        self._set_input_encoding(encoding)
        self._set_class_weights(dataset.targets)

    def build(
        self,
        spec: DataSpec | None = None,
        encoding: InputEncoding | None = None,
        download_weights: bool = True,
    ) -> None:
        """Build the layers for `spec`, or validate that the existing layers match it.

        Args:
            spec: The data. By default, `num_classes` and `input_shape`, or else MNIST's sizes.
            encoding: The input encoding of new layers.
            download_weights: False if a checkpoint may supply a pretrained backbone's weights.
        """
        if spec is None and self.is_built:
            return
        spec, config = spec or self._create_default_spec(), self._get_config()
        if not self.is_built:
            codebook = resolve_codebook(config, spec, self.explicit_codebook)
            if self.pretrained:
                validate_pretrained_inputs(spec)
                if download_weights:
                    self.pretrained.load_pretrained_weights()
            config = resolve_model_config(config, spec)
            self._create_layers(config, spec, codebook, encoding or InputEncoding())
        else:
            if self.is_trained:
                self._validate_trained_spec(spec)
                spec = replace(spec, data_version=self.spec.data_version)
            config = replace(config, input_shape=self.spec.input_shape)
            codebook = resolve_codebook(config, spec, self.codebook)
            if codebook is not self.codebook:  # the same codewords, in the data's class order
                self._set_loss_codebook(codebook)
                self.head.codebook = codebook
        self.spec = spec

    def use_head(self, head: CodeHead) -> None:
        """Replace the output layer with `head`, and set the loss's codebook to `head.codebook`."""
        self._set_loss_codebook(head.codebook)
        head.decoder = "median" if self.hparams["decoder"] == "median" else head.decoder
        self.head = head
        if self._initial_config.is_learnt and not isinstance(head, LearntHead):
            self.hparams["bits"] = head.num_outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_built and self.hparams["freeze_backbone"]:
            self.backbone.eval()
        return self

    def require_trained(self, allow_unrounded: bool = False) -> None:
        """Raise if the model is untrained; without a checkpoint, Lightning uses random weights."""
        if not self.is_trained:
            raise ValueError("the model is untrained: fit it, or load a checkpoint")
        if self.has_unrounded_codewords and not (allow_unrounded or self.keeps_real_codewords):
            raise ValueError(
                f"`bits` is {self.hparams['bits']}, but the codewords are not rounded yet. Finish "
                "the fit, or round them by validating the model with its ClassificationDataModule"
            )

    def _get_config(self) -> ModelConfig:
        """Return the config with the current `hparams`, which a Tuner or a checkpoint may set."""
        names = self._initial_config.to_hparams().keys() - {"codebook", "backbone"}
        config = replace(self._initial_config, **{name: self.hparams[name] for name in names})
        return config if self.has_builtin_backbone else replace(config, backbone=self.backbone)

    def _create_default_spec(self) -> DataSpec:
        config, codebook = self._initial_config, self.explicit_codebook
        if config.input_shape is None and not self.has_builtin_backbone:
            raise UnknownSizesError
        class_count = config.num_classes or getattr(codebook, "num_classes", _MNIST_CLASS_COUNT)
        return DataSpec(
            cast(tuple[int, ...], config.input_shape or _MNIST_SHAPE),
            getattr(codebook, "class_names", None) or create_index_names(class_count),
            has_many_classes=class_count >= MANY_CLASSES,
        )

    def _create_layers(
        self, config: ModelConfig, spec: DataSpec, codebook: Codebook, encoding: InputEncoding
    ) -> None:
        existing_backbone = getattr(self, "backbone", None)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(self._weight_seed)
            network = build_network(config, spec, codebook, encoding, existing_backbone)
            new_layers = [layer for layer in network if layer is not existing_backbone]
            for layer in new_layers:
                layer.to(self.device).to(self.dtype).train(self.training)
            if hasattr(self, "placeholders"):
                materialize_placeholders(new_layers, self.placeholders)
                del self.placeholders
        self.backbone, self.neck, self.head = network
        self.hparams.update({name: getattr(config, name) for name in DATA_DEPENDENT_OPTIONS})
        if existing_backbone is None:
            self._builtin_modules = [self.backbone]
        if config.freeze_backbone:
            self.backbone.requires_grad_(False).eval()
        if not hasattr(self, "criterion"):
            self.criterion = CodeLoss(
                codebook,
                weight=None if config.class_weight is None else torch.ones(codebook.num_classes),
                loss=config.loss,
                activation=config.activation,
                label_smoothing=config.label_smoothing or 0.0,
            )
            self._builtin_modules.append(self.criterion)
        self._set_input_encoding(encoding)

    def _validate_trained_spec(self, spec: DataSpec) -> None:
        """Raise if `spec` differs from `self.spec`, unless it only renames numbered classes."""
        is_numbered = self.spec.class_names == create_index_names(len(spec.class_names))
        if not (
            spec.matches(self.spec) or (is_numbered and spec.input_shape == self.spec.input_shape)
        ):
            raise ValueError(f"the data has {spec}, but the model was trained on {self.spec}")

    def _set_input_encoding(self, encoding: InputEncoding) -> None:
        self.input_encoding = encoding
        backbone_record.register_state_dict_hooks(self.backbone)
        if self.has_builtin_backbone:  # read by another model that reuses this backbone
            self.backbone.occ_input_offsets = encoding.offsets  # type: ignore[assignment]

    def _set_loss_codebook(self, codebook: Codebook) -> None:
        if getattr(self.criterion, "codebook", None) is self.codebook:
            self.criterion.codebook = codebook  # type: ignore[assignment]

    def _set_class_weights(self, training_targets: Tensor | None) -> None:
        if (class_weight := self.hparams["class_weight"]) is not None:
            if self.criterion not in self._builtin_modules:
                raise ValueError(
                    f"`class_weight` cannot apply to the custom criterion "
                    f"{type(self.criterion).__name__}; pass the weights to that criterion"
                )
            weights = compute_class_weights(class_weight, self.spec.class_names, training_targets)
            self.criterion.weight = weights.to(self.head.linear.weight.device)

    # Inference.

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the raw outputs, (rows, outputs). uint8 images are divided by 255."""
        features = self.extract_features(inputs)
        return cast(Tensor, self.head(features))

    def extract_features(self, inputs: Tensor) -> Tensor:
        if not isinstance(inputs, Tensor):
            raise TypeError(f"Expected `inputs` to be a tensor, got {type(inputs).__name__}")
        if not self.is_built:
            expected_shape = self._initial_config.input_shape or _MNIST_SHAPE
            if inputs.shape[1:] == expected_shape == _MNIST_SHAPE:
                self.build()
        if inputs.shape[1:] != self.spec.input_shape:
            raise ValueError(
                f"Expected `inputs` with rows of shape {self.spec.input_shape}, got "
                f"{tuple(inputs.shape[1:])}; for other data, pass num_classes and input_shape"
            )
        inputs = self.input_encoding.normalize_inputs(inputs, self.spec, self.dtype)  # type: ignore[arg-type]
        if inputs.ndim == 4 and self.has_builtin_backbone and not self.pretrained:
            inputs = inputs.to(memory_format=torch.channels_last)
        return cast(Tensor, self.neck(self.backbone(inputs)))

    def features(self, inputs: Tensor) -> Tensor:
        """Compute the output layer's inputs, in evaluation mode.

        Args:
            inputs: A batch as the loaders yield it, (rows, *input_shape).

        Returns:
            A tensor of shape (rows, features).

        Example:
            >>> model = CodeClassifier("binary", num_classes=5, input_shape=3)
            >>> model.features(torch.randn(2, 3)).shape
            torch.Size([2, 128])
        """
        with use_eval_mode(self):
            return self.extract_features(inputs)

    def log_probs(self, inputs: Any) -> Tensor:
        """Compute the calibrated log-probability of every class.

        Args:
            inputs: A batch as the loaders yield it, (rows, *input_shape); or raw inputs as a NumPy
                array, a DataFrame or a list of Pillow images.

        Returns:
            A tensor of shape (rows, classes), in the order of `spec.class_names`.

        Example:
            >>> model = CodeClassifier("binary", num_classes=5, input_shape=3)
            >>> model.log_probs(torch.randn(2, 3)).shape
            torch.Size([2, 5])
        """
        inputs, _ = self._preprocess_inputs(inputs)
        with self._use_eval_mode():
            logits = self.head.logits(self(inputs)) / self.temperature
        return functional.log_probs(logits, codebook=self.codebook)

    @torch.no_grad()
    def predict(self, inputs: Any, top_k: int = 1) -> tuple[Tensor, Tensor]:
        """Predict the `top_k` classes, decoded class first, and their calibrated probabilities.

        Args:
            inputs: A batch as the loaders yield it, (rows, *input_shape); or raw inputs as a NumPy
                array, a DataFrame or a list of Pillow images.
            top_k: The number of classes to return for each row.

        Returns:
            The probabilities and the classes' indices in `spec.class_names`, each of shape (rows,
            top_k). An empty input gives NaN and the class -1.

        Example:
            >>> model = CodeClassifier("binary", num_classes=5, input_shape=3)
            >>> probabilities, classes = model.predict(torch.randn(2, 3), top_k=2)
            >>> classes.shape
            torch.Size([2, 2])
        """
        inputs, is_empty = self._preprocess_inputs(inputs)
        with self._use_eval_mode():
            return self.predict_encoded(inputs, top_k, is_empty)

    def predict_encoded(
        self, inputs: Tensor, top_k: int, is_empty: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run `predict` on preprocessed `inputs`, without changing the training mode."""
        if self.uses_fused_head:
            probabilities, classes = self.head.predict(self.extract_features(inputs), top_k)
        else:
            probabilities, classes = self.head.rank_classes(self(inputs), top_k)
        if is_empty is None:
            return probabilities, classes
        is_empty = is_empty[:, None].to(classes.device)
        return probabilities.masked_fill(is_empty, math.nan), classes.masked_fill(is_empty, -1)

    @property
    def uses_fused_head(self) -> bool:
        """Whether `forward` can be bypassed: the head is fused, and no hook or override exists."""
        return self.head.is_fused and not is_customized(self, _FORWARD_METHODS)

    def _preprocess_inputs(self, inputs: Any) -> tuple[Tensor, Tensor | None]:
        if isinstance(inputs, Tensor) and not self.is_built:
            self.features(inputs)  # builds the layers, or raises UnknownSizesError
        inputs, is_empty = preprocess_inputs(inputs, self.spec)
        return inputs.to(self.device), is_empty

    def _use_eval_mode(self) -> AbstractContextManager[None]:
        return use_eval_mode(self) if self.training else nullcontext()

    # Lightning's loops.

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._get_datamodule() is None:
            self.build()
            if self.has_unrounded_codewords:
                raise ValueError(
                    "`bits` requires a ClassificationDataModule; with custom loaders, fit without "
                    "it and then call model.use_head(model.head.to_bits(bits, features))"
                )
            self.data_record = None
            self._set_class_weights(None)
        # A fit or a load leaves the model in evaluation mode, and Lightning keeps that mode.
        needs_training_mode = stage == "fit" and not self.training
        self._frozen_modules = train_unless_frozen(self) if needs_training_mode else []

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = create_optimizer(self, self._resumed_parameter_count)
        scheduler = WarmUpAndDecay(optimizer, self.trainer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_fit_start(self) -> None:
        if self.pretrained:
            self.pretrained.load_pretrained_weights()

    def on_train_start(self) -> None:
        self.is_trained, self._seen_classes = True, None
        self.keeps_real_codewords = self.has_stale_optimizer_state = False
        self._metrics.reset_split("train")
        data = self._get_datamodule()
        splits = data.splits if data else getattr(self.trainer.train_dataloader, "splits", None)
        self.seen_rows = self.seen_rows.merge(splits.seen_rows if splits else UNKNOWN_ROWS)
        self.data_record = data.create_record() if data else None  # `source` may change on resume
        if data and self.spec.unseen and not self.codebook.is_one_hot:
            self._seen_classes = step.SeenClasses(self.codebook, self.spec.unseen, self.device)

    def on_train_epoch_start(self) -> None:
        self._frozen_modules = [
            frozen for module in self._frozen_modules for frozen in train_unless_frozen(module)
        ]
        self.seen_rows = self.seen_rows  # the setter marks any layer that was just unfrozen
        self._metrics.reset_split("train")

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Create the metrics outside the step, since torch 2.11 cannot compile their constructor.
        self._metrics.get_metrics("train", 0, self.device)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        inputs, targets = batch
        # Batch norm cannot compute the statistics of a single row.
        with use_eval_mode(self, BATCH_NORMS) if len(targets) == 1 else nullcontext():
            results, _ = self._evaluate_batch(inputs, targets, self._can_fuse_loss())
        self._update_metrics("train", 0, results, targets)
        return cast(Tensor, results.loss)

    def on_train_epoch_end(self) -> None:
        self._log_metrics("train")

    def on_validation_start(self) -> None:
        if not self.is_built:  # a checkpoint, if any, has already built the layers
            self.build(getattr(self._get_datamodule(), "spec", None))
        if self.trainer.state.fn != "fit" and self.is_trained:
            self.require_trained()

    def on_validation_epoch_start(self) -> None:
        self._metrics.reset_split("val")
        calibrates = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        self._metrics.temperature_fit = (
            TemperatureFit(self.codebook).to(self.device) if calibrates else None
        )

    def on_validation_batch_start(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._metrics.get_metrics("val", dataloader_idx, self.device)

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the predicted classes. The first dataloader's rows also fit the temperature."""
        inputs, targets = batch
        is_fused, temperature_fit = self._can_fuse_loss(), self._metrics.temperature_fit
        results, activations = self._evaluate_batch(inputs, targets, is_fused)
        self._update_metrics("val", dataloader_idx, results, targets)
        if dataloader_idx == 0 and len(targets) and temperature_fit is not None:
            rows = temperature_fit.sample_rows(len(targets))
            sample = activations[rows]
            outputs = self.head.logits(self.head(sample)) if is_fused else sample
            temperature_fit.add_batch(outputs, targets[rows])
        return cast(Tensor, results.classes)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")
        if self._metrics.temperature_fit is not None:
            self.head.temperature = self._metrics.temperature_fit.compute_temperature()

    def on_test_epoch_start(self) -> None:
        self.require_trained()
        self._metrics.reset_split("test")
        self._metrics.class_metrics = ClassMetrics(self.spec).to(self.device)

    def on_test_batch_start(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._metrics.get_metrics("test", dataloader_idx, self.device)

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the predicted classes. `ce` and `mse` use the calibrated probabilities."""
        inputs, targets = batch
        results, outputs = self._evaluate_batch(inputs, targets, is_fused=False)
        options = Options(totals=True)
        totals = evaluate(outputs / self.temperature, targets, None, self.codebook, options).totals
        totals[Total.ERRORS] = results.totals[Total.ERRORS]  # computed with the model's decoder
        self._update_metrics("test", dataloader_idx, results._replace(totals=totals), targets)
        if dataloader_idx == 0 and self._metrics.class_metrics is not None:
            ranks = torch.zeros_like(targets)
            if self.spec.has_many_classes:
                ranks = self.head.call_with_scores(
                    linear.compute_target_ranks, outputs, targets, None, options.ignore_index
                )
            self._metrics.class_metrics.update(results.classes, targets, ranks)
        return cast(Tensor, results.classes)

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def on_predict_start(self) -> None:
        self.require_trained()

    def predict_step(
        self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0
    ) -> tuple[Tensor, Tensor]:
        return self.predict(batch if isinstance(batch, Tensor) else batch[0])

    def _can_fuse_loss(self) -> bool:
        return (
            self.uses_fused_head
            and step.is_stock_criterion(self.criterion, self.codebook)
            and self.head.decoder != "median"
        )

    def _evaluate_batch(
        self, inputs: Tensor, targets: Tensor, is_fused: bool
    ) -> tuple[Results, Tensor]:
        """Return the results and a tensor: the head's inputs if `is_fused`, or else its outputs."""
        head, criterion, training = self.head, cast(CodeLoss, self.criterion), self.training
        if not len(targets):  # this process has no rows, and a backbone may reject an empty batch
            outputs = torch.empty(0, self.codebook.num_outputs, device=self.device)
        elif is_fused:
            features = self.extract_features(inputs)
            options = criterion.get_options(totals=True)._replace(
                decoder=head.decoder, decode=not training
            )
            return head.evaluate(features, targets, criterion.weight, options), features
        else:
            outputs = head.logits(self(inputs))
        seen_classes = self._seen_classes if training else None
        results = step.evaluate_outputs(head, criterion, outputs, targets, training, seen_classes)
        return results, outputs

    def _update_metrics(
        self, split: str, dataloader_index: int, results: Results, targets: Tensor
    ) -> None:
        metrics = self._metrics.get_metrics(split, dataloader_index, self.device)
        metrics.add_batch(results, targets, getattr(self.criterion, "weight", None))

    def _log_metrics(self, split: str) -> None:
        # The values are already equal on every process; `sync_dist` only silences Lightning.
        values = self._metrics.compute_logged_values(split)
        self.log_dict(values, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)

    def _get_datamodule(self) -> ClassificationDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ClassificationDataModule) else None

    # Saving and loading.

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: CheckpointSource,
        map_location: Any = "cpu",
        hparams_file: str | Path | None = None,
        strict: bool | None = True,
        weights_only: bool | None = True,
        **overrides: Any,
    ) -> Self:
        """Load a checkpoint without importing modules or executing pickled code.

        Args:
            checkpoint_path: A path, an fsspec URL or a binary file object.
            map_location: As in `torch.load`: a device, a dict or a function. None is the CPU.
            hparams_file: A YAML or CSV file of constructor arguments that replace the saved ones.
            strict: Whether every weight must be in the file. None means True.
            weights_only: Must be True or None, since unpickling objects is never needed.
            overrides: Constructor arguments that replace the saved ones. A model that was trained
                with a custom backbone needs `backbone` again.

        Returns:
            The model, in evaluation mode.

        Example:
            >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
            >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
            >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
            >>> CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt").codebook
            Codebook(binary, 10 classes, 4 outputs)
        """
        if weights_only is False:
            raise ValueError("weights_only must be True, not False: no checkpoint requires pickle")
        is_device = isinstance(map_location, str | torch.device | None)
        checkpoint = read_checkpoint(checkpoint_path, "cpu" if is_device else map_location)
        if hparams_file is not None:
            hparams = read_hparams_file(hparams_file)
            overrides = filter_init_arguments(cls, hparams) | overrides
        weights = (x for key, x in checkpoint["state_dict"].items() if "weight" in key)
        device = map_location if is_device else next(weights).device
        model = cls(**get_init_arguments(cls, checkpoint, overrides))
        model.load_weights(checkpoint, strict is not False)
        return model.to(device or "cpu").eval()

    def load_weights(self, checkpoint: Checkpoint, strict: bool = True) -> None:
        """Load a checkpoint from `read_checkpoint`, building the layers if necessary."""
        self._prepare_for_checkpoint(checkpoint)
        try:
            self.load_state_dict(checkpoint["state_dict"], strict=strict)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(f"the checkpoint's weights do not match the model: {cause}") from error
        if self.hparams["class_weight"] != "balanced":
            self._set_class_weights(None)

    def get_serializable_hparams(self) -> dict[str, Any]:
        """Return `hparams` without `codebook` and `backbone` objects or inapplicable options."""
        omitted = {"_instantiator", *([] if self._subclass_name else ["_class_path"])}
        omitted |= {name for name in ("num_classes", "input_shape") if not self.hparams.get(name)}
        omitted |= {"codebook", "backbone"} - self._initial_config.to_hparams().keys()
        omitted |= set() if self.has_builtin_backbone else {"backbone", "channels", "hidden"}
        return {name: value for name, value in self.hparams.items() if name not in omitted}

    def require_same_hparams(self, checkpoint: Checkpoint, ignore: Collection[str] = ()) -> None:
        current, saved = self.get_serializable_hparams(), checkpoint["hyper_parameters"]
        names = self._initial_config.to_hparams().keys() & current.keys() & saved.keys()
        require_same_config(current, saved, {*ignore, *(current.keys() | saved.keys()) - names})

    def get_extra_state(self) -> Tensor:
        return ExtraState(
            self.spec, self.input_encoding, self.data_record, self.seen_rows
        ).to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        extra_state = ExtraState.from_tensor(state)
        self.spec, self.data_record = extra_state.spec, extra_state.data_record
        self.seen_rows = extra_state.seen_rows
        self._set_input_encoding(extra_state.encoding)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        state, section = checkpoint["state_dict"], checkpoint.setdefault(SECTION, {})
        checkpoint["hyper_parameters"] = self.get_serializable_hparams()
        # Weight averaging saves a copy of the model, whose temperature and records are stale.
        state["head.temperature"] = self.head.state_dict()["temperature"]
        state["_extra_state"] = self.get_extra_state()
        section.update(
            format_version=FORMAT_VERSION,
            codebook={name: x for name, x in self.codebook.to_dict().items() if name != "matrix"},
            has_own_backbone=self.has_builtin_backbone,
            subclass=self._subclass_name,
            keeps_real_codewords=self.keeps_real_codewords,
            data=self.data_record and self.data_record.to_dict(),
        )
        if self.has_stale_optimizer_state:
            checkpoint.pop("optimizer_states", None)
        # Round here, not in `CodewordRounding`: Lightning skips callbacks for weights-only files.
        is_exempt = section.pop("defers_rounding", False) or self.keeps_real_codewords
        needs_rounding = self.is_trained and self.has_unrounded_codewords and not is_exempt
        data = self._get_datamodule()
        if needs_rounding and data and all(x.isfinite().all() for x in self.parameters()):
            rounded_state = compute_rounded_head_state(self, data, state)
            section["real_valued_head"] = replace_head_state(checkpoint, rounded_state)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        stage: Any = self.trainer.state.fn.value if self.trainer.state.fn else "test"
        if stage == "fit":
            stage = "resume"
            prepare_resume(checkpoint)
            for optimizer_state in checkpoint.get("optimizer_states", [])[:1]:
                groups = optimizer_state["param_groups"]
                self._resumed_parameter_count = sum(len(group["params"]) for group in groups)
        spec = self._prepare_for_checkpoint(checkpoint)
        if (data := self._get_datamodule()) is not None:
            self.restore_splits(data, stage, spec)
        self.has_stale_optimizer_state = stage != "resume" and self.hparams["bits"] is not None

    @property
    def _subclass_name(self) -> str | None:
        return None if type(self) is CodeClassifier else type(self).__name__

    def _prepare_for_checkpoint(self, checkpoint: Checkpoint) -> DataSpec:
        """Build the layers for the checkpoint's weights and return its spec, or raise."""
        section, saved = get_section(checkpoint), checkpoint["hyper_parameters"]
        codewords = checkpoint["state_dict"]["head.codewords"].cpu()
        extra_state = ExtraState.from_tensor(checkpoint["state_dict"]["_extra_state"])
        if not self.is_built:
            unset_names = [name for name in DATA_DEPENDENT_OPTIONS if self.hparams[name] is None]
            self.hparams.update({name: saved.get(name) for name in unset_names})
            if not (self._initial_config.is_learnt or self.explicit_codebook):
                self.explicit_codebook = get_stored_codebook(checkpoint)
        self.build(extra_state.spec, extra_state.encoding, download_weights=False)
        fixed_names = {"bits"} if len(codewords) else set()  # rounded codewords fix `bits`
        self.require_same_hparams(checkpoint, set(CHANGEABLE_AFTER_TRAINING) - fixed_names)
        self._match_head_to_codewords(codewords)
        if not torch.equal(self.codebook.packed_bits, codewords):
            raise ValueError(
                f"the model's codebook, {self.codebook}, is not the one the checkpoint was "
                f"trained with, {get_stored_codebook(checkpoint)}"
            )
        self.data_record, self.seen_rows = extra_state.data_record, extra_state.seen_rows
        has_saved_bits = self.hparams["bits"] == saved.get("bits")
        self.keeps_real_codewords = has_saved_bits and section.get("keeps_real_codewords", False)
        return extra_state.spec

    def _prepare_for_state_dict(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        extra_key, codewords_key = f"{prefix}_extra_state", f"{prefix}head.codewords"
        if extra_key in state and codewords_key in state:
            loaded = ExtraState.from_tensor(state[extra_key])
            # If the layers are already built, torch reports each mismatch itself.
            with suppress(ValueError) if self.is_built else nullcontext():
                self.build(loaded.spec, loaded.encoding, download_weights=False)
            is_mlp = self.has_builtin_backbone and loaded.spec.input_shape == self.spec.input_shape
            if is_mlp and replace(loaded.encoding, offsets={}) != replace(
                self.input_encoding, offsets={}
            ):
                replace_mlp_encoding(self.backbone, self.spec.input_shape, loaded.encoding)
            self._match_head_to_codewords(state[codewords_key].cpu())
            self.is_trained = True
        elif extra_key in state:  # without the head, only the seen rows apply to this model
            seen_rows = self.seen_rows.merge(ExtraState.from_tensor(state[extra_key]).seen_rows)
            state[extra_key] = ExtraState(
                self.spec, self.input_encoding, None, seen_rows
            ).to_tensor()
        # `criterion` state affects no prediction, so ignore its missing and unexpected keys.
        criterion_state = self.criterion.state_dict(prefix=f"{prefix}criterion.")
        for key in state.keys() - criterion_state.keys():
            if key.startswith(f"{prefix}criterion."):
                del state[key]
        state.update({key: value for key, value in criterion_state.items() if key not in state})

    def _match_head_to_codewords(self, codewords: Tensor) -> None:
        """If `bits` is set, use a rounded head, or a real-valued head if `codewords` is empty."""
        head, bits = self.head, self.hparams["bits"]
        if bits is None or torch.equal(codewords, head.codebook.packed_bits):
            return
        in_features, class_count = head.linear.in_features, head.codebook.num_classes
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            if len(codewords):
                matrix = np.unpackbits(codewords.numpy(), axis=1, count=bits)
                new_head = CodeHead(in_features, Codebook(matrix).with_name(LEARNT))
            else:
                new_head = LearntHead(in_features, class_count, self.hparams["num_outputs"])
            self.use_head(new_head.to(head.linear.weight).train(head.training))


_FORWARD_METHODS = get_methods(CodeClassifier, "__call__", "forward")


class _DataSetup(Callback):
    """Prepares the splits and the layers, before any other callback's `setup` reads them."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, CodeClassifier) and (data := pl_module._get_datamodule()):
            if stage == "fit":
                # The Trainer does not yet indicate whether it will resume from a checkpoint.
                pl_module.prepare_fit(data, download_weights=False)
            elif pl_module.is_trained:
                pl_module.restore_splits(data, cast(Stage, stage))
