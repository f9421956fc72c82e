"""Tests that each file format matches an equivalent CSV file or raises a descriptive error."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from PIL import Image

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.tables import text_file

GENERATOR = np.random.RandomState(0)
SIZES = GENERATOR.normal(50, 10, 600).round(2)
FRAME = pd.DataFrame(
    {
        "size": SIZES,
        "count": GENERATOR.randint(5, size=600),
        "kind": GENERATOR.choice(["oak", "elm", None], 600),
        "is_new": GENERATOR.rand(600) < 0.5,
        "label": np.where(SIZES > 50, "big", "small"),
    }
)
FEATURES, TARGETS = FRAME[["size", "count"]].to_numpy(), (SIZES > 50).astype(int)


def load_as_csv(frame, **options):
    frame.to_csv("table.csv", index=False)
    return ClassificationDataModule("table.csv", **options)


def fit_model(data):
    model = CodeClassifier(hidden=[32], head_depth=0, lr=0.03)
    return model, training.fit(model, data, max_epochs=25).measures["test_accuracy"]


@pytest.mark.parametrize(
    "name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip", "t[1].CSV.GZ", "t.parquet"]
)
def test_compressed_and_parquet_tables_give_the_same_rows(name):
    getattr(FRAME, "to_parquet" if "parquet" in name else "to_csv")(name, index=False)
    data, expected = ClassificationDataModule(name), load_as_csv(FRAME)
    assert data.spec == expected.spec
    assert data.create_record().fingerprints == expected.create_record().fingerprints


def test_dataframes_match_equivalent_csv_file():
    typed_frame = (
        FRAME.convert_dtypes().astype({"kind": "category"}).set_index(np.arange(600)[::-1])
    )
    for train in FRAME, typed_frame, (FRAME.drop(columns="label"), FRAME.label.tolist()):
        data = ClassificationDataModule.from_datasets(train, test_size=0.1)
        assert data.create_record().fingerprints == load_as_csv(FRAME).create_record().fingerprints
    with pytest.raises(ValueError, match="contain the label"):
        ClassificationDataModule.from_datasets((FRAME, FRAME.label)).create_record()


@pytest.mark.parametrize(
    "options", [{}, {"header": "a b label"}, {"delimiter": ","}, {"fmt": "%9.2f"}]
)
def test_savetxt_output_is_read(options):
    np.savetxt("t.txt", np.c_[FEATURES, TARGETS], **options)
    data = ClassificationDataModule("t.txt", label=-1)
    assert (
        data.create_record().fingerprints
        == load_as_csv(FRAME[["size", "count"]].assign(label=TARGETS)).create_record().fingerprints
    )
    assert data.spec.class_names == (("0.00", "1.00") if "fmt" in options else ("0", "1"))


def test_npz_file_uses_stored_splits_or_is_split():
    label_names = FRAME.label.to_numpy(str)
    np.savez("all.npz", X_train=FEATURES, y_train=label_names.astype("S"), notes=[1])
    data = ClassificationDataModule("all.npz")
    assert (
        "480 training, 60 validation and 60 test rows. Skipped the arrays notes" in data.describe()
    )
    assert data.spec.class_names == ("big", "small")
    splits = {"train": slice(500), "val": slice(500, 530), "test": slice(530, None)}
    arrays = {
        f"{prefix}_{name}": array[rows]
        for name, rows in splits.items()
        for prefix, array in (("x", FEATURES), ("y", label_names))
    }
    np.savez_compressed("parts.npz", **arrays)
    data = ClassificationDataModule("parts.npz")
    assert np.allclose(data.test_rows.inputs, FEATURES[530:])
    assert len(data.val_rows) == 30
    model, accuracy = fit_model(data)
    np.save("new.npy", FEATURES[530:])
    np.savetxt("new.txt", FEATURES[530:])
    for name in "new.npy", "new.txt", "parts.npz":
        training.predict(model, name)
        predicted = pd.read_csv("predictions.csv").label
        assert np.mean(predicted == label_names[530:]) == pytest.approx(accuracy)
        assert accuracy > 0.9


def test_pickle_is_never_loaded(tmp_path):
    class PickleProbe:
        def __reduce__(self):
            return open, (str(tmp_path / "called"), "w")

    np.savez("t.npz", x_train=FEATURES, y_train=np.array([PickleProbe()] * 600))
    (tmp_path / "p.npz").write_bytes(pickle.dumps(PickleProbe()))
    for name, message in ("t.npz", "pickled Python objects"), ("p.npz", "not a NumPy file"):
        with pytest.raises(ValueError, match=message):
            ClassificationDataModule(name).create_record()
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    ("dtype", "shape", "limit"),
    [("<U0", (10**9,), "strings"), ("|S1", (10**5, 10**4), "strings"), ("|u1", (10**9, 0), "rows")],
)
def test_oversized_numpy_array_is_rejected_from_its_header(dtype, shape, limit):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile("x.npz", "w") as archive:
        for member in "x_train.npy", "y_train.npy":
            archive.write("x.npy", member)
    for name in "x.npy", "x.npz":
        with pytest.raises(ValueError, match=f"{name}: .* over the limit of 134,217,728 {limit}"):
            ClassificationDataModule(name).create_record()


def write_two_table_archive(name):
    with zipfile.ZipFile(name, "w") as archive:
        for member in "train.csv", "test.csv":
            archive.writestr(member, FRAME.to_csv())


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("t.xlsx", write_two_table_archive, "an Excel workbook"),
        ("t.zip", write_two_table_archive, "got 2 entries"),
        ("t.pkl", FRAME.to_pickle, "a pickle"),
        ("t.feather", FRAME.to_feather, "a Feather file"),
        ("t.csv", FRAME.to_parquet, "a Parquet file"),
        ("t.parquet", FRAME.to_csv, "cannot read the Parquet file"),
        ("t.csv.gz", lambda name: FRAME.to_csv(name, compression=None), "cannot decompress"),
        ("t.npy", lambda name: np.save(name, FEATURES), "an .npz file of x_train and y_train"),
        ("t.npz", lambda name: np.savez(name, x_train=FEATURES), "only one of x_train and y_train"),
        (
            "t.npz",
            lambda name: np.savez(name, x_train=FEATURES, y_train=np.eye(2)[TARGETS]),
            "one label for",
        ),
        (
            "t.npz",
            lambda name: np.savez(name, x_train=FEATURES, y_train=SIZES),
            "is not categorical",
        ),
        ("t.parquet", FRAME.assign(vector=list(FEATURES)).to_parquet, "'vector' .* contains lists"),
        ("t.csv", FRAME.assign(vector=FEATURES.tolist()).to_csv, "'vector' .* contains lists.*npz"),
        ("t.csv", FRAME.assign(vector=list(FEATURES)).to_csv, "'vector' .* contains lists"),
        ("t.csv", FRAME.assign(label=SIZES // 1 / 4).to_csv, "is not categorical.*bin"),
        ("t.csv", FRAME.replace("big", "N/A").to_csv, "'N/A' among words"),
        (
            "t.csv",
            FRAME[["label"]].assign(review=[f"it is {size} wide" for size in SIZES]).to_csv,
            r"review \(free text\).*embedding",
        ),
    ],
)
def test_unsupported_file_raises_descriptive_error(name, write, message):
    write(name)
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(name).create_record()


def test_table_over_decompressed_size_limit_is_rejected(monkeypatch):
    FRAME.to_csv("t.csv.gz")
    monkeypatch.setattr(text_file, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(ValueError, match="decompresses to more than the limit"):
        ClassificationDataModule("t.csv.gz").create_record()


def test_in_memory_labels_are_validated_like_file_labels():
    def get_class_names(labels, **options):
        return ClassificationDataModule.from_datasets(
            (FEATURES, labels * 200), **options
        ).spec.class_names

    assert get_class_names(["cat", "cat ", "dog"]) == ("cat", "dog")
    assert get_class_names(["EU", "NA", "SA"], classes="EU,NA,SA") == ("EU", "NA", "SA")
    for third_label, message in (
        ("NA", "among words"),
        (np.nan, "missing label"),
        ("Cat", "spell them"),
    ):
        with pytest.raises(ValueError, match=message):
            get_class_names(["cat", "dog", third_label])
    assert load_as_csv(FRAME.replace("big", "NA"), text_columns="label").spec.class_names == (
        "NA",
        "small",
    )


@pytest.mark.parametrize("use_arrays", [False, True])
def test_single_outlier_does_not_reduce_accuracy(use_arrays):
    frame = FRAME.copy()
    frame.loc[load_as_csv(FRAME).train_rows.indices[0].item(), "size"] = 99999
    arrays = frame[["size", "count"]].to_numpy(), TARGETS
    data = (
        ClassificationDataModule.from_datasets(arrays, test_size=0.1)
        if use_arrays
        else load_as_csv(frame)
    )
    assert fit_model(data)[1] > 0.93


def test_rare_class_of_outliers_remains_separable():
    y = np.arange(600) % 40 == 0
    x = GENERATOR.rand(600, 2) + 1000 * y[:, None]
    assert fit_model(ClassificationDataModule.from_datasets((x, y), test_size=0.3))[1] == 1


def test_codes_dates_and_ignored_columns_are_dropped():
    tickets = [f"{i}" if i % 4 else f"PC {i}" for i in GENERATOR.permutation(9000)[:600]]
    days = pd.date_range("2020-01-01", periods=600).strftime("%d.%m.%Y")
    frame = FRAME.assign(ticket=tickets, day=days, month=days[np.arange(600) % 12], year=2020)
    frame["children"] = ["0", "1", "2", "3+"] * 150
    summary = load_as_csv(frame, ignore=["Count", 3]).describe()
    assert "Numbers: size. Text: kind, month, children." in summary
    assert (
        "Dropped: count (ignored), is_new (ignored), ticket (text, most of whose values differ), "
        "day (dates, most of which differ), year (constant in training)."
    ) in summary
    for ignore, message in ("weight", "no ignored column 'weight'"), ("label", "both the label"):
        with pytest.raises(ValueError, match=message):
            load_as_csv(frame, ignore=ignore).create_record()


def test_summary_reports_rarest_and_untested_classes():
    frame = FRAME.copy()
    frame.loc[0, "label"] = "rare"
    summary = load_as_csv(frame).describe()
    assert "from 1 (rare) to 2" in summary
    assert "missing from the test rows: 1 (rare)" in summary


def test_held_out_labels_ignore_trailing_period_and_suggest_close_match():
    FRAME[500:].assign(label=FRAME.label + ".").to_csv("test.csv", index=False)
    data = load_as_csv(FRAME[:500], test_source="test.csv")
    assert data.test_rows.targets.tolist() == (1 - TARGETS[500:]).tolist()
    FRAME[500:].replace("small", "smal").to_csv("test.csv", index=False)
    with pytest.raises(ValueError, match="if it means small"):
        load_as_csv(FRAME[:500], test_source="test.csv").create_record()


@pytest.mark.parametrize(("opening", "closing"), [('"', '"'), ('"oak', 'elm"')])
@pytest.mark.parametrize("ignore", [None, "kind"])
def test_unmatched_quotes_do_not_merge_rows(tmp_path, opening, closing, ignore):
    frame = FRAME.copy()
    frame.loc[[200, 500], "kind"] = "OPENS", "CLOSES"
    text = frame.to_csv(index=False).replace("OPENS", opening).replace("CLOSES", closing)
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=r"line 202 of .* opens a quote .* line 502"):
        ClassificationDataModule("t.csv", ignore=ignore).create_record()
    frame.loc[[200, 500], "kind"] = "oak,\nor elm, perhaps"
    assert len(load_as_csv(frame).train_rows) == 480


def test_model_matches_dataframe_by_name_and_array_by_position():
    frame = FRAME[["size", "count"]]
    data = ClassificationDataModule.from_datasets(
        (frame[:500], TARGETS[:500]), test=(frame.iloc[500:, ::-1], TARGETS[500:])
    )
    model, accuracy = fit_model(data)
    expected = model.predict(frame)
    assert accuracy > 0.9
    assert (expected[1][:, 0].numpy() == TARGETS).mean() > 0.95
    for inputs in FRAME.iloc[:, ::-1], FEATURES:
        torch.testing.assert_close(model.predict(inputs), expected)
    with pytest.raises(ValueError, match="is missing the columns count"):
        model.predict(FRAME[["size", "kind"]])
    with pytest.raises(ValueError, match="pass raw values as a DataFrame"):
        model.predict(torch.tensor(FEATURES))


def write_images(directory, images, labels, suffix):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index}{suffix}")
    return ClassificationDataModule(directory)


@pytest.mark.parametrize(
    ("dtype", "suffix", "convert"),
    [
        (np.uint16, ".png", lambda x: x),
        (np.uint16, ".png", lambda x: x * 257),
        (np.uint16, ".tif", lambda x: 1030 + x * 2 / 3),
        (np.int32, ".tif", lambda x: x * 1000 - 70_000),
        (np.float32, ".tif", lambda x: x / 255),
    ],
)
def test_high_bit_depth_images_are_scaled_to_8_bits(tmp_path, dtype, suffix, convert):
    images, labels = load_sample_digits("train", 40, (2, 3))
    high_depth_images = convert(images.astype(float)).astype(dtype)
    high_depth_images[::9, 14, 14], images[::9, 14, 14] = (
        max(65535, high_depth_images.max()),
        255,
    )  # saturated pixel
    data, expected = (
        write_images(tmp_path / "a", high_depth_images, labels, suffix),
        write_images(tmp_path / "b", images, labels, ".png"),
    )
    assert (data.train_rows.inputs.int() - expected.train_rows.inputs).abs().max() <= 2
    assert "scaled to 8 bits" in data.describe()
    assert data.spec.handwriting == "mnist"
