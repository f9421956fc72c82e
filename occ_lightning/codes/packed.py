"""The packed codebook format that the kernels read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bits = NDArray[np.bool_]  # (classes, outputs)


class PackedCode(NamedTuple):
    """Either bit-packed codewords (`words`) or a trellis (`nodes`). All tensors are int32."""

    column_ones: Tensor  # (outputs,): the number of codewords with a 1 in each output
    words: Tensor | None  # (classes, ceil(outputs / 32)): output j is bit j % 32 of word j // 32
    nodes: Tensor | None  # (nodes, 5): see trellis.py
    order: Tensor | None  # (2, classes): each class's rank on the trellis, and each rank's class
    num_classes: int

    @classmethod
    def from_bits(cls, bits: Bits) -> PackedCode:
        column_ones = torch.from_numpy(bits.sum(axis=0, dtype=np.int32))
        return cls(
            column_ones, torch.from_numpy(_pack_uint32(bits).view("<i4")), None, None, len(bits)
        )

    def unpack_bits(self) -> Tensor:
        """Return the codewords as a uint8 (classes, outputs) matrix of 0s and 1s."""
        num_outputs, device = self.column_ones.shape[0], self.column_ones.device
        if self.words is not None:
            shifts = torch.arange(32, dtype=torch.int32, device=device)
            return ((self.words[:, :, None] >> shifts).flatten(1)[:, :num_outputs] & 1).to(
                torch.uint8
            )
        assert self.nodes is not None
        successors, zero_counts = self.nodes[:, 1:3].flatten(), self.nodes[:, 4]
        ranks = torch.arange(self.num_classes, dtype=torch.int32, device=device)
        ranks = ranks if self.order is None else self.order[0]
        node_indices, columns = torch.full_like(ranks, self.nodes.shape[0] - 1), []
        for _ in range(num_outputs):
            zero_count = zero_counts.index_select(0, node_indices)
            columns.append(is_one := ranks >= zero_count)
            ranks = ranks - zero_count * is_one
            node_indices = successors.index_select(0, 2 * node_indices + is_one)
        return torch.stack(columns, 1).to(torch.uint8)

    def to(self, device: torch.device, non_blocking: bool = False) -> PackedCode:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> PackedCode:
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> PackedCode:
        fields: list[Any] = [
            function(field) if isinstance(field, Tensor) else field for field in self
        ]
        return PackedCode(*fields)


def _pack_uint32(bits: Bits) -> NDArray[np.uint32]:
    octets = np.packbits(bits, axis=1, bitorder="little")
    return np.ascontiguousarray(np.pad(octets, ((0, 0), (0, -octets.shape[1] % 4)))).view("<u4")


def compute_min_length(num_classes: int) -> int:
    """Return the number of bits required to distinguish `num_classes` classes."""
    return (num_classes - 1).bit_length()


def compute_min_pairwise_distance(bits: Bits, lower_bound: int = 1) -> int:
    """Return the minimum Hamming distance between rows, stopping early at `lower_bound`."""
    words = _pack_uint32(bits)
    parities = np.bitwise_count(words).sum(axis=1) % 2
    if (parities == parities[0]).all():  # codewords of equal parity have even distances
        lower_bound += lower_bound % 2
    distance: int = bits.shape[1]
    for row in range(1, len(words)):
        distance = min(distance, int(np.bitwise_count(words[:row] ^ words[row]).sum(axis=1).min()))
        if distance <= lower_bound:
            break
    return distance
