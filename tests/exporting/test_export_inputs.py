"""The inputs of an exported file: their dtype, their metadata and the documented image client."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers.array_data import SMALL_MODEL_OPTIONS, build_model, create_counts, create_data
from helpers.digit_directories import load_sample_digits
from helpers.photos import render_photo
from PIL import Image

from occ_lightning import ClassificationDataModule, CodeClassifier, training

TINY_CNN_OPTIONS = {"channels": [4], "head_depth": 0}
ROOT = Path(__file__).parents[2]


def export_pt2(model):
    training.export(model, "model.pt2")
    module = torch.export.load("model.pt2", extra_files=(extra := {"preprocessing": ""})).module()
    return module, json.loads(extra["preprocessing"])


def assert_export_matches(model, x, expected_dtype):
    module, preprocessing = export_pt2(model)
    assert preprocessing["dtype"] == expected_dtype
    actual = module(torch.from_numpy(x.astype(expected_dtype)))
    torch.testing.assert_close((actual["probabilities"], actual["classes"]), model.predict(x))
    other_dtype = "float32" if expected_dtype == "uint8" else "uint8"
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        module(torch.from_numpy(x.clip(0, 255).astype(other_dtype)))


@pytest.mark.parametrize(
    ("shape", "maximum", "convert", "expected_dtype"),
    [
        ((24,), 100, np.uint8, "uint8"),
        ((24,), 1, np.bool_, "float32"),
        ((24,), 100, lambda x: x + 1_700_000_000_000, "float64"),
        ((5, 6, 7), 1000, lambda x: x / 1000, "float32"),
        pytest.param((1, 6, 7), 1, np.uint8, "uint8", marks=pytest.mark.slow),
        pytest.param((3, 6, 7), 255, np.uint8, "uint8", marks=pytest.mark.slow),
        pytest.param((2, 6, 7), 10, lambda x: x + 100_000, "float32", marks=pytest.mark.slow),
    ],
)
def test_input_has_the_training_dtype_and_rejects_others(shape, maximum, convert, expected_dtype):
    counts, y = create_counts(maximum, shape)
    x = convert(counts)
    model = build_model(
        create_data(x, y), **(SMALL_MODEL_OPTIONS if len(shape) == 1 else TINY_CNN_OPTIONS)
    )
    assert_export_matches(model, x, expected_dtype)


@pytest.mark.slow
def test_format_2_checkpoint_is_exported_with_its_stored_scaling():
    directory = ROOT / "tests" / "data" / "format_2_arrays"
    model = CodeClassifier.load_from_checkpoint(directory / "counts.ckpt")
    assert_export_matches(model, np.load(directory / "expected.npz")["counts"], "uint8")


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.uint8, lambda x: x + 1e5, lambda x: x + 1.7e12])
def test_onnx_features_match_the_model(convert):
    counts, y = create_counts(100)
    x = convert(counts)
    training.export(model := build_model(create_data(x, y), **SMALL_MODEL_OPTIONS), "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    dtype = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["dtype"]
    probabilities = session.run(["probabilities"], {"inputs": x.astype(dtype)})[0]
    np.testing.assert_allclose(probabilities, model.predict(x)[0], atol=1e-5)


def run_documented_image_client(model, photo):
    training.export(model, "photos.onnx")
    photo.save("photo.jpg")
    page = (ROOT / "docs" / "deploying.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables := {})
    return variables["probabilities"]


@pytest.mark.parametrize("dtype", [pytest.param("uint8", marks=pytest.mark.slow), "float32"])
def test_documented_client_matches_predict(dtype):
    x, y = create_counts(255, (3, 6, 7))
    model = build_model(
        create_data(x.astype(dtype) if dtype == "uint8" else x / 255, y), **TINY_CNN_OPTIONS
    )
    photo = Image.fromarray(create_counts(255, (40, 3), 30)[0].astype("u1"))
    probabilities = run_documented_image_client(model, photo)
    training.predict(model, "photo.jpg", enable_progress_bar=False)
    expected = pd.read_csv("predictions.csv").probability
    np.testing.assert_allclose(probabilities[0], expected, atol=1e-4)


def test_documented_client_rejects_a_handwriting_model():
    images, labels = load_sample_digits("train", 100)
    model = build_model(create_data(images, labels), **TINY_CNN_OPTIONS)
    with pytest.raises(ValueError, match="kind 'handwriting'"):
        run_documented_image_client(model, render_photo(images[0], np.random.RandomState(0)))
    metadata = {
        entry.key: json.loads(entry.value) for entry in onnx.load("photos.onnx").metadata_props
    }
    assert not metadata["preprocessing"].keys() & {"mode", "height", "width"}


@pytest.mark.slow
@pytest.mark.parametrize("column_types", ["n", "t", "nt"], ids=["numbers", "text", "both"])
def test_each_column_adds_one_onnx_node(column_types):
    generator, node_counts = np.random.default_rng(0), []
    samplers = {"n": lambda: generator.normal(size=60), "t": lambda: generator.choice([*"abc"], 60)}
    for column_count in 4, 2000:
        frame = pd.DataFrame(
            {f"c{i}": samplers[column_types[i % len(column_types)]]() for i in range(column_count)}
        )
        data = ClassificationDataModule.from_datasets((frame, ["oak", "elm"] * 30))
        # `export` itself verifies the file's outputs against the model.
        training.export(build_model(data, **SMALL_MODEL_OPTIONS), "model.onnx")
        graph = onnx.load("model.onnx").graph
        assert sorted(value.name for value in graph.input) == sorted(frame.columns)
        node_counts.append(len(graph.node) - column_count)
    assert node_counts[0] == pytest.approx(node_counts[1], abs=5)
