"""timm backbones, with weights from an offline hub cache that a fixture populates."""

import sys

import numpy as np
import pytest
import timm
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories
from huggingface_hub import constants
from lightning import Trainer
from safetensors.torch import save_file
from torch.testing import assert_close

from occ_lightning import ClassificationDataModule, CodeClassifier, study, training
from occ_lightning.cli import main

TIMM_MODEL_NAME = "test_resnet.r160_in1k"
BACKBONE_NAME = f"timm/{TIMM_MODEL_NAME}"


@pytest.fixture(autouse=True)
def weights_path(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / f"models--timm--{TIMM_MODEL_NAME}"
    revision = "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    path = repository / "snapshots" / revision / "model.safetensors"
    path.parent.mkdir(parents=True)
    save_file(timm.create_model(TIMM_MODEL_NAME, zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture
def image_directory(tmp_path):
    return write_class_directories(tmp_path / "images", *load_sample_digits("train", 40, (2, 3)))


def fit_model(datamodule, **model_options):
    model = CodeClassifier(backbone=BACKBONE_NAME, **model_options)
    return model, training.fit(model, datamodule, max_epochs=2, enable_progress_bar=False)


def create_reference_backbone():
    return timm.create_model(TIMM_MODEL_NAME, pretrained=True, num_classes=0)


def test_frozen_backbone_matches_timm_and_checkpoint_loads_offline(image_directory, weights_path):
    datamodule = ClassificationDataModule(image_directory, batch_size=8)
    model, run = fit_model(datamodule, freeze_backbone=True)
    assert model.spec.input_shape == (1, 160, 160)
    images = datamodule.val_rows.inputs
    reference = create_reference_backbone().eval()
    data_config = timm.data.resolve_model_data_config(reference)
    normalization = timm.data.create_transform(**data_config).transforms[-1]
    expected = reference(normalization(images.expand(-1, 3, -1, -1) / 255))
    assert_close(model.train().backbone(images / 255), expected)

    weights_path.unlink()
    loaded = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    assert_close(loaded.log_probs(images), model.log_probs(images))
    (metrics,) = Trainer(logger=False, enable_progress_bar=False).test(
        CodeClassifier(backbone=BACKBONE_NAME),
        ClassificationDataModule(image_directory),
        run.folder / "best.ckpt",
    )
    assert metrics["test_ce"] == pytest.approx(run.measures["test_ce"])

    assert main(["fit", "--ckpt_path=last", "--trainer.max_epochs=3"]) == 0
    Trainer(max_epochs=3, logger=False, enable_checkpointing=False).fit(
        CodeClassifier(backbone=BACKBONE_NAME, freeze_backbone=True),
        ClassificationDataModule(image_directory, batch_size=8),
        ckpt_path=run.folder / "last.ckpt",
    )
    assert main(["export", "--ckpt_path=best", "--output=model.pt2"]) == 0
    with pytest.raises(OSError, match="cannot download"):
        fit_model(ClassificationDataModule(image_directory))


def test_stock_trainer_initializes_from_pretrained_weights(image_directory):
    model = CodeClassifier(backbone=BACKBONE_NAME, backbone_lr=0)
    Trainer(max_steps=1, logger=False).fit(model, ClassificationDataModule(image_directory))
    expected = list(create_reference_backbone().parameters())
    assert_close(list(model.backbone.parameters()), expected)


def test_backbone_lr_sets_separate_parameter_group_on_shared_schedule(image_directory):
    datamodule = ClassificationDataModule(image_directory, batch_size=8)
    model, run = fit_model(datamodule, backbone_lr=1e-4)
    default_group, backbone_group = run.trainer.optimizers[0].param_groups
    assert set(backbone_group["params"]) == set(model.backbone.parameters())
    assert default_group["initial_lr"] == 8e-3
    assert backbone_group["initial_lr"] == 1e-4
    assert backbone_group["lr"] == 0
    assert main(["fit", "--ckpt_path=last", "--trainer.max_epochs=3"]) == 0


def test_array_inputs_are_resized_to_pretrained_size_or_image_size():
    images = np.random.default_rng(0).integers(256, size=(40, 3, 9, 12), dtype=np.uint8)
    arrays = images, np.arange(40) % 2
    model, _ = fit_model(ClassificationDataModule.from_datasets(arrays))
    assert model.backbone.size == (160, 160)
    _, run = fit_model(ClassificationDataModule.from_datasets(arrays, image_size=48))
    assert CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt").backbone.size == (36, 48)


def test_image_size_accepts_height_and_width(image_directory):
    flags = [f"--data.source={image_directory}", f"--model.backbone={BACKBONE_NAME}"]
    assert main(["fit", *flags, "--trainer.max_steps=1", "--data.image_size", "40", "56"]) == 0
    model = CodeClassifier.load_from_checkpoint("runs/version_0/best.ckpt")
    assert model.spec.input_shape == (1, 40, 56)
    assert model.backbone.size == (40, 56)


def test_study_with_pretrained_backbone_preserves_folds(image_directory):
    runs = study.compare(
        image_directory,
        "binary",
        out="study",
        progress=False,
        model={"backbone": BACKBONE_NAME},
        trainer={"max_steps": 1},
        seeds=1,
        folds=3,
    )
    assert runs["status"].tolist() == ["ok"] * 3
    assert study.compare(out="study", progress=False).equals(runs)


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:.", "resnet18.none", "../x"])
def test_checkpoint_backbone_outside_timm_registry_raises(image_directory, name):
    _, run = fit_model(ClassificationDataModule(image_directory, image_size=32))
    checkpoint = torch.load(run.folder / "best.ckpt")
    checkpoint["hyper_parameters"]["backbone"] = f"timm/{name}"
    torch.save(checkpoint, "edited.ckpt")
    with pytest.raises(ValueError, match="timm has no pretrained model"):
        CodeClassifier.load_from_checkpoint("edited.ckpt")


def test_missing_timm_error_includes_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert main(["fit", f"--model.backbone={BACKBONE_NAME}"]) == 1
    assert capsys.readouterr().err.endswith("run: pip install timm\n")
