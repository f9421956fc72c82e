"""`CodeClassifier` with Lightning's stock Trainer, callbacks and Tuner."""

import copy
import math

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers.trainers import create_trainer, ignore_lightning_warnings
from helpers.user_code import Backbone, Scaled
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from occ_lightning import (
    ClassificationDataModule,
    Codebook,
    CodeClassifier,
    CodeHead,
    functional,
    training,
)

pytestmark = ignore_lightning_warnings
SIZE_OPTIONS = {"num_classes": 3, "input_shape": 5}
NECK_OPTIONS = {"head_width": 16, "head_depth": 1}


def assert_converged(model, datamodule, **trainer_options):
    (metrics,) = create_trainer(**trainer_options).test(model, datamodule, verbose=False)
    assert metrics["test_accuracy"] > 0.85
    assert metrics["test_loss"] < math.log(3) / 2


def copy_state_dict(module):
    return copy.deepcopy(module.state_dict())


def test_optimizer_created_before_build_updates_model_parameters(datamodule):
    model = CodeClassifier("binary", **NECK_OPTIONS)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model.configure_optimizers = lambda: optimizer
    create_trainer().fit(model, datamodule)
    assert set(model.parameters()) <= set(optimizer.param_groups[0]["params"])
    assert_converged(model, datamodule)


@pytest.mark.parametrize(
    "operation",
    [
        lambda model: model.backbone,
        lambda model: model.head,
        lambda model: model.temperature,
        lambda model: model.state_dict(),
        lambda model: model(torch.zeros(2, 5)),
        lambda model: model.predict(torch.zeros(2, 5)),
        lambda model: sum(parameter.numel() for parameter in model.parameters()),
        lambda model: create_trainer().fit(model, DataLoader([(torch.zeros(5), 0)] * 2, 2)),
    ],
)
def test_unbuilt_model_error_names_size_arguments(operation):
    with pytest.raises(ValueError, match="num_classes and input_shape"):
        operation(CodeClassifier())


def test_fit_preserves_loaded_and_frozen_backbone_weights(table_datamodule):
    model = CodeClassifier(**SIZE_OPTIONS, **NECK_OPTIONS)
    expected_state = copy_state_dict(CodeClassifier(**SIZE_OPTIONS).backbone)
    model.backbone.load_state_dict(expected_state)
    model.backbone.requires_grad_(False).eval()
    parameters = list(model.parameters())
    create_trainer().fit(model, table_datamodule)
    assert_close(model.backbone.state_dict(), expected_state)
    for expected, actual in zip(parameters, model.parameters(), strict=True):
        assert actual is expected


@pytest.mark.parametrize("options", [{}, {**SIZE_OPTIONS, "hidden": [16]}], ids=["lazy", "built"])
def test_fit_preserves_assigned_backbone_and_criterion(table_datamodule, options):
    model = CodeClassifier(**options, **NECK_OPTIONS)
    model.backbone = backbone = Backbone()
    model.criterion = criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 0.0]))
    run = training.fit(model, table_datamodule, max_epochs=4, monitor="ce")
    assert model.backbone is backbone
    assert model.criterion is criterion
    _, classes = model.predict(table_datamodule.train_rows.inputs)
    assert (classes == 2).sum() < 10
    with pytest.raises(ValueError, match="custom backbone"):
        training.load(run.folder / "best.ckpt")


def test_frozen_backbone_of_loaded_model_preserves_batch_norm_statistics(datamodule):
    run = training.fit(CodeClassifier(**NECK_OPTIONS), datamodule, max_epochs=1)
    model = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    model.backbone.requires_grad_(False).eval()
    backbone_state = copy_state_dict(model.backbone)
    neck_state = copy_state_dict(model.neck)
    create_trainer(max_epochs=1).fit(model, datamodule)
    assert_close(model.backbone.state_dict(), backbone_state)
    assert not torch.equal(model.neck[2].running_mean, neck_state["2.running_mean"])

    unfreeze_callback = callbacks.LambdaCallback(
        on_train_epoch_end=lambda trainer, module: module.requires_grad_(True)
    )
    create_trainer(unfreeze_callback, max_epochs=2).fit(model.eval(), datamodule)
    assert model.backbone.training


@pytest.mark.parametrize("use_finetuning_callback", [False, True])
def test_backbone_updates_after_unfreezing(datamodule, use_finetuning_callback):
    epoch_weights = []

    class WeightRecorder(callbacks.Callback):
        def setup(self, trainer, model, stage):
            model.backbone.requires_grad_(use_finetuning_callback)

        def on_train_epoch_start(self, trainer, model):
            epoch_weights.append(next(model.backbone.parameters()).clone())
            if not use_finetuning_callback and trainer.current_epoch == 1:
                model.backbone.requires_grad_(True)

    extra_callbacks = [callbacks.BackboneFinetuning(1)] if use_finetuning_callback else []
    trainer = create_trainer(WeightRecorder(), *extra_callbacks, max_epochs=3)
    trainer.fit(CodeClassifier(**NECK_OPTIONS), datamodule)
    assert torch.equal(epoch_weights[0], epoch_weights[1])
    assert not torch.equal(epoch_weights[1], epoch_weights[2])


@pytest.mark.parametrize(
    "create_callback",
    [
        lambda: callbacks.StochasticWeightAveraging(0.01, 0.5),
        lambda: callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.7)),
        lambda: callbacks.ModelPruning("l1_unstructured", amount=0.05),
        lambda: callbacks.GradientAccumulationScheduler({2: 2}),
        lambda: callbacks.EarlyStopping("val_ce"),
        callbacks.LearningRateMonitor,
        callbacks.ModelSummary,
    ],
)
def test_fit_with_stock_callback_converges_and_checkpoint_loads(datamodule, create_callback):
    model = CodeClassifier(**NECK_OPTIONS)
    trainer = create_trainer(create_callback(), logger=True)
    trainer.fit(model, datamodule)
    trainer.save_checkpoint("end.ckpt")
    loaded = CodeClassifier.load_from_checkpoint("end.ckpt")
    assert_converged(loaded, datamodule)
    assert model.temperature != 1
    assert loaded.temperature == model.temperature
    inputs = datamodule.val_rows.inputs
    assert_close(loaded.log_probs(inputs), model.log_probs(inputs))


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-true", "64-true"])
@pytest.mark.parametrize("gradient_clip_val", [None, 1.0])
def test_fit_converges_at_non_default_precision(datamodule, precision, gradient_clip_val):
    if datamodule.spec.input_shape != (5,):  # Use float images, because Lightning casts those.
        arrays = datamodule.train_rows.inputs / 255, datamodule.train_rows.targets
        datamodule = ClassificationDataModule.from_datasets(
            arrays, test_size=40, batch_size=32, distortion=0.05
        )
    model = CodeClassifier("binary", **NECK_OPTIONS)
    create_trainer(precision=precision, gradient_clip_val=gradient_clip_val).fit(model, datamodule)
    assert_converged(model, datamodule, precision=precision)


def test_state_dict_restores_preprocessing_and_validates_codewords(table_datamodule, sources):
    model = CodeClassifier("binary", class_weight="balanced", **NECK_OPTIONS)
    frame = pd.read_csv(sources["table"])
    create_trainer().fit(model, table_datamodule)
    for size_options in {}, SIZE_OPTIONS:
        restored = CodeClassifier("binary", **size_options, **NECK_OPTIONS)
        restored.load_state_dict(model.state_dict())
        assert_close(restored.log_probs(frame), model.log_probs(frame))

    reversed_codebook = Codebook(model.codebook.matrix.flip(0))
    mismatched = CodeClassifier(reversed_codebook, **SIZE_OPTIONS, **NECK_OPTIONS)
    with pytest.raises(RuntimeError, match="codewords are not those of"):
        mismatched.load_state_dict(model.state_dict())


def test_state_dict_loads_when_nested_partial_or_in_other_class_order(table_datamodule):
    codebook = Codebook([[0, 1], [1, 0], [1, 1]], ["oak", "ash", "elm"])
    model = CodeClassifier(codebook, input_shape=5)
    inputs = table_datamodule.val_rows.inputs
    training.fit(torch.compile(model, backend="eager"), table_datamodule, max_epochs=1)
    for restored in CodeClassifier(codebook, input_shape=5), CodeClassifier(codebook):
        nn.Sequential(restored).load_state_dict(nn.Sequential(model).state_dict())
        assert restored.is_trained
        assert torch.equal(restored.log_probs(inputs), model.log_probs(inputs))

    seven_class_model = CodeClassifier(num_classes=7, input_shape=5)
    partial_state = {
        key: value for key, value in model.state_dict().items() if not key.startswith("head.")
    }
    seven_class_model.load_state_dict(partial_state, strict=False)
    assert len(seven_class_model.spec.class_names) == 7


def test_subclass_checkpoint_restores_extra_hyperparameter(table_datamodule):
    model = Scaled(3.0, codebook=Codebook.binary(3), backbone=Backbone(), **NECK_OPTIONS)
    path = training.fit(model, table_datamodule, max_epochs=1).folder / "best.ckpt"
    loaded = Scaled.load_from_checkpoint(path, backbone=Backbone())
    inputs = table_datamodule.val_rows.inputs
    assert_close(loaded.predict(inputs), model.predict(inputs))
    with pytest.raises(ValueError, match="is of Scaled"):
        CodeClassifier.load_from_checkpoint(path, backbone=Backbone())


def test_validate_test_and_predict_support_multiple_loaders(datamodule):
    model = CodeClassifier(**NECK_OPTIONS)
    trainer = create_trainer(max_epochs=1)
    model.build(datamodule.spec)
    loaders = [datamodule.val_dataloader(), datamodule.test_dataloader()]
    trainer.fit(model, datamodule.train_dataloader(), loaders)
    for run_stage, key in (trainer.validate, "val_ce"), (trainer.test, "test_ce"):
        per_loader_metrics = run_stage(model, loaders, verbose=False)
        for index, loader in enumerate(loaders):
            (metrics,) = run_stage(model, loader, verbose=False)
            assert per_loader_metrics[index][f"{key}/dataloader_idx_{index}"] == metrics[key]
    expected = model.predict(datamodule.test_rows.inputs)
    assert_close(trainer.predict(model, loaders)[1][0], expected)
    assert_close(trainer.predict(model, datamodule)[0], expected)


def test_tuner_sets_batch_size_and_learning_rate(datamodule):
    model = CodeClassifier(**NECK_OPTIONS)
    trainer = create_trainer(max_epochs=6)
    tuner = Tuner(trainer)
    batch_size = tuner.scale_batch_size(model, datamodule=datamodule, init_val=4, max_trials=3)
    _, targets = next(iter(datamodule.train_dataloader()))
    assert batch_size != 32
    assert len(targets) == batch_size
    tuner.lr_find(model, datamodule=datamodule, min_lr=1e-3, max_lr=0.1, num_training=30)
    assert model.hparams.lr != 8e-3
    trainer.fit(model, datamodule)
    assert_converged(model, datamodule)


def test_learning_rate_decays_when_max_time_is_only_limit(table_datamodule):
    model = CodeClassifier(**NECK_OPTIONS)
    trainer = create_trainer(max_epochs=None, max_time={"seconds": 1})
    trainer.fit(model, table_datamodule)
    assert trainer.optimizers[0].param_groups[0]["lr"] < model.hparams.lr / 4


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("table", {"channels": [16, 32, 64]}),
        ("table", {"backbone": Backbone(), "hidden": [8]}),
        ("images", {"hidden": [256, 256]}),
        ("images", {"backbone": "mlp", "channels": [8]}),
    ],
)
def test_option_of_other_backbone_type_raises(sources, source, options):
    with pytest.raises(ValueError, match="applies to the"):
        create_trainer().fit(CodeClassifier(**options), ClassificationDataModule(sources[source]))


@pytest.mark.parametrize("class_weight", ["balanced", [1, 2, 6], {"oak": 6, "ash": 1, "elm": 2}])
def test_class_weight_applies_to_test_loss(table_datamodule, class_weight):
    model = CodeClassifier(class_weight=class_weight, **NECK_OPTIONS)
    run = training.fit(model, table_datamodule, max_epochs=1)
    loaded = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    if class_weight == "balanced":
        row_counts = table_datamodule.train_rows.targets.bincount()
        weight = row_counts.sum() / 3 / row_counts
    else:
        weight = torch.tensor([1.0, 2, 6])
    dataset = table_datamodule.test_rows
    expected = F.cross_entropy(loaded(dataset.inputs), dataset.targets, weight)
    assert run.measures["test_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_class_weight_of_wrong_length_raises(table_datamodule):
    with pytest.raises(ValueError, match="each of the 3 classes"):
        create_trainer().fit(CodeClassifier(class_weight=[1, 2]), table_datamodule)


def test_standalone_head_supports_leading_dimensions_and_restores_temperature():
    codebook = Codebook.constant_weight(10)
    head = CodeHead(6, Codebook.constant_weight(10))
    head.temperature = 2.0
    features = torch.randn(4, 7, 6)
    target = torch.randint(10, (4, 7))
    outputs = head(features).flatten(0, 1)
    expected_loss = functional.mse(outputs, target.flatten(), codebook=codebook, reduction="none")
    actual_loss = head.loss(features, target, loss="mse", reduction="none")
    assert_close(actual_loss, expected_loss.view(4, 7))

    expected_log_probs = (outputs / 2 @ codebook.matrix.T).log_softmax(1).view(4, 7, 10)
    restored = nn.Sequential(CodeHead(6, codebook))
    restored.load_state_dict(nn.Sequential(head).bfloat16().float().state_dict())
    assert_close(restored[0].log_probs(features), expected_log_probs, atol=0.02, rtol=0)
    assert_close(head.predict(features, 3), tuple(head.log_probs(features).exp().topk(3)))


def test_overfit_batches_repeats_same_batches(table_datamodule):
    checksums = []

    def record_checksum(trainer, module, batch, batch_index):
        checksums.append(float(batch[0].sum()))

    recorder = callbacks.LambdaCallback(on_train_batch_start=record_checksum)
    trainer = create_trainer(recorder, overfit_batches=2, max_epochs=3)
    trainer.fit(CodeClassifier(**NECK_OPTIONS), table_datamodule)
    assert checksums == checksums[:2] * 3
    assert checksums[0] != checksums[1]
    assert trainer.callback_metrics["val_ce"].isfinite()
