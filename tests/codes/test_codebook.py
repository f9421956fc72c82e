"""Tests of `Codebook` construction, validation and serialization."""

import io
import math
import pickle

import numpy as np
import pytest
import torch
from helpers.random_cases import create_random_codebook

from occ_lightning import Codebook


def format_codewords(codebook):
    return ["".join(str(int(bit)) for bit in row) for row in codebook.matrix]


def test_standard_codewords_for_ten_classes():
    assert torch.equal(Codebook.one_hot(10).matrix, torch.eye(10))
    assert format_codewords(Codebook.binary(10)) == [f"{c:04b}" for c in range(10)]
    weight_two_numbers = [3, 5, 6, 9, 10, 12, 17, 18, 20, 24]
    assert format_codewords(Codebook.constant_weight(10)) == [
        f"{n:05b}" for n in weight_two_numbers
    ]


@pytest.mark.parametrize(
    ("class_count", "binary_length", "constant_weight_length"),
    [(2, 1, 2), (3, 2, 3), (16, 4, 6), (17, 5, 6), (20, 5, 6), (21, 5, 7), (40_000, 16, 18)],
)
def test_standard_codes_have_expected_length_and_distance(
    class_count, binary_length, constant_weight_length
):
    codebooks = (
        Codebook.one_hot(class_count),
        Codebook.binary(class_count),
        Codebook.constant_weight(class_count),
    )
    assert [codebook.num_outputs for codebook in codebooks] == [
        class_count,
        binary_length,
        constant_weight_length,
    ]
    assert [codebook.min_distance for codebook in codebooks] == [2, 1, 2]
    assert (codebooks[2].matrix.sum(1) == constant_weight_length // 2).all()


@pytest.mark.parametrize("output_count", [6, 32, 75])
def test_custom_codebook_preserves_matrix_and_computes_distance(output_count):
    matrix = create_random_codebook(20, output_count).matrix
    codebook = Codebook(matrix.bool().numpy())
    assert torch.equal(codebook.matrix, matrix)
    assert codebook.min_distance == torch.pdist(matrix, 1).min()


@pytest.mark.parametrize(
    ("create_codebook", "message"),
    [
        (lambda: Codebook([[0, 1], [1, 0], [0, 1]]), "classes 0 and 2 have the same codeword"),
        (lambda: Codebook([[1], [1]], ["cat", "dog"]), "classes 'cat' and 'dog'"),
        (lambda: Codebook(np.zeros((5, 2))), "5 classes require at least 3 outputs"),
        (lambda: Codebook([[0, 1]]), "at least 2 classes"),
        (lambda: Codebook.binary(1), "at least 2 classes"),
        (lambda: Codebook.binary(2.5), "must be an integer"),
        (lambda: Codebook.binary(10**12), "at most 16,777,216 classes"),
        (lambda: Codebook([[1, -1], [0, 1]]), "got -1 for class 0, output 1"),
        (lambda: Codebook([[1, 0], [math.nan, 1]]), "got nan for class 1"),
        (lambda: Codebook([[1, 0], [1]]), "rows of equal length"),
        (lambda: Codebook([0, 1]), r"shape \(classes, outputs\)"),
        (lambda: Codebook.binary(3, ["a", "b"]), "`class_names` to have 3 names"),
        (lambda: Codebook.binary(3, output_names=["a", "a"]), "got 'a' 2 times"),
        (lambda: Codebook.named("gray", 3), "one_hot, binary, constant_weight"),
    ],
)
def test_invalid_arguments_raise_descriptive_error(create_codebook, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_codebook()


@pytest.mark.parametrize(
    "codebook",
    [
        Codebook.one_hot(np.int64(3), ["a", "b", "c"]),
        Codebook.constant_weight(10),
        Codebook.constant_weight(1000),
        Codebook(Codebook.binary(1000).matrix.flip(0)),
        Codebook.max_distance(10, 7),
        Codebook([[1, 1], [0, 1], [0, 0]], ["glad", "cross", "sad"], ["valence", "arousal"]),
    ],
    ids=repr,
)
def test_serialization_round_trip_preserves_codebook(codebook):
    file = io.BytesIO()
    torch.save(codebook.to_dict(), file)
    file.seek(0)
    loaded = Codebook.from_dict(torch.load(file, weights_only=True))
    for restored in loaded, pickle.loads(pickle.dumps(codebook)):
        assert (restored, restored.name, hash(restored)) == (
            codebook,
            codebook.name,
            hash(codebook),
        )
    assert codebook != Codebook.binary(codebook.num_classes)


def test_codebook_is_immutable():
    source = torch.tensor([[0.0, 1.0], [1.0, 1.0]])
    codebook = Codebook(source)
    source.zero_()
    codebook.matrix.zero_()
    assert format_codewords(codebook) == ["01", "11"]
    with pytest.raises(AttributeError, match="is immutable"):
        codebook.num_classes = 3
