"""A model trained on one table format predicts identically from every other format."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from occ_lightning import ClassificationDataModule, CodeClassifier, training

ROW_COUNT = 120
ARRAY_DTYPES = ("bool", "uint8", "int8", "int64", "float16", "float32", "float64", "object", "str")
FILE_WRITERS = {
    "table.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "iso.csv": lambda frame, path: frame.to_csv(path, index=False, date_format="%FT%T%z"),
    "table.parquet": lambda frame, path: frame.to_parquet(path),
}
FRAME_CONVERTERS = {
    "dataframe": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda frame: frame.astype(object),
}
TABLE_FORMATS = (*FILE_WRITERS, *FRAME_CONVERTERS)


def create_mixed_table(seed):
    generator = np.random.default_rng(seed)

    def draw_integers(limit):
        return generator.integers(limit, size=ROW_COUNT)

    start = pd.Timestamp("2020-01-01") + pd.Timedelta(days=int(generator.integers(1000)))
    frame = pd.DataFrame(
        {
            "real": generator.normal(size=ROW_COUNT).round(4),
            "count": draw_integers(50),
            "flag": draw_integers(2) == 1,
            "word": generator.choice(["oak", "Dark Elm", "Jr.", "A", "a"], ROW_COUNT),
            "day": start + pd.to_timedelta(draw_integers(4), "D"),
            "shift": start + pd.to_timedelta(draw_integers(4) * 12, "h"),
            "zoned": start.tz_localize("Asia/Tokyo") + pd.to_timedelta(draw_integers(3), "h"),
            "wait": pd.to_timedelta(draw_integers(10**9) - 10**8, "ms"),
            "term": pd.to_timedelta(draw_integers(9), "D"),
        }
    )
    for name in "real", "word", "day", "wait":
        frame[name] = frame[name].mask(generator.random(ROW_COUNT) < 0.1)
    return frame.assign(label=generator.choice(["x", "y", "z"], ROW_COUNT))


def create_numeric_table(seed, limit):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.integers(limit, size=(ROW_COUNT, 12))).add_prefix("f")
    return frame.assign(label=generator.choice(["x", "y", "z"], ROW_COUNT))


def convert_table(frame, table_format):
    """Convert `frame` to a file path, a DataFrame, or an array of its feature columns."""
    if table_format in FILE_WRITERS:
        FILE_WRITERS[table_format](frame, table_format)
        return Path(table_format)
    if table_format in FRAME_CONVERTERS:
        return FRAME_CONVERTERS[table_format](frame)
    return frame.drop(columns="label").to_numpy().astype(table_format.removeprefix("array:"))


def create_data(frame, table_format, **options):
    source = convert_table(frame, table_format)
    if isinstance(source, Path):
        return ClassificationDataModule(source, **options)
    train = (source, frame.label) if isinstance(source, np.ndarray) else source
    return ClassificationDataModule.from_datasets(train, test_size=0.1, **options)


def fit_model(data):
    model = CodeClassifier(hidden=[16], head_depth=0, lr=0.03)
    training.fit(model, data, max_epochs=3, test=False, enable_progress_bar=False)
    return model


def predict_probabilities(model, source):
    if not isinstance(source, Path):
        return model.log_probs(source).detach().exp().numpy()
    training.predict(model, source, "output.csv", format="probabilities", enable_progress_bar=False)
    return pd.read_csv("output.csv", index_col="id").to_numpy()


def assert_all_formats_agree(model, frame, training_format, table_formats):
    expected = predict_probabilities(model, convert_table(frame, training_format))
    assert expected.std(axis=0).min() > 0.003, "the model must depend on its inputs"
    for table_format in table_formats:
        actual = predict_probabilities(model, convert_table(frame, table_format))
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=table_format)


def encode_column(cells, column):
    """Encode `cells` as specified by `column`, an entry of the exported metadata."""
    if column.get("unit") == "seconds":
        cells = cells.dt.total_seconds()
    elif categories := column.get("categories"):
        if cells.dtype.kind == "M":
            keys = [pd.Timestamp(name.upper()) if name else None for name in categories]
        else:
            keys = categories
            cells = cells.astype(str).map(lambda x: x.casefold() if len(x) > 1 else x, "ignore")
        cells = pd.Series([-1 if pd.isna(cell) else keys.index(cell) for cell in cells])
    return cells.to_numpy(column["dtype"], copy=True)


def assert_export_agrees(model, frame, expected, suffix):
    training.export(model, path := f"model{suffix}", top_k=3)
    if suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        metadata = session.get_modelmeta().custom_metadata_map
    else:
        module = torch.export.load(path, extra_files=(metadata := {"preprocessing": ""})).module()
    description = json.loads(metadata["preprocessing"])
    if description["kind"] == "table":
        inputs = {c["input"]: encode_column(frame[c["column"]], c) for c in description["columns"]}
    else:
        inputs = {"inputs": convert_table(frame, description["dtype"])}
    if suffix == ".onnx":
        classes, probabilities = session.run(["classes", "probabilities"], inputs)
    else:
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        outputs = module(tensors.get("inputs", tensors))
        classes, probabilities = (outputs[n].detach().numpy() for n in ("classes", "probabilities"))
    np.testing.assert_allclose(probabilities, np.take_along_axis(expected, classes, 1), atol=1e-4)


@pytest.mark.parametrize(("seed", "training_format"), list(enumerate(TABLE_FORMATS)))
def test_mixed_table_predictions_are_equal_in_every_format(seed, training_format):
    frame = create_mixed_table(seed)
    model = fit_model(create_data(frame, training_format))
    assert list(model.spec.preprocessor.numbers) == ["real", "count", "wait", "term"]
    assert list(model.spec.preprocessor.categories) == ["flag", "word", "day", "shift", "zoned"]
    assert_all_formats_agree(model, frame, training_format, [*TABLE_FORMATS, "array:object"])


@pytest.mark.parametrize(
    ("seed", "training_format"),
    list(
        enumerate(
            ["table.csv", "table.parquet", "dataframe", *(f"array:{d}" for d in ARRAY_DTYPES)]
        )
    ),
)
def test_numeric_table_predictions_are_equal_in_every_dtype(seed, training_format):
    is_binary = training_format == "array:bool" or seed % 2 == 0
    frame = create_numeric_table(seed, limit=2 if is_binary else 100)
    array_formats = [f"array:{dtype}" for dtype in ARRAY_DTYPES if is_binary or dtype != "bool"]
    model = fit_model(create_data(frame, training_format))
    table_formats = ["table.csv", "table.parquet", "dataframe", *array_formats]
    assert_all_formats_agree(model, frame, training_format, table_formats)


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "training_format",
    [
        "table.csv",
        pytest.param("dataframe", marks=pytest.mark.slow),
        "array:uint8",
        "array:float64",
    ],
)
def test_exported_file_agrees_with_the_model(training_format, suffix):
    is_array = training_format.startswith("array")
    frame = create_numeric_table(0, limit=100) if is_array else create_mixed_table(0)
    model = fit_model(create_data(frame, training_format))
    expected = predict_probabilities(model, convert_table(frame, training_format))
    assert_export_agrees(model, frame, expected, suffix)


@pytest.mark.parametrize("test_format", FILE_WRITERS)
@pytest.mark.parametrize("training_format", ["iso.csv", "dataframe"])
def test_training_copy_in_another_format_is_rejected(training_format, test_format):
    frame = create_mixed_table(0)
    FILE_WRITERS[test_format](frame[:60], f"copy.{test_format}")
    with pytest.raises(ValueError, match="largely a copy"):
        create_data(frame, training_format, test_source=f"copy.{test_format}").create_record()


@pytest.fixture(scope="module")
def mixed_model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mixed"))
        return fit_model(create_data(create_mixed_table(0), "table.csv"))


@pytest.mark.parametrize(
    ("name", "convert_column"),
    [
        ("flag", lambda cells: cells.astype(int)),
        ("flag", lambda cells: cells.astype(float)),
        ("word", lambda cells: cells.replace({"Jr.": "jr", "oak": "OAK.", "A": "A."})),
        ("day", lambda cells: cells.dt.date),
        ("day", lambda cells: cells.dt.strftime("%Y/%m/%d")),
        ("zoned", lambda cells: cells.dt.tz_convert("UTC")),
        ("wait", lambda cells: cells.map(lambda x: str(x.to_pytimedelta()), "ignore")),
    ],
)
def test_equal_values_in_another_spelling_match(mixed_model, name, convert_column):
    frame = create_mixed_table(0)
    converted_frame = frame.assign(**{name: convert_column(frame[name])})
    torch.testing.assert_close(mixed_model.log_probs(converted_frame), mixed_model.log_probs(frame))


@pytest.mark.parametrize(
    ("name", "convert_column", "message"),
    [
        ("day", lambda cells: cells.dt.strftime("%d/%m/%Y"), "not in the date format"),
        ("day", lambda cells: cells.dt.strftime("%d %b %Y"), "not in the date format"),
        ("day", lambda cells: cells.dt.day + 43830, "not in the date format"),
        ("zoned", lambda cells: cells.dt.tz_localize(None), "all with a time zone"),
        ("term", lambda cells: cells.dt.days, "expected a duration"),
        ("count", lambda cells: pd.to_timedelta(cells, "D"), "not a plain number"),
    ],
)
def test_incomparable_values_are_rejected(mixed_model, name, convert_column, message):
    frame = create_mixed_table(0)
    with pytest.raises(ValueError, match=f"row \\d+ .* column '{name}': .*{message}"):
        mixed_model.predict(frame.assign(**{name: convert_column(frame[name])}))


def test_day_first_dates_match_without_padding_but_not_month_first_dates():
    days = pd.to_datetime(["2020-03-14", "2020-02-01"] * (ROW_COUNT // 2))
    frame = create_numeric_table(0, limit=9).assign(day=days.strftime("%d/%m/%Y"))
    model = fit_model(create_data(frame, "table.csv"))
    unpadded_frame = frame.replace({"14/03/2020": "14/3/2020", "01/02/2020": "1/2/2020 0:00"})
    torch.testing.assert_close(model.log_probs(unpadded_frame), model.log_probs(frame))
    with pytest.raises(ValueError, match="'03/14/2020' is not in the date format of '14/03/2020'"):
        model.predict(frame.assign(day=days.strftime("%m/%d/%Y")))
