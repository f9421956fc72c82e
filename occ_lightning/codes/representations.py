"""The three storage formats of a codebook's codewords: one-hot, dense and trellis."""

import numpy as np

from occ_lightning import tracing
from occ_lightning.codes import trellis
from occ_lightning.codes.packed import Bits, PackedCode, compute_min_pairwise_distance
from occ_lightning.codes.validation import MAX_SQUARE_CLASSES, validate_class_count


class OneHot:
    """The identity code. No codewords are stored, because the outputs are the class scores."""

    packed = None
    family = "one_hot"  # the code name that determines the codewords and their order, if any

    def __init__(self, num_classes: int) -> None:
        self.num_classes = self.num_outputs = num_classes

    def unpack_bits(self) -> Bits:
        validate_class_count(self.num_classes, MAX_SQUARE_CLASSES, "a dense one_hot matrix")
        return np.eye(self.num_classes, dtype=np.bool_)

    def compute_min_distance(self) -> int:
        return 2


class Dense:
    """An explicit list of codewords.

    `distance_lower_bound` lets `compute_min_distance` stop at the first pair that reaches it.
    """

    family: str | None = None

    def __init__(self, packed: PackedCode, distance_lower_bound: int = 1) -> None:
        self.packed, self._distance_lower_bound = packed, distance_lower_bound
        self.num_classes, self.num_outputs = packed.num_classes, len(packed.column_ones)

    def unpack_bits(self) -> Bits:
        return self.packed.unpack_bits().numpy().view(np.bool_)

    def compute_min_distance(self) -> int:
        return compute_min_pairwise_distance(self.unpack_bits(), self._distance_lower_bound)


class Trellis(Dense):
    """A graph with one path per codeword, which the kernels traverse instead of the classes."""

    def __init__(self, packed: PackedCode, family: str) -> None:
        super().__init__(packed, distance_lower_bound=1 if family == "binary" else 2)
        self.family = family if packed.order is None else None

    def compute_min_distance(self) -> int:
        return self._distance_lower_bound  # the bound is exact for `binary` and `constant_weight`


Representation = OneHot | Dense


def create_representation(bits: Bits, distance_lower_bound: int = 1) -> Representation:
    """Return the representation of `bits`, which depends only on the codewords."""
    if bits.shape[0] == bits.shape[1] == bits.sum() and bits.diagonal().all():
        return OneHot(len(bits))
    # Tensors created in inference mode, as during validation, could not be used with autograd.
    with tracing.disable_tracing():
        match = trellis.find_matching_trellis(bits)
        return Trellis(*match) if match else Dense(PackedCode.from_bits(bits), distance_lower_bound)


def create_family_representation(family: str, num_classes: int) -> Representation:
    """Return the representation of the first `num_classes` codewords of a trellis family."""
    with tracing.disable_tracing():
        packed = trellis.build_trellis(family, num_classes)
        if trellis.is_faster_than_dense(packed):
            return Trellis(packed, family)
        return create_representation(Dense(packed).unpack_bits())
