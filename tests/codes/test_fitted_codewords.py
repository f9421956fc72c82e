"""Tests of codewords that are assigned by similarity or learned from features."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from occ_lightning import Codebook


def compute_assignment_cost(matrix, similarity):
    return float((torch.cdist(matrix, matrix, 1).double().numpy() * similarity).sum())


def get_codeword_set(codebook):
    return set(map(tuple, codebook.matrix.tolist()))


@pytest.mark.parametrize("seed", range(4))
def test_small_assignment_is_optimal(seed):
    codebook = Codebook.constant_weight(6, list("abcdef"))
    similarity = np.random.default_rng(seed).poisson(3, (6, 6))  # asymmetric
    assigned = codebook.assigned(similarity)
    orders = map(list, itertools.permutations(range(6)))
    assert compute_assignment_cost(assigned.matrix, similarity) == min(
        compute_assignment_cost(codebook.matrix[order], similarity) for order in orders
    )
    assert get_codeword_set(assigned) == get_codeword_set(codebook)
    assert assigned.class_names == codebook.class_names


def test_dataframe_is_aligned_by_labels():
    class_names, generator = list("abcdefg"), np.random.default_rng(0)
    values = generator.random((7, 7))
    frame = pd.DataFrame(values, class_names, class_names)
    rows, columns = (list(generator.permutation(class_names)) for _ in range(2))
    codebook = Codebook.binary(7, class_names)
    assert codebook.assigned(frame.loc[rows, columns]) == codebook.assigned(values)
    assert codebook.assigned(values) != codebook
    assert codebook.assigned(pd.DataFrame(values)) == codebook.assigned(values)
    reversed_codebook = Codebook.binary(7, range(6, -1, -1))
    assert reversed_codebook.assigned(pd.DataFrame(values)) == reversed_codebook.assigned(
        values[::-1, ::-1]
    )
    expected = Codebook.from_features(values, 4, class_names)
    assert Codebook.from_features(frame.loc[rows], 4, class_names) == expected
    with pytest.raises(ValueError, match="Only in `similarity`: z"):
        codebook.assigned(frame.rename(index={"a": "z"}))


def test_class_names_accept_tensor_and_reject_set():
    assert Codebook.binary(2, torch.tensor([4, 7])).class_names == ("4", "7")
    with pytest.raises(TypeError, match="ordered sequence of names, got a set"):
        Codebook.binary(2, {"a", "b"})


def test_large_assignment_reduces_neighbor_distance_and_preserves_trellis():
    points = np.random.default_rng(0).normal(size=(400, 5))
    similarity = points @ points.T
    neighbors = np.linalg.norm(points[:, None] - points, axis=2).argsort(1)[:, 1]
    codebook = Codebook.binary(400)
    assigned = codebook.assigned(similarity)
    initial_distance, assigned_distance = (
        (code.matrix != code.matrix[neighbors]).sum(1).float().mean()
        for code in (codebook, assigned)
    )
    assert assigned_distance < 0.6 * initial_distance
    assert get_codeword_set(assigned) == get_codeword_set(codebook)
    assert assigned.packed.order is not None


@pytest.mark.parametrize(("class_count", "length"), [(64, 6), (50, 8), (50, 40), (2, 1)])
def test_learned_codewords_are_distinct_and_preserve_clusters(class_count, length):
    generator = np.random.default_rng(0)
    groups = np.arange(class_count) % 2
    features = generator.normal(size=(class_count, 12)) + 3 * groups[:, None]
    # Classes with equal features must still get distinct codewords.
    features[4:9] = features[4:5] if class_count > 9 else 0
    codebook = Codebook.from_features(features, length)
    assert codebook.num_outputs == length
    assert len(get_codeword_set(codebook)) == class_count
    distances = torch.cdist(codebook.matrix, codebook.matrix, 1).numpy()
    is_same_group = groups[:, None] == groups
    assert distances[is_same_group].mean() < 0.85 * distances[~is_same_group].mean()


@pytest.mark.parametrize("class_names", [None, ["=1+1", "'=x", "-1", 'a,"b"', "é", "007"]])
def test_csv_round_trip_escapes_formulas(tmp_path, class_names):
    codebook = Codebook.hadamard(6, class_names)
    codebook.to_csv(path := tmp_path / "code.csv")
    assert Codebook.from_csv(path) == Codebook(codebook.matrix, class_names or range(6))
    assert "\n=" not in path.read_text()
