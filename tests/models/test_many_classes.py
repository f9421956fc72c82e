"""Attribute codes, classes with no training rows, and learned codewords."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers.printed import parse_metrics
from helpers.trainers import ignore_lightning_warnings
from lightning.pytorch import Trainer
from torch.testing import assert_close

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, CodeHead, training
from occ_lightning.cli import main

CLASS_NAMES = ["".join(letters) for letters in itertools.product("abcdef", repeat=3)]
UNSEEN_CLASS_NAMES = CLASS_NAMES[::5]
COMMON_FLAGS = [
    "--data.source=trigrams.npz",
    "--trainer.max_epochs=6",
    "--trainer.enable_progress_bar=false",
    "--model.hidden=64",
    "--model.head_depth=0",
    "--model.lr=0.03",
]


def generate_features(labels, rng):
    """Return the concatenated one-hot encodings of each label's 3 letters, plus Gaussian noise."""
    letter_indices = [[ord(letter) - ord("a") for letter in label] for label in labels]
    one_hot = np.eye(6)[letter_indices].reshape(-1, 18)
    return one_hot + 0.1 * rng.randn(*one_hot.shape)


@pytest.fixture(autouse=True)
def trigram_files(isolate_working_directory):
    """Data and attribute files for 216 three-letter classes, 44 of them with no training rows."""
    rng = np.random.RandomState(0)
    seen_class_names = [name for name in CLASS_NAMES if name not in UNSEEN_CLASS_NAMES]
    train_labels = seen_class_names * 12
    np.savez(
        "trigrams.npz",
        x_train=generate_features(train_labels, rng),
        y_train=train_labels,
        x_test=generate_features(seen_class_names, rng),
        y_test=seen_class_names,
    )
    np.savez("all.npz", x_test=generate_features(CLASS_NAMES, rng), y_test=CLASS_NAMES)
    attributes = pd.DataFrame(map(list, CLASS_NAMES), CLASS_NAMES, ["first", "second", "third"])
    attributes.to_csv("letters.csv")


def test_unseen_classes_are_counted_predicted_and_reported(capsys):
    fit_arguments = ["fit", *COMMON_FLAGS, "--model.codebook=letters.csv"]
    assert main([*fit_arguments, "--data.test_source=all.npz"]) == 0
    output = capsys.readouterr().out
    assert "no training rows: 44" in output
    assert "216 classes on 18 outputs" in output
    fit_metrics = parse_metrics(output)
    assert fit_metrics["test_accuracy_seen"] > 0.95
    assert fit_metrics["test_accuracy_unseen"] > 0.95

    assert main(["test", "--ckpt_path=best"]) == 0
    assert parse_metrics(capsys.readouterr().out).items() <= fit_metrics.items()
    assert main(["predict", "--ckpt_path=best", "--input=all.npz"]) == 0
    assert (pd.read_csv("predictions.csv").label == CLASS_NAMES).mean() > 0.95
    resume_flags = ["--config=runs/version_0/config.yaml", "--ckpt_path=last"]
    assert main(["fit", *resume_flags, "--trainer.max_epochs=7"]) == 0

    pd.read_csv("letters.csv").drop(1).to_csv("letters.csv", index=False)
    assert main(fit_arguments) == 1
    assert "Only in the data: aab" in capsys.readouterr().err


@ignore_lightning_warnings
def test_training_softmax_excludes_unseen_classes():
    model = CodeClassifier("letters.csv", lr=0, dropout=0)
    datamodule = ClassificationDataModule("trigrams.npz")
    Trainer(max_steps=1, logger=False, accelerator="cpu").fit(model, datamodule)
    inputs, targets = datamodule.train_rows[torch.arange(50)]
    scores = model(inputs) @ model.codebook.matrix.T
    scores[:, list(model.spec.unseen)] = -torch.inf
    assert_close(model.training_step((inputs, targets)), F.cross_entropy(scores, targets))


@pytest.mark.parametrize("class_count", [20, 300])
def test_learned_head_is_low_rank_and_rounding_preserves_log_probs(class_count):
    head = CodeHead.learnt(24, class_count, 8)
    head.classes.bias.data[::2] += 0.5
    features = torch.randn(500, 24)
    target = torch.randint(class_count, (500,))
    scores = head.classes(head(features))
    assert head(features).shape == (500, 8)
    assert_close(head.loss(features, target), F.cross_entropy(scores, target))
    assert torch.equal(head.predict(features)[1][:, 0], scores.argmax(1))

    rounded = head.to_bits(128, features)
    assert rounded.codebook.num_outputs == 128
    assert rounded.codebook.min_distance > 0
    assert rounded.state_dict()["codewords"].nbytes == class_count * 16
    assert_close(rounded.log_probs(features), head.log_probs(features), atol=0.05, rtol=0)


def test_fit_with_bits_saves_rounded_model_and_resumes(capsys):
    model_flags = ["--model.codebook=learnt", "--model.num_outputs=16", "--model.bits=64"]
    assert main(["fit", *COMMON_FLAGS, *model_flags]) == 0
    fit_metrics = parse_metrics(capsys.readouterr().out)
    assert fit_metrics["test_accuracy"] > 0.9

    model, datamodule = training.load("runs/version_0/best.ckpt")
    assert model.codebook.matrix.shape == (172, 64)
    metrics = training.evaluate(model, datamodule)
    metrics |= training.evaluate(model, datamodule, "validate")
    assert fit_metrics == pytest.approx({name: metrics[name] for name in fit_metrics}, abs=1e-5)

    assert main(["fit", "--ckpt_path=last", "--trainer.max_epochs=7"]) == 0
    assert training.load("runs/version_1/best.ckpt")[0].head.num_outputs == 64


def test_bits_requires_learned_codebook(capsys):
    assert main(["fit", *COMMON_FLAGS, "--model.bits=64"]) == 1
    assert "applies only to" in capsys.readouterr().err


@pytest.mark.parametrize(("extra_flags", "output_count"), [([], 16), (["--model.bits=64"], 64)])
def test_study_compares_attribute_and_learned_codes_with_one_hot(extra_flags, output_count):
    study_flags = ["--codebooks=one_hot,letters.csv,learnt", "--num_outputs=16", "--seeds=1"]
    assert main(["compare", *COMMON_FLAGS, *study_flags, "--out=study", *extra_flags]) == 0
    runs = pd.read_csv("study/runs.csv")
    assert runs.num_outputs.tolist() == [216, 18, output_count]
    assert (runs.test_error < 0.1).all()
    assert main(["fit", "--config=study/recommended.yaml"]) == 0


@pytest.mark.parametrize(
    ("options", "expected_width"),
    [
        ({"num_classes": 499}, 128),
        ({"num_classes": 500}, 512),
        ({"num_classes": 500, "head_width": 128}, 128),
    ],
)
def test_default_head_width_depends_on_class_count(options, expected_width):
    assert CodeClassifier(input_shape=8, **options).head.linear.in_features == expected_width


def test_from_features_assigns_distinct_codewords_to_duplicate_features():
    features = np.random.RandomState(0).randn(40_000, 8).astype(np.float32)
    features[:3000] = features[0]
    matrix = Codebook.from_features(features, 24).matrix
    assert len(matrix.unique(dim=0)) == 40_000
    squared_residual = np.linalg.lstsq(2 * matrix[3000:].numpy() - 1, features[3000:])[1].sum()
    assert squared_residual < 0.1 * features[3000:].size


@ignore_lightning_warnings
def test_automatically_and_manually_rounded_checkpoints_load():
    datamodule = ClassificationDataModule("trigrams.npz")
    inputs = datamodule.train_rows[torch.arange(200)][0]
    for bits in 32, None:
        model = CodeClassifier("learnt", num_outputs=8, bits=bits)
        trainer = Trainer(max_epochs=1, logger=False, accelerator="cpu")
        trainer.fit(model, datamodule)
        if bits is None:
            model.use_head(model.head.to_bits(32, model.features(inputs)))
        trainer.save_checkpoint("rounded.ckpt")
        loaded = CodeClassifier.load_from_checkpoint("rounded.ckpt")
        assert loaded.codebook.num_outputs == 32
        assert_close(loaded.log_probs(inputs), model.log_probs(inputs))
    with pytest.raises(ValueError, match="`bits` is 64"):
        CodeClassifier.load_from_checkpoint("rounded.ckpt", bits=64)
    assert main(["codes", "--ckpt_path=rounded.ckpt", "--codebook=learnt", "--save=saved.csv"]) == 0
    assert torch.equal(Codebook.from_csv("saved.csv").matrix, model.codebook.matrix)


def test_recommended_config_preserves_class_set_of_study():
    study_flags = ["--codebooks=learnt,letters.csv", "--num_outputs=8", "--seeds=1", "--margin=100"]
    study_flags += ["--data.test_source=all.npz", "--out=study"]
    assert main(["compare", *COMMON_FLAGS, *study_flags]) == 0
    assert main(["fit", "--config=study/recommended.yaml"]) == 0
    model, _ = training.load("runs/version_0/best.ckpt")
    assert model.codebook.name == "learnt"
    assert model.codebook.num_classes == 216


def test_ambiguous_attribute_header_raises():
    pd.read_csv("letters.csv").rename(columns={"first": "a"}).to_csv("letters.csv", index=False)
    with pytest.raises(ValueError, match="may be a header or a class"):
        Codebook.from_attributes("letters.csv")


@pytest.mark.slow
def test_distributed_fit_trains_and_rounds_fused_head():
    labels = CLASS_NAMES * 12
    inputs = generate_features(labels, np.random.RandomState(0))
    np.savez(
        "trigrams.npz",
        x_train=inputs[216:],
        y_train=labels[216:],
        x_test=inputs[:216],
        y_test=CLASS_NAMES,
    )
    command = [sys.executable, "-m", "occ_lightning", "fit", *COMMON_FLAGS, "--trainer.devices=2"]
    command += ["--model.codebook=learnt", "--model.bits=128", "--trainer.accelerator=cpu"]
    loopback_environment = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=os.environ | loopback_environment, check=True, timeout=900)
    unrounded = CodeClassifier.load_from_checkpoint("runs/version_0/best_before_rounding.ckpt")
    assert unrounded.head.is_fused
    assert training.evaluate(*training.load("runs/version_0/best.ckpt"))["test_accuracy"] > 0.9


@pytest.mark.slow
def test_attribute_code_outperforms_one_hot_in_three_digits_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/three_digits.py"), run_name="__main__")
    accuracies = map(float, re.findall(r"([\d.]+)% on", capsys.readouterr().out))
    one_hot_seen, _, attributes_seen, attributes_unseen = accuracies
    assert attributes_seen > one_hot_seen
    assert attributes_unseen > one_hot_seen


@pytest.mark.parametrize("codebook", ["one_hot", "binary", "learnt"])
@pytest.mark.parametrize("class_count", [499, 500])
def test_rank_metrics_are_reported_from_500_classes(codebook, class_count):
    labels = np.arange(4 * class_count) % class_count
    rng = np.random.RandomState(0)
    features = rng.randn(class_count, 8)[labels] + 0.3 * rng.randn(len(labels), 8)
    datamodule = ClassificationDataModule.from_datasets((features, labels), test_size=200)
    model = CodeClassifier(codebook, hidden=[16], head_depth=0, lr=0.1)
    measures = training.fit(model, datamodule, max_epochs=1, enable_progress_bar=False).measures
    if class_count < 500:
        assert "test_top5_accuracy" not in measures
        return
    log_probs = model.log_probs(datamodule.test_rows.inputs)
    ranks = 1 + (log_probs > log_probs.gather(1, datamodule.test_rows.targets[:, None])).sum(1)
    assert measures["test_top5_accuracy"] == pytest.approx((ranks <= 5).double().mean().item())
    assert measures["test_mean_reciprocal_rank"] == pytest.approx(
        (1 / ranks).mean().item(), rel=1e-3
    )
