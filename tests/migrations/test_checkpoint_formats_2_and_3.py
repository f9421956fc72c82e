"""Frozen checkpoints, with the metrics and predictions of the version that wrote them.

Release 0.2.0 wrote format_2, and scripts/make_checkpoint_fixtures.py wrote format_3.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories

from occ_lightning import ClassificationDataModule, CodeClassifier, training

FIXTURE_ROOT = Path(__file__).parents[1] / "training"
EXPECTED = {
    f"{version}/{stem}": expected
    for version in ("format_2", "format_3")
    for stem, expected in json.loads((FIXTURE_ROOT / version / "expected.json").read_text()).items()
}
FORMAT_2_SOURCES = {"format_2/table": "format_1/table.csv", "format_2/array": "format_2/array.npz"}


def prepare_source(checkpoint_name):
    """Return the path of a checkpoint's data source, writing it first if it is not a fixture."""
    if "source" in EXPECTED[checkpoint_name]:
        return FIXTURE_ROOT / "format_3" / EXPECTED[checkpoint_name]["source"]
    if checkpoint_name in FORMAT_2_SOURCES:
        return FIXTURE_ROOT / FORMAT_2_SOURCES[checkpoint_name]
    return write_class_directories(Path("digits"), *load_sample_digits("train", 100), suffix=".pgm")


def load_checkpoint(checkpoint_name):
    data_options = {"source": prepare_source(checkpoint_name)}
    return training.load(FIXTURE_ROOT / f"{checkpoint_name}.ckpt", data_options=data_options)


@pytest.mark.parametrize("checkpoint_name", EXPECTED)
def test_checkpoint_reproduces_recorded_results_and_resumes(checkpoint_name):
    model, datamodule = load_checkpoint(checkpoint_name)
    expected = EXPECTED[checkpoint_name]
    metrics = training.evaluate(model, datamodule)
    actual_metrics = {key: metrics[key] for key in expected["metrics"]}
    assert actual_metrics == pytest.approx(expected["metrics"], abs=2e-3)

    probabilities, classes = model.predict(datamodule.test_rows.inputs[:4], 2)
    assert classes.tolist() == expected["classes"]
    expected_probabilities = torch.tensor(expected["probabilities"])
    torch.testing.assert_close(probabilities, expected_probabilities, atol=1e-3, rtol=0)

    if checkpoint_name != "format_2/rounded":  # That checkpoint has no optimizer state.
        path = FIXTURE_ROOT / f"{checkpoint_name}.ckpt"
        run = training.fit(model, datamodule, ckpt_path=path, max_epochs=5)
        assert run.trainer.current_epoch == 5


@pytest.mark.parametrize("checkpoint_name", ["format_3/table", "format_3/array", "format_3/image"])
def test_format_3_hashes_match_training_rows(checkpoint_name):
    # Round the features and drop the group column, so that only the `cells` hashes can match.
    source = prepare_source(checkpoint_name)
    if source.suffix == ".csv":
        dataset = pd.read_csv(source).drop(columns="patient").round(4)
    else:
        with np.load(source) as arrays:
            dataset = arrays["x_train"].round(4), arrays["y_train"]
    model = CodeClassifier.load_from_checkpoint(FIXTURE_ROOT / f"{checkpoint_name}.ckpt")
    datamodule = ClassificationDataModule.from_datasets(dataset, split_seed=1)
    model.prepare_fit(datamodule)
    train_indices = set(EXPECTED[checkpoint_name]["training_rows"])
    assert train_indices.isdisjoint(datamodule.val_rows.indices.tolist())


def test_format_2_refit_excludes_training_rows_or_raises():
    model, original_datamodule = load_checkpoint("format_2/array")
    train_indices = set(original_datamodule.train_rows.indices.tolist())
    with np.load(prepare_source("format_2/array")) as arrays:
        inputs, labels = arrays["x_train"], arrays["y_train"]

    extended = np.concatenate([inputs, inputs[:10] + 1]), np.concatenate([labels, labels[:10]])
    datamodule = ClassificationDataModule.from_datasets(extended, test_size=0.1, split_seed=5)
    training.fit(model, datamodule, max_steps=1)
    assert train_indices.isdisjoint(datamodule.val_rows.indices.tolist())
    assert train_indices.isdisjoint(datamodule.test_rows.indices.tolist())

    perturbed = np.concatenate([inputs[:20], np.nextafter(inputs[20:].astype(np.float32), np.inf)])
    model, _ = load_checkpoint("format_2/array")
    with pytest.raises(ValueError, match="earlier training rows are unknown"):
        training.fit(model, ClassificationDataModule.from_datasets((perturbed, labels)))


def test_format_2_unrounded_checkpoint_preserves_real_valued_codewords():
    checkpoint = torch.load(FIXTURE_ROOT / "format_3/rounded.ckpt")
    section = checkpoint["occ_lightning"]
    state = checkpoint["state_dict"] | section.pop("real_valued_head")
    spec_length = state["_extra_state"].tolist().index(ord("\n"))
    checkpoint["state_dict"] = state | {"_extra_state": state["_extra_state"][:spec_length]}
    section["format_version"] = 2
    torch.save(checkpoint, "format_2.ckpt")

    data_options = {"source": prepare_source("format_3/array")}
    model, datamodule = training.load("format_2.ckpt", data_options=data_options)
    training.evaluate(model, datamodule)
    assert model.hparams["bits"] == 8
    assert model.head.num_outputs == 4
