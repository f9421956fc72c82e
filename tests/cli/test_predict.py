"""`occ predict` on images, IDX files and tables."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photos
from helpers.digit_directories import TINY_MODEL_OPTIONS, load_sample_digits, write_idx
from helpers.printed import parse_metrics
from lightning import seed_everything
from PIL import Image

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.cli import main

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
IMAGES, LABELS = load_sample_digits("test", 150)


def fit_checkpoint(directory, data, **model_options):
    seed_everything(0, verbose=False)
    run = training.fit(
        CodeClassifier(**model_options), data, max_epochs=2, default_root_dir=directory
    )
    return run.folder / "best.ckpt"


@pytest.fixture(scope="module")
def digit_checkpoint(tmp_path_factory):
    return fit_checkpoint(
        tmp_path_factory.mktemp("runs"), ClassificationDataModule(), codebook="binary"
    )


@pytest.fixture
def predict(capsys):
    """A function that runs `occ predict` and returns the CSV rows or, with `fails`, the error."""
    Path("in").mkdir()

    def run_predict(checkpoint, input, *options, fails=False):
        capsys.readouterr()
        status = main(["predict", f"--ckpt_path={checkpoint}", f"--input={input}", *options])
        stderr = capsys.readouterr().err
        assert bool(status) == fails, stderr
        assert stderr.count("\n") == int(fails), stderr
        return stderr if fails else read_rows("predictions.csv")

    return run_predict


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def compute_accuracy(rows):
    return np.mean([row[1] == str(label) for row, label in zip(rows[1:], LABELS, strict=True)])


def test_idx_png_and_csv_inputs_give_equal_predictions(predict, digit_checkpoint):
    write_idx(Path("t10k-images-idx3-ubyte.gz"), IMAGES)
    header = ",".join(f"pixel{i}" for i in range(784))
    np.savetxt("test.csv", IMAGES.reshape(-1, 784), "%d", ",", header=header, comments="")
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"in/{index}.png")

    rows = predict(digit_checkpoint, "t10k-images-idx3-ubyte.gz")
    assert rows[0] == ["id", "label", "probability"]
    assert compute_accuracy(rows) > 0.95
    assert predict(digit_checkpoint, "test.csv") == rows
    assert predict(digit_checkpoint, "in")[1:] == [
        [f"{i}.png", *row[1:]] for i, row in enumerate(rows[1:])
    ]
    assert predict(digit_checkpoint, "in/7.png")[1][:2] == ["7.png", rows[8][1]]
    kaggle = predict(digit_checkpoint, "test.csv", "--format=kaggle")
    assert kaggle == [
        ["ImageId", "Label"],
        *([str(i), row[1]] for i, row in enumerate(rows[1:], 1)),
    ]

    header, *ranked = predict(digit_checkpoint, "test.csv", "--top_k=10")
    assert header[3:5] == ["label_2", "probability_2"]
    assert [r[:3] for r in ranked] == rows[1:]
    model = CodeClassifier.load_from_checkpoint(digit_checkpoint).eval()
    expected = model.log_probs(torch.from_numpy(IMAGES)[:, None]).exp().sort(descending=True)
    actual = torch.tensor([[float(cell) for cell in row[1:]] for row in ranked])
    torch.testing.assert_close(actual[:, 1::2], expected.values)
    assert torch.equal(actual[:, ::2].long(), expected.indices)


@pytest.mark.parametrize("style", ["scan", "phone", "chalk", "black", "white", "inverted"])
def test_photos_and_drawings_are_normalized_like_mnist(predict, digit_checkpoint, style):
    rng = np.random.RandomState(0)
    for index, digit in enumerate(IMAGES):
        if style == "phone":
            photo = photos.render_photo(
                digit, rng, background=150, foreground=50, shade=0.35, noise=4
            )
            photos.save_with_exif_rotation(photo, f"in/{index}.jpg")
        elif style in ("scan", "chalk"):
            intensities = (235, 20) if style == "scan" else (60, 220)
            photos.render_photo(digit, rng, *intensities).save(f"in/{index}.jpg")
        else:
            image = (
                Image.fromarray(255 - digit)
                if style == "inverted"
                else photos.render_transparent_digit(digit, style)
            )
            image.save(f"in/{index}.png")
    write_idx(Path("originals-idx3-ubyte"), IMAGES)
    baseline_accuracy = compute_accuracy(predict(digit_checkpoint, "originals-idx3-ubyte"))
    assert compute_accuracy(predict(digit_checkpoint, "in")) >= baseline_accuracy - 0.021
    assert compute_accuracy(predict(digit_checkpoint, "in", "--handwriting=false")) < 0.5


def test_blank_image_gets_no_label_and_is_counted(tmp_path, digit_checkpoint):
    rng, blank = np.random.RandomState(0), np.zeros((28, 28), np.uint8)
    pages = [
        photos.render_photo(blank, rng, 180, shade=0.3, noise=noise) for noise in (0, 2, 5, 10)
    ]
    pages.append(Image.new("L", (300, 400), 240))
    pages[-1].paste(20, (90, 90, 92, 92))  # A 2 x 2 speck of noise.
    pages.append(photos.render_photo(IMAGES[0], rng, 150, 90, shade=0.3, noise=5))
    for index, page in enumerate(pages):
        page.save(tmp_path / f"{index}.{'jpg' if index % 2 else 'png'}")
    model = CodeClassifier.load_from_checkpoint(digit_checkpoint)
    assert "No label for 5 blank images" in training.predict(model, tmp_path, tmp_path / "p.csv")
    assert [row[1] for row in read_rows(tmp_path / "p.csv")[1:]] == [*[""] * 5, str(LABELS[0])]
    assert model.predict(pages)[1][:, 0].tolist() == [*[-1] * 5, LABELS[0]]
    assert model.predict(pages[-1])[1].tolist() == [[LABELS[0]]]


def test_non_handwriting_images_are_not_cropped_or_centered(predict, tmp_path):
    # Like Fashion-MNIST: 28 x 28 grayscale on black, with no margin.
    cropped = np.stack([Image.fromarray(x[4:24, 4:24]).resize((28, 28)) for x in IMAGES])
    checkpoint = fit_checkpoint(
        tmp_path, ClassificationDataModule.from_datasets((cropped, LABELS)), **TINY_MODEL_OPTIONS
    )
    write_idx(Path("cropped-idx3-ubyte"), cropped)
    for index, image in enumerate(cropped):
        Image.fromarray(image).save(f"in/{index}.png")
    from_files, originals = predict(checkpoint, "in"), predict(checkpoint, "cropped-idx3-ubyte")
    assert [row[1:] for row in from_files] == [row[1:] for row in originals]


@pytest.fixture
def table_checkpoint(predict, capsys):
    rows = [f"{i},{i % 3},{'abc'[i % 3]},{('-1', '+1', '=2+2')[i % 3]}\n" for i in range(90)]
    Path("train.csv").write_text("Key,x,kind,Answer\n" + "".join(rows))
    options = ["--data.label=answer", "--data.id=key", "--data.batch_size=8"]
    assert main(["fit", "--data.source=train.csv", "--trainer.max_epochs=4", *options]) == 0
    fit_metrics = parse_metrics(capsys.readouterr().out)
    assert main(["test", "--ckpt_path=best"]) == 0
    assert parse_metrics(capsys.readouterr().out).items() <= fit_metrics.items()
    return "best"


def test_table_predictions_preserve_original_ids_and_labels(predict, table_checkpoint):
    Path("new.csv").write_text(
        'KIND;extra;X;key\nc;?;2;007\nunseen;?;;"a,b"\nb;?;1;@me\na;?;0;-5\n'
    )
    rows = predict(table_checkpoint, "new.csv")
    assert [row[0] for row in rows] == ["id", "007", "a,b", "'@me", "-5"]
    assert [rows[i][1] for i in (1, 3, 4)] == ["'=2+2", "+1", "-1"]
    assert "'=2+2'" in predict(table_checkpoint, "new.csv", "--format=kaggle", fails=True)
    Path("one.csv").write_text("key,x,kind\n-v1,1,b\n")
    assert predict(table_checkpoint, "one.csv", "--format=kaggle") == [
        ["Key", "Answer"],
        ["-v1", "+1"],
    ]
    assert predict(table_checkpoint, "new.csv", "--data.id=x")[1] == ["2", *rows[1][1:]]
    Path("bare.csv").write_text("2,C\nNA,\n\n1,b\n")
    assert [row[0] for row in predict(table_checkpoint, "bare.csv")[1:]] == ["1", "2", "3"]
    assert read_rows("predictions.csv")[1][1] == rows[1][1]


def test_invalid_input_is_reported_and_output_is_unchanged(
    predict, table_checkpoint, digit_checkpoint
):
    Path("predictions.csv").write_text(original_content := "id,label,probability\n1,a,1\n")
    Path("missing_columns.csv").write_text("key,x,other\n1,2,3\n")
    Path("short.csv").write_text("key,x,kind\n1,a\n2,b\n")
    Path("bare.csv").write_text("1,2,a\n")
    Path("no_id.csv").write_text("x,kind\n2,a\n")
    Path("dirty.csv").write_text("key,x,kind\n1,two,a\n")
    Image.fromarray(IMAGES[0]).save("in/1.png")
    Path("in/2.png").write_text("broken")
    for checkpoint, input, options, message in [
        (table_checkpoint, "missing_columns.csv", [], "is missing the columns kind"),
        (table_checkpoint, "dirty.csv", [], "'two' is not a plain number"),
        (table_checkpoint, "dirty.csv", ["--output=dirty.csv"], "is an input"),
        (table_checkpoint, "dirty.csv", ["--output=train.csv"], "is an input"),
        (table_checkpoint, "train.csv", ["--top_k=4"], "top_k must be an integer from 1 to 3"),
        (table_checkpoint, "train.csv", ["--output=dirty.csv"], "not an unmodified output"),
        (table_checkpoint, "short.csv", [], "has 2 cells"),
        (table_checkpoint, "bare.csv", [], "only its 2 features"),
        (table_checkpoint, "no_id.csv", ["--format=kaggle"], "no column Key"),
        (table_checkpoint, "in", [], "was trained on other inputs"),
        (table_checkpoint, "absent", [], "absent does not exist"),
        (digit_checkpoint, "in", [], "2.png"),
        (digit_checkpoint, "missing_columns.csv", [], "784 pixel columns"),
        (digit_checkpoint, "in", [f"--output={digit_checkpoint}"], "is an input"),
    ]:
        assert message in predict(checkpoint, input, *options, fails=True)
    assert Path("predictions.csv").read_text() == original_content
    assert not list(Path().glob(".*partial"))


@pytest.mark.slow
def test_two_devices_write_one_file_in_input_order(predict, digit_checkpoint):
    write_idx(Path("odd-idx3-ubyte"), IMAGES[:141])
    expected = predict(digit_checkpoint, "odd-idx3-ubyte")
    command = [sys.executable, "-m", "occ_lightning", "predict", f"--ckpt_path={digit_checkpoint}"]
    command += ["--input=odd-idx3-ubyte", "--output=two.csv"]
    command += ["--trainer.devices=2", "--trainer.accelerator=cpu"]
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=900)
    assert [row[:2] for row in read_rows("two.csv")] == [row[:2] for row in expected]


def test_circumplex_config_trains_with_its_codebook_file(predict, capsys):
    assert main(["fit", f"--config={CONFIG_DIRECTORY / 'circumplex.yaml'}"]) == 0
    assert parse_metrics(capsys.readouterr().out)["test_accuracy"] > 0.8
    codebook = CodeClassifier.load_from_checkpoint("runs/version_0/best.ckpt").codebook
    assert codebook.output_names == ("valence", "arousal")
    assert dict(zip(codebook.class_names, codebook.matrix.tolist(), strict=True))["angry"] == [0, 1]
    rows = predict("best", CONFIG_DIRECTORY / "circumplex" / "synthetic_emotions.csv")
    assert rows[1][0] == "synthetic-1"
    assert {row[1] for row in rows[1:]} == set(codebook.class_names)
    command = ["fit", "--config=runs/version_0/config.yaml", "--trainer.max_epochs=21"]
    assert main([*command, "--ckpt_path=last"]) == 0


def test_ordinal_code_requires_class_order_for_text_labels(predict, capsys):
    rows = [f"{i % 3},{('low', 'medium', 'high')[i % 3]}\n" for i in range(30)]
    Path("grades.csv").write_text("x,label\n" + "".join(rows))
    command = [
        "fit",
        "--data.source=grades.csv",
        "--model.codebook=ordinal",
        "--trainer.max_steps=1",
    ]
    assert main(command) == 1
    assert "--data.classes" in capsys.readouterr().err
    assert main([*command, "--data.classes=[low,medium,high]"]) == 0
    model = CodeClassifier.load_from_checkpoint("runs/version_0/best.ckpt")
    assert model.spec.class_names == ("low", "medium", "high")
    assert model.codebook.matrix.tolist() == [[0, 0], [1, 0], [1, 1]]
