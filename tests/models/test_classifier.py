"""Construction, training, calibration and prediction of `CodeClassifier`."""

import math

import pytest
import torch
from helpers.digit_directories import TINY_MODEL_OPTIONS, load_sample_digits, write_digits
from helpers.trainers import ignore_lightning_warnings
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, functional, training
from occ_lightning.data import DataSpec
from occ_lightning.models.calibration import TemperatureFit
from occ_lightning.models.optimization import get_default_epoch_count
from occ_lightning.training.trainer import suppress_lightning_messages


@pytest.mark.parametrize(
    ("codebook", "output_count"), [("one_hot", 10), ("binary", 4), ("constant_weight", 5)]
)
def test_forward_is_equal_for_uint8_and_unit_range_images(codebook, output_count):
    model = CodeClassifier(codebook).eval()
    images = torch.randint(256, (3, 1, 28, 28), dtype=torch.uint8)
    assert model(images).shape == (3, output_count)
    assert torch.equal(model(images), model(images / 255))
    assert_close(model.log_probs(images).exp().sum(1), torch.ones(3))


@pytest.mark.parametrize("input_shape", [(3, 32, 45), (1, 2, 2), (16,)])
def test_build_infers_layer_sizes_from_data_spec(input_shape):
    model = CodeClassifier("binary")
    model.build(DataSpec(input_shape, tuple("abcdefg")))
    assert model(torch.rand(2, *input_shape)).shape == (2, 3)


def test_initial_weights_before_head_do_not_depend_on_codebook():
    parameter_lists = []
    for codebook in ("one_hot", "binary"):
        seed_everything(3)
        model = CodeClassifier(codebook)
        model.build(DataSpec((1, 20, 20), tuple("abcdefg")))
        parameter_lists.append(list(model.parameters())[:-2])
    assert_close(*parameter_lists, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codebook": "morse"}, "codebook must be one of one_hot"),
        ({"decoder": "hamming"}, "requires activation=.sigmoid"),
        ({"loss": "target_mse", "activation": "sigmoid"}, "target_mse"),
        ({"lr": math.nan}, "lr must be a number"),
        ({"backbone": "cnn", "input_shape": (5,), "num_classes": 2}, "cnn requires inputs of"),
        (
            {"backbone": nn.Linear(3, 3), "input_shape": (5,), "num_classes": 2},
            "does not accept inputs of shape",
        ),
        ({"codebook": Codebook.binary(4), "num_classes": 5, "input_shape": 3}, "class count is 4"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        CodeClassifier(**options)


def test_single_row_last_batch_trains_with_batch_norm():
    dataset = ClassificationDataModule().val_rows
    loader = DataLoader(TensorDataset(dataset.inputs[:17], dataset.targets[:17]), batch_size=8)
    model = CodeClassifier(**TINY_MODEL_OPTIONS)
    with suppress_lightning_messages():
        trainer = Trainer(
            max_epochs=2,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, loader, loader)
    assert trainer.global_step == 6
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "options",
    [
        {"codebook": "binary"},
        {"codebook": "constant_weight", "loss": "mse"},
        {"loss": "target_mse"},
        {"codebook": "constant_weight", "activation": "sigmoid", "decoder": "hamming"},
        {"codebook": "binary", "loss": "mse", "activation": "sigmoid", "backbone": "mlp"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_model_converges_and_test_metrics_use_fitted_temperature(tmp_path, options):
    seed_everything(0)
    model = CodeClassifier(**options, head_width=64, head_depth=1)
    datamodule = ClassificationDataModule(write_digits(tmp_path, 1000, 200), batch_size=64)
    metrics = training.fit(model, datamodule, max_epochs=3, default_root_dir=tmp_path).measures
    assert metrics["test_accuracy"] > 0.6
    assert model.temperature != 1
    with torch.no_grad():
        log_probs = model.cpu().eval().log_probs(datamodule.test_rows.inputs)
    for name, loss_function in (("ce", functional.cross_entropy), ("mse", functional.mse)):
        expected = loss_function(log_probs, datamodule.test_rows.targets).item()
        assert metrics[f"test_{name}"] == pytest.approx(expected, rel=1e-3)


def fit_temperature(outputs, targets, codebook):
    calibrator = TemperatureFit(codebook)
    for batch in zip(outputs.split(999), targets.split(999), strict=True):
        calibrator.add_batch(*batch)
    return calibrator.compute_temperature()


def test_temperature_recovers_logit_scale():
    codebook = Codebook.constant_weight(10)
    generator = torch.Generator().manual_seed(0)
    outputs = 2 * torch.randn(20_000, 5, generator=generator)
    probabilities = functional.log_probs(outputs, codebook=codebook).exp()
    targets = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    assert fit_temperature(3 * outputs, targets, codebook) == pytest.approx(3, rel=0.03)
    assert fit_temperature(outputs * math.nan, targets, codebook) == 1


def test_calibrated_probability_is_bounded_at_zero_validation_error():
    outputs = 3 * torch.eye(2).repeat(4, 1)
    temperature = fit_temperature(outputs, outputs.argmax(1), Codebook.one_hot(2))
    assert (outputs / temperature).softmax(1).max().item() == pytest.approx(0.95, abs=3e-3)


@pytest.mark.parametrize(
    ("row_count", "expected"), [(50, 100), (9_000, 17), (55_000, 4), (10**7, 4)]
)
def test_default_epoch_count_depends_on_row_count(row_count, expected):
    assert get_default_epoch_count(row_count, ClassificationDataModule().spec) == expected


def test_log_probs_ignores_training_mode_and_preserves_state():
    model = CodeClassifier(**TINY_MODEL_OPTIONS)
    model.build()
    images = torch.from_numpy(load_sample_digits("test", 4)[0])[:, None]
    initial_state = {name: value.clone() for name, value in model.state_dict().items()}
    per_image_log_probs = torch.cat([model.log_probs(image[None]) for image in images])
    assert model.training
    assert_close(model.state_dict(), initial_state)
    assert_close(per_image_log_probs, model.eval().log_probs(images))


@ignore_lightning_warnings
def test_stock_trainer_rejects_untrained_model_and_skips_ignored_targets():
    images, labels = map(torch.from_numpy, load_sample_digits("test", 40))
    labels = labels.long().masked_fill(torch.arange(40) < 15, -100)
    loader = DataLoader(TensorDataset(images[:, None], labels), batch_size=10)
    trainer = Trainer(logger=False, accelerator="cpu")
    model = CodeClassifier(**TINY_MODEL_OPTIONS)
    for run_stage in trainer.test, trainer.predict:
        with pytest.raises(ValueError, match="untrained"):
            run_stage(model, loader, ckpt_path="last")
    (metrics,) = trainer.validate(model, loader, verbose=False)
    assert metrics["val_loss"] == pytest.approx(metrics["val_ce"])


@pytest.mark.parametrize("decoder", ["likelihood", "hamming"])
@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_predict_ranks_decoded_class_first(monkeypatch, decoder, top_k):
    model = CodeClassifier(
        "binary", activation="sigmoid", decoder=decoder, num_classes=70, input_shape=(7,)
    )
    outputs = torch.randn(300, 7)
    outputs[0, 0], outputs[1, 6] = torch.nan, torch.inf
    monkeypatch.setattr(model, "forward", lambda inputs: inputs)
    probabilities, classes = model.predict(outputs, top_k)
    assert probabilities[:2].isnan().all()
    assert (classes[:2] == -1).all()

    outputs, probabilities, classes = outputs[2:], probabilities[2:], classes[2:]
    decoded = functional.decode(outputs, codebook=model.codebook, decoder=decoder)[:, None]
    all_probabilities = (outputs.double() @ model.codebook.matrix.double().T).softmax(1)
    assert torch.equal(classes, all_probabilities.scatter(1, decoded, 2.0).topk(top_k).indices)
    assert_close(probabilities, all_probabilities.gather(1, classes).float())
    with pytest.raises(ValueError, match="top_k must be an integer from 1 to 70"):
        model.predict(outputs, 71)
