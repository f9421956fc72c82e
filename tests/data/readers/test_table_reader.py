"""Tests of reading CSV tables: layouts, column roles, cell parsing and errors."""

import csv
import random

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits

from occ_lightning import ClassificationDataModule

HEADER = ["id", "age", "sex", "income", "party"]
ROWS = [
    [
        f"{i:03}",
        str(20 + i),
        ("female", "male")[i % 2],
        f"{1000 * i}.5",
        ("démo", "rep", "NEU")[i % 3],
    ]
    for i in range(40)
]


def format_csv(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


CLEAN_CSV = format_csv([HEADER, *ROWS])


@pytest.fixture
def load_table(tmp_path):
    def write_and_load(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = ClassificationDataModule(tmp_path / name, **{"label": "party", **options})
        data.create_record()
        return data

    return write_and_load


def get_all_rows(rows):
    return rows[torch.arange(len(rows))]


def format_with_cell(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return format_csv([HEADER, *rows])


def test_column_roles_are_inferred_and_summarized(load_table):
    data = load_table(CLEAN_CSV)
    assert data.spec.class_names == ("NEU", "démo", "rep")
    assert data.spec.input_shape == (4,)
    assert "32 training, 4 validation and 4 test rows" in data.describe()
    assert "Label: party. Id: id. Numbers: age, income. Text: sex." in data.describe()


def test_preprocessor_is_fitted_on_training_rows_only(load_table):
    data = load_table(CLEAN_CSV)
    inputs = get_all_rows(data.train_rows)[0][:, :2]
    assert inputs.median(0).values.abs().max() < 0.2
    assert (inputs.std(0) - 0.7).abs().max() < 0.2
    rows = [list(cells) for cells in ROWS]
    for row in torch.cat([data.val_rows.indices, data.test_rows.indices]).tolist():
        rows[row][1:4] = str(999 + row**2), "unseen", ""
    actual = load_table(format_csv([HEADER, *rows]))
    assert actual.spec == data.spec
    assert not get_all_rows(actual.test_rows)[0][:, 1:].any()


def test_missing_number_is_imputed_with_median_and_flagged(load_table):
    row = int(load_table(CLEAN_CSV).train_rows.indices[0])
    inputs, _ = get_all_rows(load_table(format_with_cell(row, 3, "n/a")).train_rows)
    assert inputs[0, 1:3].tolist() == [0, 1]
    assert not inputs[1:, 2].any()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_csv([HEADER, *ROWS], ";"), {}),
        (format_csv([HEADER, *ROWS], ";").replace(".", ","), {}),
        (format_csv([HEADER, *ROWS], "\t"), {}),
        (format_csv([HEADER, *ROWS], " , "), {}),
        (
            format_csv([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]]).replace(
                ".", ","
            ),
            {},
        ),
        ("\ufeff" + CLEAN_CSV, {}),
        (CLEAN_CSV.replace("\n", "\r\n"), {}),
        (CLEAN_CSV.replace("\n", "\r"), {}),
        (CLEAN_CSV.replace("\n", ",\n"), {}),
        (CLEAN_CSV.replace("\n005", "\n\n  \n,,,,\n005") + ",,,,\n\n", {}),
        ("Voters of 2020\n\n" + CLEAN_CSV, {}),
        ("Voters,,,,\nExported,2020,,,\n,,,,\n" + CLEAN_CSV, {}),
        ("Voters,May,2020,,\n" + CLEAN_CSV, {"label": -1}),
        (CLEAN_CSV.replace("id,", "VoterId,", 1), {}),
        ("sep=;\n" + format_csv([HEADER, *ROWS], ";"), {}),
        (format_csv([[f" {name.upper()} " for name in HEADER], *ROWS]), {}),
        (format_csv(ROWS), {"label": -1, "id": 0}),
        ("Voters\n" + format_csv(ROWS), {"label": "4", "id": 0}),
        (CLEAN_CSV.replace("é", "e\u0301", 3), {}),
        (format_with_cell(2, 2, "FEMALE"), {}),
        (format_with_cell(2, 2, "female."), {}),
        (CLEAN_CSV.replace(",male", ",male.", 5), {}),
        (format_with_cell(2, 1, "\uff12\uff12"), {}),
        (format_with_cell(2, 1, "2.2e1"), {}),
        (format_csv([["", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]), {}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_formatting_variants_give_the_same_rows(load_table, content, options):
    expected, actual = load_table(CLEAN_CSV), load_table(content, **options)
    assert actual.spec.class_names == expected.spec.class_names
    assert actual.create_record().fingerprints == expected.create_record().fingerprints
    torch.testing.assert_close(get_all_rows(actual.train_rows), get_all_rows(expected.train_rows))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (format_csv([HEADER]), {}, "no rows of data"),
        (CLEAN_CSV.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN_CSV.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN_CSV, {"label": "vote"}, "no label column 'vote'.*id, age, sex"),
        (CLEAN_CSV, {"label": None}, "set `label`"),
        (CLEAN_CSV, {"label": 5}, "no label column 5"),
        (CLEAN_CSV, {"label": "income"}, "is not categorical"),
        (CLEAN_CSV, {"id": "party"}, "both the label and the id"),
        (CLEAN_CSV, {"classes": "rep,NEU"}, "the label démo, which is missing from classes"),
        (CLEAN_CSV.replace("sex", "Age"), {}, "2 columns named 'age'"),
        (format_with_cell(5, 4, ""), {}, "line 7 .*'party': the label is empty"),
        (format_with_cell(5, 4, "Rep"), {}, "'Rep' and 'rep'"),
        (format_with_cell(5, 4, "rep."), {}, "'rep' and 'rep.'"),
        (
            format_with_cell(5, 3, "about 5"),
            {},
            "line 7 .*'income': 'about 5' is not a plain number",
        ),
        (format_with_cell(5, 3, '"1,234"'), {}, "'1,234' is not a plain number"),
        (format_with_cell(5, 3, '"1,5"'), {}, "a consistent decimal mark"),
        (format_with_cell(5, 3, "inf"), {}, "line 7 .*too large"),
        (format_with_cell(5, 3, "1,234"), {}, "line 7 .* has 6 cells"),
        (format_with_cell(9, 2, '"male').replace("030,50,", '030,50,"'), {}, "not a CSV table"),
        ("x;party\n950;a\n1.200;b\n", {}, "1.200 .* thousands separator or a decimal"),
        ("x,party\n" + "1,1\n2,2\n3,NA\n" * 9, {}, "'NA' among numbers"),
        (format_with_cell(5, 4, "Rep"), {"classes": "NEU,démo,rep"}, "'Rep' and 'rep'"),
        ("400,404,kind\n" + "0.1,0.2,x\n0.3,0.4,y\n" * 15, {"label": -1}, "is a header"),
        (
            "x,party\n" + "".join(f"{i if i % 8 else 'unknown'},{i % 2}\n" for i in range(9000)),
            {},
            "'unknown' is not",
        ),
        (CLEAN_CSV + "040,60\n", {}, "line 42 .* has 2 cells"),
        (CLEAN_CSV + format_csv(ROWS) * 9 + "1,2,male,4,rep,6\n", {}, "line 402 .* has 6 cells"),
        (CLEAN_CSV + format_csv(ROWS) * 9 + "1,2,male,4\n", {}, "line 402 .* has 4 cells"),
        (
            format_csv([["0", "1", "2", "3"], *([r[1]] * 3 + ["1"] for r in ROWS)]),
            {"label": 3},
            "header",
        ),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_invalid_or_ambiguous_table_raises_descriptive_error(load_table, content, options, message):
    with pytest.raises(ValueError, match=message):
        load_table(content, **options)


@pytest.mark.parametrize(
    ("labels", "options", "class_names"),
    [
        (["10", "2", "1"], {}, ("1", "2", "10")),
        (["+1", "-1"], {}, ("-1", "+1")),
        (["+1", "-1"], {"classes": [1, -1]}, ("+1", "-1")),
        (["007", "1.50"], {}, ("1.50", "007")),
        (["a", "A", "None"], {}, ("A", "None", "a")),
        (["high", "low", "medium"], {"classes": "low, medium, high"}, ("low", "medium", "high")),
    ],
)
def test_labels_preserve_spelling_and_are_sorted(load_table, labels, options, class_names):
    rows = [[str(i), labels[i % len(labels)]] for i in range(30)]
    assert (
        load_table(format_csv([["x", "party"], *rows]), **options).spec.class_names == class_names
    )


def test_held_out_files_match_columns_by_name_with_training_types(load_table, tmp_path):
    selected_rows = torch.tensor([i for i, row in enumerate(ROWS) if row[4] != "NEU"])
    # Rotate the income column, so that no row duplicates a training row.
    held_out_rows = [
        [*ROWS[i][:3], ROWS[j][3], ROWS[i][4]]
        for i, j in zip(selected_rows, selected_rows.roll(1), strict=True)
    ]
    rows = [row[::-1] for row in [HEADER, *held_out_rows]]
    (tmp_path / "other.csv").write_text(format_csv(rows).upper(), encoding="utf-8")
    options = {"val_source": tmp_path / "other.csv", "test_source": tmp_path / "other.csv"}
    data = load_table(CLEAN_CSV + format_csv(ROWS), text_columns=["age"], **options)
    assert data.spec.input_shape == (1 + 40 + 2,)
    inputs, targets = data.train_rows[selected_rows]
    inputs[:, 0] = inputs[:, 0].roll(1)
    for split in data.val_rows, data.test_rows:
        torch.testing.assert_close(get_all_rows(split), (inputs, targets))
    with pytest.raises(ValueError, match="test_source` is the training source"):
        load_table(CLEAN_CSV, test_source=tmp_path / "table.csv")


@pytest.mark.parametrize("has_header", [True, False])
def test_kaggle_digit_table_is_read_as_images(load_table, has_header):
    images, labels = load_sample_digits("train", 60)
    rows = [[str(cell) for cell in (y, *x.ravel())] for x, y in zip(images, labels, strict=True)]
    names = ["label", *(f"pixel{i}" for i in range(784))]
    content = format_csv([row[::-1] for row in [names, *rows]]) if has_header else format_csv(rows)
    data = load_table(content, label=None if has_header else 0)
    assert data.spec.handwriting == "mnist"
    actual_images = torch.cat(
        [split.inputs for split in (data.train_rows, data.val_rows, data.test_rows)]
    )
    assert sorted(map(bytes, actual_images.numpy())) == sorted(map(bytes, images))


def test_trailing_separator_and_single_table_directory_are_accepted(load_table, tmp_path):
    expected = load_table(CLEAN_CSV + format_csv(ROWS) * 9).create_record().fingerprints
    assert (
        load_table((CLEAN_CSV + format_csv(ROWS) * 9)[:-1] + ",\n").create_record().fingerprints
        == expected
    )
    assert (
        ClassificationDataModule(tmp_path, label="party").create_record().fingerprints == expected
    )


def test_mutated_table_is_rejected_or_preserves_rows_and_values(load_table):
    generator, accepted_count, case_count = random.Random(0), 0, 400
    for _ in range(case_count):
        characters = list(CLEAN_CSV)
        for _ in range(generator.randrange(1, 4)):
            start = generator.randrange(generator.choice([30, len(characters)]))
            characters[start : start + generator.randrange(3)] = generator.choice(
                [*',;"\n.-x \0é', ""]
            )
        content = "".join(characters)
        try:
            data = load_table(content)
        except ValueError as error:
            assert "table.csv" in str(error)
            continue
        accepted_count += 1
        header, *rows = [row for row in csv.reader(content.splitlines()) if len(row) >= 5]
        assert len(data.train_rows) + len(data.val_rows) + len(data.test_rows) == len(rows)
        assert get_all_rows(data.train_rows)[0].isfinite().all()
        labels = [data.spec.class_names[target] for target in data.train_rows.targets]
        assert labels == [rows[index][4].strip() for index in data.train_rows.indices]
        if header[1] == "age":
            expected_ages = pd.to_numeric([row[1].strip() for row in rows], errors="coerce")
            np.testing.assert_equal(data.train_rows.encoder.table.numbers["age"], expected_ages)
    assert 0.2 * case_count < accepted_count < 0.8 * case_count


def format_amounts(cells, separator, other_cell="1"):
    rows = [[cell, other_cell, "ab"[index % 2]] for index, cell in enumerate(cells)]
    return format_csv([["amount", "other", "party"], *rows], separator)


GROUPED_AMOUNTS = [f"{20 + 3 * index % 70}.400" for index in range(30)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            format_amounts(GROUPED_AMOUNTS, ";"),
            "line 2 .*'amount': the point in 20.400 may be a thousands",
        ),
        (format_amounts(["950", "n/a"] * 100 + ["2.000"], ";"), "line 202 .*2.000 may be"),
        (format_amounts(["950", "1.200"] * 15, "\t"), "line 3 .*as 1200 or as 1.2000"),
    ],
    ids=["all_cells", "late_cell", "tabs"],
)
def test_ambiguous_thousands_point_is_rejected_in_training(load_table, content, message):
    with pytest.raises(ValueError, match=message):
        load_table(content)


@pytest.mark.parametrize(
    "content",
    [
        format_amounts(GROUPED_AMOUNTS, ";", other_cell="0.5"),
        format_amounts([*GROUPED_AMOUNTS * 5, "0.125"], ";"),
        format_amounts(GROUPED_AMOUNTS, ","),
    ],
    ids=["decimal_in_other_column", "late_decimal", "commas"],
)
def test_point_is_decimal_mark_when_file_disambiguates_it(load_table, content):
    assert load_table(content).train_rows.encoder.table.numbers["amount"][0] == 20.4


@pytest.mark.parametrize(("separator", "other_cell"), [(";", "1"), (";", "0.5"), ("\t", "1")])
def test_grouped_thousands_are_compared_with_the_trained_magnitude(
    load_table, tmp_path, separator, other_cell
):
    test_path = tmp_path / "test.csv"
    test_path.write_text(format_amounts(["93.400", "21.100"], separator, other_cell))
    with pytest.raises(
        ValueError, match=r"line 2 of .*test.csv, column 'amount': the point in 93.400 may"
    ):
        load_table(
            format_amounts([c.replace(".", "") for c in GROUPED_AMOUNTS], ","),
            test_source=test_path,
        )
    data = load_table(format_amounts(GROUPED_AMOUNTS, ","), test_source=test_path)
    assert data.test_rows.encoder.table.numbers["amount"].tolist() == [93.4, 21.1]


@pytest.mark.parametrize(
    ("training_group", "test_group"),
    [
        ("{}", "{}.0"),
        ("{}", "{:03}"),
        ("P{}", "p{}"),
        ("P{}", "P{}."),
        ("2020-01-{:02}", "2020/1/{} 00:00"),
    ],
)
def test_groups_match_across_spellings(load_table, tmp_path, training_group, test_group):
    def format_rows(template, offset):
        return [[str(offset + i * i), template.format(1 + i % 10), "ab"[i % 2]] for i in range(40)]

    header = ["x", "patient", "party"]
    training_rows, test_rows = format_rows(training_group, 0.5), format_rows(test_group, 0.25)
    (tmp_path / "test.csv").write_text(format_csv([header, *test_rows]))
    with pytest.raises(ValueError, match=r"shares \d+ groups with the training rows"):
        load_table(
            format_csv([header, *training_rows]), group="patient", test_source=tmp_path / "test.csv"
        )
    assert (
        "(10 groups)"
        in load_table(format_csv([header, *training_rows, *test_rows]), group=1).describe()
    )


def format_sorted_table(name, values):
    rows = [[str(value), str(i % 7), "ab"[i >= 50]] for i, value in enumerate(values)]
    return format_csv([[name, "weekday", "party"], *rows])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", range(20, 120)),
        ("temperature", range(100)),
        ("heat_index", range(20, 120)),
        ("position", range(5000, 6000, 10)),
        ("position", range(1, 101)),
        ("rank", range(100, 0, -1)),
    ],
)
def test_sorted_column_that_may_be_index_or_measurement_is_rejected(load_table, name, values):
    content = format_sorted_table(name, values)
    with pytest.raises(ValueError, match=f"'{name}' .*`ignore` .*`number_columns`"):
        load_table(content)
    assert list(load_table(content, ignore=name).spec.preprocessor.numbers) == ["weekday"]
    assert list(load_table(content, number_columns=name).spec.preprocessor.numbers) == [
        name,
        "weekday",
    ]


@pytest.mark.parametrize(
    "name", ["", "index", "Nr", "row", "Row number", "S.No", "n", "level_0", "_c0", "OBJECTID"]
)
@pytest.mark.parametrize("start", [0, 1])
def test_named_index_of_sorted_table_is_dropped_by_default(load_table, name, start):
    data = load_table(format_sorted_table(name, range(start, start + 100)))
    assert list(data.spec.preprocessor.numbers) == ["weekday"]


@pytest.mark.parametrize(
    "total_row", ["Total,,,780020,", ",1580,,780020,Total", "Summe,1580,,780020,"]
)
def test_total_row_is_rejected(load_table, total_row):
    with pytest.raises(ValueError, match=r"line 42 .*a total of the rows above"):
        load_table(f"{CLEAN_CSV}{total_row}\n")


def test_sorted_measurement_with_one_small_value_is_not_an_index(load_table):
    assert "age" in load_table(format_with_cell(31, 1, "1")).spec.preprocessor.numbers


def test_class_named_total_is_not_a_total_row(load_table):
    assert "total" in load_table(format_with_cell(39, 4, "total")).spec.class_names
