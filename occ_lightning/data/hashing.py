"""64-bit row hashes. Checkpoints store them, so their definition must never change."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_CHUNK_WORD_COUNT = 1 << 16  # 512 KiB of uint64, which fits in the CPU cache
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(array: NDArray[Any]) -> Hashes:
    """Hash the bytes of each row of `array`."""
    row_bytes = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    padding = -row_bytes.shape[1] % 8
    word_count = (row_bytes.shape[1] + padding) // 8
    factors = _mix_bits(_mix_bits(np.arange(1, word_count + 1, dtype=np.uint64))) | np.uint64(1)
    hashes, chunk_size = np.empty(len(array), np.uint64), max(1, _CHUNK_WORD_COUNT // word_count)
    for start in range(0, len(array), chunk_size):
        chunk = row_bytes[start : start + chunk_size]
        words = (np.pad(chunk, ((0, 0), (0, padding))) if padding else chunk).view("<u8")
        hashes[start : start + chunk_size] = np.einsum("ij,j->i", _mix_bits(words), factors)
    return _mix_bits(hashes)


def hash_columns(columns: Iterable[NDArray[Any]], row_count: int) -> Hashes:
    """Hash each row across `columns`, whose dtypes must be 8 bytes wide."""
    hashes = np.ones(row_count, np.uint64)
    for column in columns:
        hashes ^= column.view(np.uint64)
        hashes = _mix_bits(hashes)
    return _mix_bits(hashes)


def hash_texts(texts: Sequence[str]) -> Hashes:
    encoded_texts = (text.encode(errors="surrogatepass") for text in texts)
    digests = (hashlib.blake2b(text, digest_size=8).digest() for text in encoded_texts)
    return np.frombuffer(b"".join(digests), "<u8")


def _mix_bits(words: Hashes) -> Hashes:
    """Apply a bijective xorshift-multiply mix.

    With multiplication alone, changes in two high bits, such as sign bits, could cancel.
    """
    mixed = words >> np.uint64(29)
    mixed ^= words
    mixed *= _ODD_MULTIPLIER
    mixed ^= mixed >> np.uint64(32)
    return mixed
