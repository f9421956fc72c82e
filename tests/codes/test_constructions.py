"""Tests of the standard code constructions and the distance bounds."""

import itertools
import math

import numpy as np
import pytest
import torch

from occ_lightning import Codebook
from occ_lightning.codes.constructions import algebraic, max_distance
from occ_lightning.codes.constructions.bounds import compute_distance_bound
from occ_lightning.codes.packed import compute_min_pairwise_distance

# The optimal distance at each length from the minimum, according to Brouwer's table of A(n, d).
BEST_DISTANCES = {
    10: [1, 2, 2, 3, 4, 4, 5, 6, 6, 6, 7, 8, 8],
    20: [1, 2, 2, 3, 4, 4, 5, 6, 6, 6, 7, 8],
    26: [1, 2, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8],
    100: [1, 2, 2, 2, 3, 4, 4, 5, 6, 6],
    256: [1, 2, 2, 2, 3, 4, 4, 5, 6],
}


def has_no_constant_output(codebook):
    return bool((codebook.matrix.amin(0) < codebook.matrix.amax(0)).all())


@pytest.mark.parametrize("class_count", [2, 3, 6, 7, 64, 65, 252, 253, 1000, 40_000])
def test_binary_and_constant_weight_use_smallest_codewords_in_order(class_count):
    binary, constant_weight = Codebook.binary(class_count), Codebook.constant_weight(class_count)
    length = constant_weight.num_outputs
    assert math.comb(length - 1, (length - 1) // 2) < class_count
    expected_numbers = (n for n in itertools.count() if n.bit_count() == length // 2)
    for codebook, numbers in (
        (binary, range(class_count)),
        (constant_weight, itertools.islice(expected_numbers, class_count)),
    ):
        bit_weights = 2.0 ** torch.arange(codebook.num_outputs).flip(0)
        assert (codebook.matrix @ bit_weights).tolist() == list(numbers)
        assert codebook.packed.column_ones.tolist() == codebook.matrix.sum(0).tolist()
        assert Codebook(codebook.matrix) == codebook


@pytest.mark.parametrize(
    ("class_count", "order"),
    [(2, 2), (3, 4), (10, 12), (17, 20), (26, 28), (36, 36), (50, 52), (89, 96), (100, 100)],
)
def test_hadamard_distances_equal_half_the_order(class_count, order):
    codebook = Codebook.hadamard(class_count)
    assert codebook.num_outputs == order - 1
    assert has_no_constant_output(codebook)
    assert torch.pdist(codebook.matrix, 1).unique().tolist() == [order // 2]


@pytest.mark.parametrize("class_count", BEST_DISTANCES)
def test_max_distance_is_optimal_and_within_one_of_the_bound(class_count):
    for length, best_distance in enumerate(
        BEST_DISTANCES[class_count], (class_count - 1).bit_length()
    ):
        codebook = Codebook.max_distance(class_count, length)
        assert (codebook.num_outputs, codebook.min_distance) == (length, best_distance)
        assert has_no_constant_output(codebook)
        assert best_distance <= compute_distance_bound(class_count, length) <= best_distance + 1


@pytest.mark.parametrize(
    ("class_count", "length", "distance"),
    [(2, 5, 5), (3, 7, 4), (10, 40, 22), (1623, 32, 12), (1623, 64, 28), (1000, 100, 42)],
)
def test_max_distance_reaches_known_distances_for_other_sizes(class_count, length, distance):
    codebook = Codebook.max_distance(class_count, length)
    assert codebook.min_distance >= distance
    assert has_no_constant_output(codebook)


@pytest.mark.parametrize("class_count", [2, 5, 30, 200])
def test_component_codes_have_declared_length_and_distance(class_count):
    for component in algebraic.iter_component_codes(class_count, 130):
        codewords = component.factory()
        assert len(codewords) >= class_count
        assert codewords.shape[1] == component.length
        assert compute_min_pairwise_distance(codewords[:300], lower_bound=0) >= component.distance


def test_max_distance_is_deterministic_for_a_seed():
    expected = Codebook.max_distance(10, 40, seed=1)
    max_distance.create_max_distance_code.cache_clear()
    assert Codebook.max_distance(10, 40, seed=1) == expected
    assert Codebook.max_distance(10, 40, seed=2) != expected


@pytest.mark.parametrize(
    ("create_codebook", "message"),
    [
        (lambda: Codebook.max_distance(5, 2), "5 classes require at least 3 outputs"),
        (lambda: Codebook.max_distance(5, 10**9), "at most .* 1,024 outputs"),
        (lambda: Codebook.max_distance(5, 4.5), "num_outputs`? .*an integer"),
        (
            lambda: Codebook.named("max_distance", 10),
            "at least 4 outputs, but `num_outputs` is None",
        ),
        (lambda: Codebook.named("binary", 10, num_outputs=5), "binary has 4 outputs"),
        (lambda: Codebook.hadamard(10**6), "at most 10,000 classes"),
        (lambda: Codebook.binary(4).assigned(np.eye(3)), "each of the 4 classes"),
        (lambda: Codebook.binary(2).assigned([[0, math.nan], [0, 0]]), "NaN .* class 0"),
        (lambda: Codebook.from_features(np.ones((4, 3)), 2), "the same features"),
        (lambda: Codebook.from_features(np.eye(5), 2), "at least 3 outputs"),
    ],
)
def test_invalid_construction_arguments_raise_descriptive_error(create_codebook, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_codebook()
