"""Compares exported files with the model, in a process that cannot import this package."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.random_cases import create_random_codebook

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, CodeHead, training
from occ_lightning.cli import main
from occ_lightning.exporting.formats import FORMATS

SMALL_MODEL_OPTIONS = {"hidden": [16], "head_depth": 0}
SIGMOID_OPTIONS = {"activation": "sigmoid"}


def fit_model(directory, data, **model_options):
    options = {"max_steps": 12, "enable_progress_bar": False, "test": False}
    training.fit(
        model := CodeClassifier(**model_options), data, default_root_dir=directory, **options
    )
    return model


def create_features(class_count, row_count=600):
    targets = torch.arange(row_count) % class_count
    inputs = torch.randn(class_count, 7)[targets] + torch.randn(row_count, 7)
    inputs[0, 2] = 1e6  # An outlier, to exercise clipping.
    return inputs.numpy(), targets.numpy()


def assert_exports_match(cases):
    """Run each `(path, file_inputs, model, model_inputs)` in a subprocess, and compare outputs."""
    for path, inputs, *_ in cases:
        np.savez(f"{path}.in.npz", **inputs)
    script = Path(__file__).parents[1] / "helpers" / "run_exported.py"
    subprocess.run([sys.executable, script, *(case[0] for case in cases)], check=True)
    for path, _, model, model_inputs in cases:
        actual = np.load(f"{path}.out.npz")
        probabilities, classes = model.predict(model_inputs, actual["classes"].shape[1])
        np.testing.assert_allclose(
            actual["probabilities"], probabilities, atol=1e-4, err_msg=path.name
        )
        assert (actual["classes"] == classes.numpy()).mean() > 0.995, path.name
        assert tuple(actual["class_names"]) == model.spec.class_names
        assert str(Path(__file__).parents[2]).encode() not in path.read_bytes()


def test_table_export_handles_column_names_missing_values_and_unknown_categories(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2500, 2)), columns=["größe (cm)", "linear"])
    frame["classes"] = 1.7e9 + rng.normal(size=2500)  # Needs float64 precision.
    frame["colour"] = rng.choice(["red", "Dark Blue", None], 2500)
    frame["shape"] = rng.choice(["round", "flat"], 2500)
    frame["label"] = np.where(frame["linear"] > 0, frame["shape"], "=other")
    frame.loc[::7, "linear"] = np.nan
    model = fit_model(
        tmp_path,
        ClassificationDataModule.from_datasets(frame),
        codebook="binary",
        **SMALL_MODEL_OPTIONS,
    )
    new_rows = frame[:40].drop(columns="label")
    new_rows.loc[1, "colour"], new_rows.loc[2, "shape"], new_rows.loc[3, "größe (cm)"] = (
        "green",
        None,
        np.nan,
    )
    new_rows.loc[4] = None
    for suffix in FORMATS:
        training.export(model, tmp_path / f"table{suffix}", top_k=2)
    metadata = {
        entry.key: json.loads(entry.value)
        for entry in onnx.load(tmp_path / "table.onnx").metadata_props
    }
    inputs = {}
    for column in metadata["preprocessing"]["columns"]:
        cells = new_rows[column["column"]]
        if categories := column.get("categories"):
            codes = cells.str.casefold().map({name: index for index, name in enumerate(categories)})
            cells = codes.fillna(-2).where(cells.notna(), -1)
        inputs[column["input"]] = cells.to_numpy(column["dtype"])
    assert list(inputs) == ["größe (cm)", "linear", "classes_", "colour", "shape"]
    assert model.input_encoding.bins
    assert model.predict(new_rows)[1][4] == -1
    assert_exports_match(
        [(tmp_path / f"table{suffix}", inputs, model, new_rows) for suffix in FORMATS]
    )


@pytest.mark.slow
def test_export_matches_model_for_each_code_and_decoder(tmp_path):
    cases = []
    for class_count, model_options in [
        (300, {"codebook": "one_hot"}),
        (300, {"codebook": "constant_weight", "decoder": "hamming", **SIGMOID_OPTIONS}),
        (300, {"codebook": "learnt", "num_outputs": 8}),
        (20, {"codebook": "learnt", "num_outputs": 8, "bits": 36}),
        (9, {"codebook": "one_hot", "decoder": "hamming", **SIGMOID_OPTIONS}),
        (9, {"codebook": "ordinal", "decoder": "median"}),
        (9, {"codebook": "hadamard", "decoder": "euclidean", **SIGMOID_OPTIONS}),
        (9, {"codebook": "max_distance", "num_outputs": 7, "loss": "mse"}),
    ]:
        x, y = create_features(class_count, 1200)
        model = fit_model(
            tmp_path,
            ClassificationDataModule.from_datasets((x, y)),
            **SMALL_MODEL_OPTIONS,
            **model_options,
        )
        for suffix in FORMATS:
            training.export(model, path := tmp_path / f"{len(cases)}{suffix}", top_k=3)
            cases.append((path, {"inputs": x}, model, x))
    assert_exports_match(cases)


@pytest.mark.slow
def test_cli_exports_image_model_and_handles_blank_image(tmp_path, monkeypatch, capsys):
    assert main(["fit", "--trainer.max_steps=5", "--model.codebook=constant_weight"]) == 0
    images = load_sample_digits("test", 5)[0][:, None].copy()
    images[3] = 0
    model = CodeClassifier.load_from_checkpoint("runs/version_0/best.ckpt")
    flags = ["export", "--ckpt_path=best", "--config=runs/version_0/config.yaml"]
    for suffix in [*FORMATS, ".onnx"]:  # The second .onnx export replaces the first.
        assert main([*flags, f"--output=m{suffix}"]) == 0
    assert_exports_match([(tmp_path / f"m{x}", {"images": images}, model, images) for x in FORMATS])
    (input,) = onnxruntime.InferenceSession("m.onnx").get_inputs()
    assert (input.type, input.shape) == ("tensor(uint8)", ["batch", 1, 28, 28])
    Path("existing.onnx").write_text("existing")
    assert main([*flags, "--output=existing.onnx"]) == 1
    assert Path("existing.onnx").read_text() == "existing"
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    capsys.readouterr()
    assert main(flags) == 1
    assert capsys.readouterr().err.endswith("run: pip install onnxscript\n")


@pytest.mark.slow
@pytest.mark.parametrize("code", ["binary", "constant_weight"])
def test_export_supports_a_million_classes(code, tmp_path):
    model = CodeClassifier(code, num_classes=10**6, input_shape=7, **SMALL_MODEL_OPTIONS)
    model.load_state_dict(model.state_dict())  # Marks the model as trained.
    training.export(model, path := tmp_path / "million.onnx", top_k=2)
    assert path.stat().st_size < 15e6
    x = 30 * create_features(5, 5)[0][1:]
    assert_exports_match([(path, {"inputs": x}, model.eval(), x)])


def test_export_that_differs_from_the_model_is_not_written(tmp_path):
    class ExportDependentBackbone(torch.nn.Module):
        def forward(self, inputs):
            return -inputs if torch.compiler.is_exporting() else inputs

    data = ClassificationDataModule.from_datasets(create_features(4))
    model = fit_model(tmp_path, data, backbone=ExportDependentBackbone())
    with pytest.raises(ValueError, match="was not written, since its probabilities differ"):
        training.export(model, tmp_path / "model.pt2")
    assert not (tmp_path / "model.pt2").exists()


def test_codebook_above_the_bit_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("occ_lightning.exporting.export"), "_MAX_CODEBOOK_BITS", 7)
    model = fit_model(
        tmp_path, ClassificationDataModule.from_datasets(create_features(4)), codebook="binary"
    )
    with pytest.raises(ValueError, match="more than the limit of 7 bits"):
        training.export(model, tmp_path / "model.onnx")


HEADS = {
    "dense": lambda: CodeHead(6, create_random_codebook(50, 40), decoder="euclidean"),
    "trellis": lambda: CodeHead(6, Codebook.binary(500)),
    "fused": lambda: CodeHead.learnt(6, 300, 4),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "exporter", ["export", "strict", pytest.param("onnx", marks=pytest.mark.slow)]
)
def test_code_head_exports_without_custom_operators(head, exporter):
    class CustomModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = HEADS[head]()

        def forward(self, x, y):
            return *self.head.predict(x, 3), self.head.log_probs(x), self.head.loss(x, y)

    module, batch = CustomModule().eval(), {0: torch.export.Dim("batch")}
    example, other_batch = ((torch.randn(size, 6), torch.randint(50, (size,))) for size in (4, 9))
    if exporter == "onnx":
        program = torch.onnx.export(module, example, dynamic_shapes=(batch, batch), verbose=False)
        assert {node.domain for node in program.model_proto.graph.node} == {""}
    else:
        options = {"dynamic_shapes": (batch, batch), "strict": exporter == "strict"}
        program = torch.export.export(module, example, **options).module()
        assert "ops.occ_lightning" not in program.print_readable(print_output=False)
    torch.testing.assert_close(tuple(program(*other_batch)), module(*other_batch))
