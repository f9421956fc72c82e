"""Tests of codebooks created from class attributes."""

import io

import numpy as np
import pandas as pd
import pytest

from occ_lightning import Codebook

CLEAN_CSV = "item,colour,size,is_new\nmug,red,1,1\ncup,blue,2,0\njug,red,3,0\npot,,3,1\n"
EXPECTED_MATRIX = [[0, 1, 1, 0, 0, 1], [1, 0, 0, 1, 0, 0], [0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 1]]


@pytest.fixture
def read_codebook(tmp_path):
    def write_and_read(content):
        (tmp_path / "a.csv").write_text(content, encoding="utf-8")
        return Codebook.from_file(tmp_path / "a.csv")

    return write_and_read


def test_categories_are_one_hot_encoded_and_flags_use_one_output(read_codebook):
    codebook = read_codebook(CLEAN_CSV)
    assert codebook.matrix.tolist() == EXPECTED_MATRIX
    assert codebook.class_names == ("mug", "cup", "jug", "pot")
    assert codebook.output_names == (
        "colour=blue",
        "colour=red",
        "size=1",
        "size=2",
        "size=3",
        "is_new",
    )
    frame = pd.read_csv(io.StringIO(CLEAN_CSV), index_col=0)
    assert Codebook.from_attributes(frame) == codebook
    assert Codebook.from_attributes(frame.astype({"is_new": bool})) == codebook


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace("\n", ",\r\n"),
        "\ufeffOur range\n\n" + CLEAN_CSV,
        CLEAN_CSV.replace("jug,red", "jug, Red "),
        CLEAN_CSV.replace("jug,red", "jug,red."),
        CLEAN_CSV.replace("pot,,", "pot,n/a,"),
        CLEAN_CSV.replace("jug,red,3", "jug,red,3.0"),
        CLEAN_CSV.replace(",", ";").replace("jug;red;3", "jug;red;3,0"),
        CLEAN_CSV.replace("jug,red,3", "jug,red,\uff13"),
        CLEAN_CSV.replace(",1\n", ",TRUE\n"),
        CLEAN_CSV.partition("\n")[2],
    ],
)
def test_formatting_variants_give_the_same_matrix(read_codebook, content):
    assert read_codebook(content).matrix.tolist() == EXPECTED_MATRIX


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV + "can,red,3,0\n", "'jug' and 'can' have the same attributes"),
        (CLEAN_CSV + "mug,blue,3,0\n", "got 'mug' 2 times"),
        (CLEAN_CSV + "can,blue,3,\n", "line 6 .*'is_new': expected 0 or 1"),
        ("a,0,1\nb,2,1\n", "line 2 .*only 0s and 1s"),
    ],
)
def test_invalid_table_raises_descriptive_error(read_codebook, content, message):
    with pytest.raises(ValueError, match=message):
        read_codebook(content)


ITEMS = pd.DataFrame(
    [
        (f"c{a}{b}{c}", f"colour {a}", str(b + 1), str(c))
        for a in range(5)
        for b in range(5)
        for c in range(2)
    ],
    columns=["item", "colour", "size", "is_new"],
)
RANDOM_VALUES = np.random.default_rng(0).random((50, 12))


def replace_cell(column, value):
    return ITEMS.assign(**{column: ITEMS[column].mask(ITEMS.index == 3, value)})


def append_row(*cells):
    return pd.concat([ITEMS, pd.DataFrame([cells], columns=ITEMS.columns)])


def join_numbers(values):
    return ITEMS[["item"]].join(pd.DataFrame(values).add_prefix("p"))


@pytest.fixture(params=["csv", "dataframe"])
def read_frame(request, read_codebook):
    if request.param == "csv":
        return lambda frame: read_codebook(frame.to_csv(index=False))
    return lambda frame: Codebook.from_attributes(frame.set_index("item"))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (join_numbers(RANDOM_VALUES.round(2)), r"'p0': 0.64 is a real value"),
        (join_numbers((RANDOM_VALUES * 100).astype(int)), r"'p0' .* contains \d+ distinct numbers"),
        (join_numbers((RANDOM_VALUES * 11).astype(int)), "outputs for 50 classes"),
        (ITEMS.assign(position=range(50)), "'position' .* row number"),
        (ITEMS[:8].assign(position=range(8)), "'position' .* a different value for each class"),
        (ITEMS.assign(note="this is the item " + ITEMS["item"]), "'note' .* free text"),
        (replace_cell("is_new", "n/a"), "'is_new': expected 0 or 1.*'n/a'"),
        (replace_cell("is_new", "yes"), "'is_new': expected 0 or 1.*'yes'"),
        (replace_cell("is_new", "11"), "'is_new': expected 0 or 1.*'11'"),
        (replace_cell("size", "about 3"), "'size': 'about 3' is not a plain number"),
        (append_row("Total", "", "", "25"), "a total of the rows above"),
        (append_row("Summe", "", "150", "25"), "a total of the rows above"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_column_or_row_is_rejected(read_frame, frame, message):
    with pytest.raises(ValueError, match=message):
        read_frame(frame)


@pytest.mark.parametrize(
    "frame",
    [
        ITEMS.assign(Nr=range(1, 51)),
        replace_cell("colour", "colour 0."),
        replace_cell("size", "2."),
    ],
    ids=["row_number", "period_in_text", "period_in_number"],
)
def test_unambiguous_variant_adds_no_output(read_frame, frame):
    assert read_frame(frame) == read_frame(ITEMS)
    assert read_frame(frame).num_outputs == 11


def test_consecutive_integer_codes_and_categorical_dtype_are_categories():
    codes = pd.DataFrame([(a, b) for a in range(28) for b in range(3)], columns=["final", "vowel"])
    assert Codebook.from_attributes(codes).num_outputs == 31
    assert Codebook.from_attributes((codes * 1.5 + 2).astype("category")).num_outputs == 31


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("animal,a,b,c\ncat,1,0,0\ndog,1,1,0\nhen,0,1,1\nfox,0,0,1\nTotal,2,2,2\n", "a total"),
        ("animal,a,b\ncat,yes,no\ndog,yes,yes\nhen,no,?\nfox,no,no\n", "may be a missing value"),
    ],
)
def test_small_file_with_total_row_or_question_mark_is_rejected(read_codebook, content, message):
    with pytest.raises(ValueError, match=message):
        read_codebook(content)


def test_ranks_of_playing_cards_are_categories(read_codebook):
    ranks = ["A", *map(str, range(2, 11)), "J", "Q", "K"]
    rows = "".join(f"{rank}{suit},{rank},{suit}\n" for suit in "CDHS" for rank in ranks)
    assert read_codebook(f"card,rank,suit\n{rows}").num_outputs == 13 + 4


def test_integer_codes_with_a_few_gaps_are_categories():
    pairs = [(final, vowel) for final in range(28) if final % 9 != 3 for vowel in range(3)]
    codebook = Codebook.from_attributes(pd.DataFrame(pairs, columns=["final", "vowel"]))
    assert codebook.num_outputs == 25 + 3


def test_last_row_that_equals_one_sum_by_chance_is_a_class(read_codebook):
    rows = "hen,2,feathers\nman,2,skin\nsnake,0,scales\nkangaroo,2,fur\nant,6,\n"
    assert read_codebook(f"animal,legs,cover\n{rows}").num_classes == 5
