"""Collision resistance of row hashes."""

import numpy as np

from occ_lightning.data.hashing import hash_rows


def test_rows_that_differ_only_in_signs_have_different_hashes():
    signs = (np.arange(2**16)[:, None] >> np.arange(16) & 1) * 2 - 1
    assert len(set(hash_rows(signs.astype(np.float32)))) == 2**16
