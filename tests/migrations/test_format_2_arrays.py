"""Release 0.2.0 wrote the files in data/format_2_arrays, which must never be regenerated.

It divided uint8 features and masks by 255, and rounded all other features to float32.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.study import Study

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "format_2_arrays"
EXPECTED = dict(np.load(FIXTURE_DIRECTORY / "expected.npz"))
CHECKPOINT_NAMES = ["counts", "flags", "offset", "masks"]


def create_data(name):
    return ClassificationDataModule.from_datasets((EXPECTED[name], EXPECTED["y"]), test_size=15)


def load_model(name):
    return CodeClassifier.load_from_checkpoint(FIXTURE_DIRECTORY / f"{name}.ckpt")


@pytest.mark.parametrize("name", [*CHECKPOINT_NAMES, "own_loader"])
def test_predictions_are_unchanged(name):
    model, expected = load_model(name), torch.from_numpy(EXPECTED[f"{name}_log_probs"])
    for inputs in EXPECTED[name], torch.from_numpy(EXPECTED[name]):
        torch.testing.assert_close(model.log_probs(inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_fingerprints_match_and_resume_preserves_the_scaling(name, tmp_path):
    model = load_model(name)
    test_ce = training.evaluate(model, create_data(name))["test_ce"]
    assert test_ce == pytest.approx(EXPECTED[f"{name}_test_ce"], abs=1e-4)
    options = {"max_epochs": 4, "default_root_dir": tmp_path, "enable_progress_bar": False}
    resumed_model = CodeClassifier(
        **{key: model.hparams[key] for key in ("hidden", "channels", "head_depth")}
    )
    run = training.fit(
        resumed_model, create_data(name), ckpt_path=FIXTURE_DIRECTORY / f"{name}.ckpt", **options
    )
    saved_model = CodeClassifier.load_from_checkpoint(run.folder / "last.ckpt")
    assert vars(saved_model.spec) == vars(model.spec)
    assert saved_model.spec.is_legacy


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("counts", EXPECTED["counts"].astype("i8"), "divides only uint8 inputs by 255"),
        ("counts", EXPECTED["flags"].astype("f4"), "only 0 and 1, and this checkpoint divided"),
        ("flags", EXPECTED["flags"].astype("u1"), "divides only uint8 inputs by 255"),
    ],
)
def test_ambiguous_dtype_is_rejected(name, inputs, message, convert):
    with pytest.raises(ValueError, match=message):
        load_model(name).predict(convert(inputs))


def test_stored_study_reproduces_a_run_with_legacy_scaling(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "study", tmp_path / "study")
    path = min(directory.glob("runs/*.json"))
    expected = json.loads(path.read_text())["row_values"]["test"]["ce"]
    path.unlink()
    Study(create_data("counts"), out=directory, jobs=1).run()
    actual = json.loads(path.read_text())["row_values"]["test"]["ce"]
    assert actual == pytest.approx(expected, abs=1e-3)


def test_reopened_new_study_uses_the_current_scaling(tmp_path):
    options = {"model": {"hidden": [4]}, "trainer": {"max_epochs": 1}, "seeds": 1}
    Study(
        create_data("counts"), codebooks=["one_hot", "binary"], out=tmp_path, jobs=1, **options
    ).run()
    assert not Study(create_data("counts"), out=tmp_path).data.spec.divides_bytes
