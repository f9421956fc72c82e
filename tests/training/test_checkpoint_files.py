"""Writing checkpoint files, and loading valid, malformed and untrusted ones."""

import enum
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.digit_directories import TINY_MODEL_OPTIONS, write_digits
from torchvision.models.resnet import BasicBlock, ResNet

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training
from occ_lightning.cli import main
from occ_lightning.files import write_atomically

# A frozen fixture: never regenerate it. See docs/checkpoints.md.
CHECKPOINT_PATH = Path(__file__).with_name("format_1.ckpt")


def write_modified_checkpoint(modify_checkpoint):
    checkpoint = torch.load(CHECKPOINT_PATH, weights_only=True)
    modify_checkpoint(checkpoint)
    path = Path("modified.ckpt").resolve()
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize("name", ["backbone", "codebook", "lr", "_instantiator", "_class_path"])
@pytest.mark.parametrize("value", ["untrusted.Net", {"class_path": "untrusted.Net"}])
def test_class_path_in_checkpoint_is_not_imported(tmp_path, monkeypatch, name, value):
    (tmp_path / "untrusted.py").write_text("from torch.nn import Identity as Net")
    monkeypatch.syspath_prepend(tmp_path)
    path = write_modified_checkpoint(lambda ckpt: ckpt["hyper_parameters"].update({name: value}))
    with pytest.raises((ValueError, TypeError), match=name):
        CodeClassifier.load_from_checkpoint(path)
    assert main(["test", f"--ckpt_path={path}"]) == 1
    assert "untrusted" not in sys.modules


def test_pickled_callable_is_not_executed(tmp_path):
    marker_path = tmp_path / "called"

    class PickledCall:
        def __reduce__(self):
            return shutil.copy, (__file__, str(marker_path))

    path = write_modified_checkpoint(lambda ckpt: ckpt.update(extra=PickledCall()))
    with pytest.raises(ValueError, match="would run code"):
        training.load(path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("modify_checkpoint", "message"),
    [
        (lambda ckpt: ckpt.pop("occ_lightning"), "was not written by occ_lightning"),
        (lambda ckpt: ckpt["occ_lightning"].update(format_version=4), "version 4.*upgrade"),
        (lambda ckpt: ckpt["occ_lightning"].pop("codebook"), "corrupt"),
        (lambda ckpt: ckpt["occ_lightning"]["codebook"].clear(), "corrupt"),
        (lambda ckpt: ckpt["occ_lightning"]["data"].clear(), "corrupt"),
        (lambda ckpt: ckpt["occ_lightning"]["data"]["settings"].update(new=1), "'new'.*upgrade"),
        (lambda ckpt: ckpt["state_dict"].popitem(), "weights do not match"),
    ],
)
def test_third_party_newer_or_incomplete_checkpoint_raises(modify_checkpoint, message):
    path = write_modified_checkpoint(modify_checkpoint)
    with pytest.raises(ValueError, match=message):
        training.load(path)


def test_truncated_or_corrupted_checkpoint_raises(tmp_path):
    content = CHECKPOINT_PATH.read_bytes()
    weights = torch.load(CHECKPOINT_PATH, weights_only=True)["state_dict"]["head.1.weight"]
    bit_flipped_content = bytearray(content)
    bit_flipped_content[content.index(weights.numpy().tobytes())] ^= 1
    path = tmp_path / "bad.ckpt"
    for invalid_content in (b"", b"model: {}", content[:-100], bit_flipped_content):
        path.write_bytes(invalid_content)
        with pytest.raises(ValueError, match=r"bad\.ckpt is corrupt"):
            training.load(path)


def test_interrupted_write_preserves_existing_file(tmp_path):
    path = tmp_path / "last.ckpt"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"partial content")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_paths_enums_and_numpy_scalars_are_stored_as_builtin_types(tmp_path):
    Choice = enum.Enum("Choice", {"CODE": "binary", "LOSS": "mse"}, type=str)
    model = CodeClassifier(
        Choice.CODE, Choice.LOSS, np.str_("softmax"), channels=np.array([2, 4]), lr=np.float32(0.01)
    )
    datamodule = ClassificationDataModule(
        write_digits(tmp_path), val_size=np.int64(40), batch_size=np.int32(64), data_dir=tmp_path
    )
    options = {"max_epochs": np.int64(1), "accumulate_grad_batches": np.int64(2)}
    run = training.fit(model, datamodule, default_root_dir=tmp_path, **options)
    checkpoint = torch.load(run.folder / "last.ckpt", weights_only=True)
    assert checkpoint["hyper_parameters"]["codebook"] == "binary"
    assert checkpoint["occ_lightning"]["data"]["settings"]["source"] == str(tmp_path)


def create_resnet():
    network = ResNet(BasicBlock, [1, 1, 1, 1])
    network.conv1 = torch.nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    network.layer3 = network.layer4 = network.fc = torch.nn.Identity()
    return network


def test_custom_backbone_and_codebook_round_trip(tmp_path):
    codebook = Codebook([[1, 1], [1, 0], [0, 0], [0, 1]], output_names=["valence", "arousal"])
    model = CodeClassifier(codebook, backbone=create_resnet())
    source = write_digits(tmp_path, 100, labels=range(4))
    datamodule = ClassificationDataModule(source, batch_size=32)
    run = training.fit(model, datamodule, max_epochs=1, default_root_dir=tmp_path)

    with pytest.raises(ValueError, match="custom backbone"):
        CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt")
    loaded = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt", backbone=create_resnet())
    assert loaded.codebook == codebook
    assert training.evaluate(loaded, datamodule).items() <= run.measures.items()


def test_best_checkpoint_minimizes_error_then_cross_entropy(tmp_path):
    epoch_metrics = [(0.5, 0.1), (0.2, math.nan), (0.2, 0.9), (0.2, 0.7), (0.2, 0.8), (0.3, 0.1)]

    class StubMetricsClassifier(CodeClassifier):
        def on_validation_epoch_end(self):
            error, cross_entropy = epoch_metrics[self.current_epoch]
            self.log_dict({"val_error": error, "val_ce": cross_entropy, "val_accuracy": 1 - error})

    datamodule = ClassificationDataModule(write_digits(tmp_path, 50))
    model = StubMetricsClassifier(**TINY_MODEL_OPTIONS)
    run = training.fit(model, datamodule, max_epochs=6, default_root_dir=tmp_path)
    assert torch.load(run.folder / "best.ckpt")["epoch"] == 3
    assert torch.load(run.folder / "last.ckpt")["epoch"] == 5


@pytest.mark.parametrize(
    "options",
    [
        {"map_location": None, "hparams_file": None, "strict": None, "weights_only": None},
        {"map_location": {"cuda:0": "cpu"}},
        {"map_location": lambda storage, location: storage},
    ],
)
def test_load_from_checkpoint_accepts_lightning_arguments(options):
    expected = CodeClassifier.load_from_checkpoint(CHECKPOINT_PATH).state_dict()
    with CHECKPOINT_PATH.open("rb") as file:
        actual = CodeClassifier.load_from_checkpoint(file, **options).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_hparams_file_overrides_saved_hyperparameters(tmp_path):
    path = tmp_path / "hparams.yaml"
    path.write_text("lr: 0.5")
    assert CodeClassifier.load_from_checkpoint(CHECKPOINT_PATH, "cpu", path).hparams["lr"] == 0.5
    with pytest.raises(FileNotFoundError, match="`hparams_file` not found"):
        CodeClassifier.load_from_checkpoint(CHECKPOINT_PATH, hparams_file=tmp_path / "missing.yaml")
