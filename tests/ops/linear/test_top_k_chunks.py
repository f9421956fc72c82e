"""The backward pass of `linear_top_k` fills its memory limit, since each chunk reads the weight."""

from unittest import mock

import pytest
from helpers.dense_layers import create_layer_case

from occ_lightning import functional
from occ_lightning.ops.linear import chunked


@pytest.mark.parametrize(("has_exclusions", "expected_chunk_count"), [(False, 1), (True, 6)])
def test_backward_chunk_count(monkeypatch, has_exclusions, expected_chunk_count):
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 13 * 1000 * 4)  # just over 12 rows of scores
    case = create_layer_case(0, (12, 4, 1000))
    excluded = case.excluded if has_exclusions else None
    log_probs, _ = functional.linear_top_k(case.input, case.weight, 3, excluded_classes=excluded)
    with mock.patch.object(
        chunked, "_accumulate_gradients", wraps=chunked._accumulate_gradients
    ) as spy:
        log_probs.sum().backward()
    assert spy.call_count == expected_chunk_count
