"""Trellises for `binary` and `constant_weight`: graphs with one path per codeword.

Each code is the first `num_classes` codewords of a family, in ascending order. The valid suffixes
of a prefix depend only on the number of remaining ones and on whether the last codeword has that
prefix, so a million codewords share a few hundred nodes.

A node is a row of five integers, like `Node` in csrc/problem.h: its output index, its successor
for bit 0, its successor for bit 1, its suffix count, and the count of suffixes that start with 0.
"""

from collections.abc import Callable
from functools import cache
from itertools import count
from math import comb
from typing import NamedTuple

import numpy as np
import torch

from occ_lightning.codes.packed import Bits, PackedCode, compute_min_length

_REJECT_NODE, _ACCEPT_NODE = 0, 1
# Below this ratio, the kernel is faster iterating over the classes than over the nodes.
MIN_CLASSES_PER_NODE = 3


class Family(NamedTuple):
    """All codewords of `length` bits, or only those with Hamming weight `weight`."""

    length: int
    weight: int | None = None

    def count_codewords(self) -> int:
        if self.weight is None:
            return 1 << self.length
        return comb(self.length, self.weight) if self.weight >= 0 else 0

    def get_suffixes(self, first_bit: int) -> Family:
        return Family(self.length - 1, None if self.weight is None else self.weight - first_bit)


def _find_constant_weight_family(num_classes: int) -> Family:
    families = (Family(length, length // 2) for length in count(2))
    return next(family for family in families if family.count_codewords() >= num_classes)


FAMILIES: dict[str, Callable[[int], Family]] = {
    "binary": lambda num_classes: Family(compute_min_length(num_classes)),
    "constant_weight": _find_constant_weight_family,
}


def build_trellis(family_name: str, num_classes: int) -> PackedCode:
    root_family = FAMILIES[family_name](num_classes)
    nodes = [(0, _REJECT_NODE, _REJECT_NODE, 0, 0), (0, _REJECT_NODE, _REJECT_NODE, 1, 0)]

    @cache
    def add_node(family: Family, suffix_count: int) -> int:
        """Append the node for the first `suffix_count` codewords of `family`, in post-order."""
        if not suffix_count or not family.length:
            return _ACCEPT_NODE if suffix_count else _REJECT_NODE
        zero_count = min(suffix_count, family.get_suffixes(0).count_codewords())
        zero_node = add_node(family.get_suffixes(0), zero_count)
        one_node = add_node(family.get_suffixes(1), suffix_count - zero_count)
        output = root_family.length - family.length
        nodes.append((output, zero_node, one_node, suffix_count, zero_count))
        return len(nodes) - 1

    prefix_counts = [0] * add_node(root_family, num_classes) + [1]
    column_ones = np.zeros(root_family.length, np.int32)
    for index in range(len(nodes) - 1, _ACCEPT_NODE, -1):
        output, zero_node, one_node, suffix_count, zero_count = nodes[index]
        column_ones[output] += prefix_counts[index] * (suffix_count - zero_count)
        prefix_counts[zero_node] += prefix_counts[index]
        prefix_counts[one_node] += prefix_counts[index]
    node_table = torch.from_numpy(np.array(nodes, np.int32))
    return PackedCode(torch.from_numpy(column_ones), None, node_table, None, num_classes)


def is_faster_than_dense(code: PackedCode) -> bool:
    return code.nodes is not None and code.num_classes >= MIN_CLASSES_PER_NODE * len(code.nodes)


def find_matching_trellis(bits: Bits) -> tuple[PackedCode, str] | None:
    """Return the trellis and family name whose codewords are the rows of `bits`, in any order.

    Return None if no family matches, or if its trellis is slower than the dense representation.
    """
    num_classes, length = bits.shape
    for name, get_family in FAMILIES.items():
        if get_family(num_classes).length != length:
            continue
        code = build_trellis(name, num_classes)
        if not is_faster_than_dense(code):
            continue
        classes = np.lexsort(np.packbits(bits, axis=1).T[::-1])
        if np.array_equal(bits[classes], code.unpack_bits().numpy()):
            if (np.diff(classes) == 1).all():
                return code, name
            order = np.stack([classes.argsort(), classes]).astype(np.int32)
            return code._replace(order=torch.from_numpy(order)), name
    return None
