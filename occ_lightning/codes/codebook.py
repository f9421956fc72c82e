"""The Codebook class."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from occ_lightning import names, tracing
from occ_lightning.codes import validation
from occ_lightning.codes.packed import PackedCode
from occ_lightning.codes.registry import CODES, CodeName
from occ_lightning.codes.representations import (
    OneHot,
    Representation,
    Trellis,
    create_representation,
)
from occ_lightning.validation import validate_choice, validate_seed

OptionalNames = Iterable[object] | None
_CPU, _PINNED = torch.device("cpu"), "pinned"


class Codebook:
    """An immutable, device-independent mapping from each class to a binary codeword.

    Args:
        matrix: A (classes, outputs) array of 0s and 1s with distinct rows.
        class_names: A unique name for each class, in row order.
        output_names: A unique name for each output, in column order.

    Example:
        >>> codebook = Codebook.constant_weight(10)
        >>> codebook.num_outputs, codebook.min_distance
        (5, 2)
        >>> codebook.matrix[3]
        tensor([0., 1., 0., 0., 1.])
    """

    name: str
    num_classes: int
    num_outputs: int
    class_names: tuple[str, ...] | None
    output_names: tuple[str, ...] | None
    representation: Representation
    packed: PackedCode | None  # the kernel format; None for one-hot
    # One dict per format, because torch.compile snapshots a dict when it first reads it.
    _copies: dict[str, dict[torch.device | str, Any]]

    def __init__(
        self, matrix: Any, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> None:
        bits = validation.validate_bit_matrix(matrix)
        self._initialize_fields("custom", create_representation(bits), class_names, output_names)
        validation.validate_distinct_rows(bits, self.class_names)

    @classmethod
    def named(
        cls,
        name: CodeName,
        num_classes: int,
        class_names: OptionalNames = None,
        output_names: OptionalNames = None,
        *,
        num_outputs: int | None = None,
        seed: int = 0,
    ) -> Codebook:
        """Create a standard code by name.

        Args:
            name: `one_hot`, `binary`, `constant_weight`, `ordinal`, `hadamard` or `max_distance`.
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.
            num_outputs: The codeword length of `max_distance`. The other codes have a fixed length.
            seed: The random seed of the search.

        Returns:
            The codebook.

        Example:
            >>> Codebook.named("binary", 10)
            Codebook(binary, 10 classes, 4 outputs)
        """
        code_name = validate_choice("codebook", name, CODES)
        code = CODES[code_name]
        num_classes = validation.validate_class_count(num_classes, code.max_classes, code_name)
        if code.has_free_length:
            length = validation.validate_code_length(num_outputs, num_classes)
            representation = code.factory(num_classes, length, validate_seed(seed))
        else:
            representation = code.factory(num_classes)
        codebook = cls.__new__(cls)
        codebook._initialize_fields(code_name, representation, class_names, output_names)
        codebook.validate_num_outputs(num_outputs)
        return codebook

    @classmethod
    def one_hot(
        cls, num_classes: int, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> Codebook:
        """Create the one-hot code, which has one output per class.

        Args:
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.

        Returns:
            The codebook.

        Example:
            >>> Codebook.one_hot(3).matrix.int().tolist()
            [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        """
        return cls.named("one_hot", num_classes, class_names, output_names)

    @classmethod
    def binary(
        cls, num_classes: int, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> Codebook:
        """Create the shortest code: each class index in base 2, most significant bit first.

        Args:
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.

        Returns:
            The codebook.

        Example:
            >>> Codebook.binary(3).matrix.int().tolist()
            [[0, 0], [0, 1], [1, 0]]
        """
        return cls.named("binary", num_classes, class_names, output_names)

    @classmethod
    def constant_weight(
        cls, num_classes: int, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> Codebook:
        """Create the code of the smallest k-bit numbers with k // 2 ones, with k minimal.

        Args:
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.

        Returns:
            The codebook.

        Example:
            >>> Codebook.constant_weight(3).matrix.int().tolist()
            [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
        """
        return cls.named("constant_weight", num_classes, class_names, output_names)

    @classmethod
    def ordinal(
        cls, num_classes: int, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> Codebook:
        """Create the code for ordered classes, in which class c has c ones followed by zeros.

        Args:
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.

        Returns:
            The codebook.

        Example:
            >>> Codebook.ordinal(3).matrix.int().tolist()
            [[0, 0], [1, 0], [1, 1]]
        """
        return cls.named("ordinal", num_classes, class_names, output_names)

    @classmethod
    def hadamard(
        cls, num_classes: int, class_names: OptionalNames = None, output_names: OptionalNames = None
    ) -> Codebook:
        """Create a code from a Hadamard matrix of order n, with all distances equal to n / 2.

        Args:
            num_classes: The number of classes.
            class_names: A unique name for each class.
            output_names: A unique name for each output.

        Returns:
            The codebook.

        Example:
            >>> Codebook.hadamard(10).min_distance
            6
        """
        return cls.named("hadamard", num_classes, class_names, output_names)

    @classmethod
    def max_distance(
        cls,
        num_classes: int,
        num_outputs: int,
        class_names: OptionalNames = None,
        output_names: OptionalNames = None,
        *,
        seed: int = 0,
    ) -> Codebook:
        """Create a code of length `num_outputs` with the largest minimum distance found.

        Args:
            num_classes: The number of classes.
            num_outputs: The codeword length.
            class_names: A unique name for each class.
            output_names: A unique name for each output.
            seed: The random seed of the search.

        Returns:
            The codebook.

        Example:
            >>> Codebook.max_distance(100, 15).min_distance
            6
        """
        return cls.named(
            "max_distance",
            num_classes,
            class_names,
            output_names,
            num_outputs=num_outputs,
            seed=seed,
        )

    @classmethod
    def from_features(
        cls, features: Any, num_outputs: int, class_names: OptionalNames = None, *, seed: int = 0
    ) -> Codebook:
        """Learn distinct binary codewords from class embeddings.

        Args:
            features: A (classes, dimensions) array. A DataFrame is aligned by its index.
            num_outputs: The codeword length, up to 1,024.
            class_names: A unique name for each class, in row order.
            seed: The random seed of the search.

        Returns:
            A codebook in which classes with similar embeddings have nearby codewords.

        Example:
            >>> Codebook.from_features(torch.randn(20, 6), 8)
            Codebook(learnt, 20 classes, 8 outputs)
        """
        from occ_lightning.codes.learning import learn_codewords

        labels = validation.validate_names(class_names, len(features), "`class_names`")
        features = validation.align_to_classes(features, labels, "features", is_square=False)
        points = validation.validate_real_matrix(features, "features")
        length = validation.validate_code_length(
            num_outputs, len(points), maximum=validation.MAX_OUTPUTS
        )
        bits = learn_codewords(
            torch.from_numpy(np.require(points, requirements=["C", "W"])),
            length,
            validate_seed(seed),
        )
        return cls(bits, labels).with_name("learnt")

    @classmethod
    def from_attributes(cls, table: Any) -> Codebook:
        """Create a code whose outputs are the attributes of the classes.

        A categorical column becomes one output per value, and a column of 0s and 1s becomes one
        output. A real-valued column raises `ValueError`.

        Args:
            table: A DataFrame indexed by class, or a CSV file whose first column names the classes.

        Returns:
            The codebook, with the table's class names.

        Example:
            >>> import pandas as pd
            >>> table = pd.DataFrame({"suit": ["club", "club", "heart"], "is_face": [0, 1, 0]})
            >>> Codebook.from_attributes(table).output_names
            ('suit=club', 'suit=heart', 'is_face')
        """
        from occ_lightning.codes import class_tables  # lazy: imports pandas

        if isinstance(table, str | os.PathLike):
            table = class_tables.read_attributes(Path(table).expanduser())
        elif hasattr(table, "iloc"):
            table = class_tables.convert_frame_to_table(table)
        else:
            raise TypeError(
                f"Expected `table` to be a DataFrame or a path, got {type(table).__name__}"
            )
        bits, class_names, output_names = class_tables.encode_attributes(table)
        validation.validate_names(class_names, len(bits), table.origin)
        validation.validate_distinct_rows(bits, class_names, f"attributes in {table.origin}")
        return cls(bits, class_names, output_names).with_name("attributes")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Codebook:
        """Read `path` with :meth:`from_attributes` or :meth:`from_csv`, based on its content."""
        from occ_lightning.codes.class_tables import contains_attributes, read_attributes

        is_attributes = contains_attributes(read_attributes(Path(path).expanduser()))
        return cls.from_attributes(path) if is_attributes else cls.from_csv(path)

    def assigned(self, similarity: Any, *, seed: int = 0) -> Codebook:
        """Permute the codewords so that similar classes have close codewords.

        Args:
            similarity: A (classes, classes) array with larger values for more similar classes,
                such as a confusion matrix. It may be asymmetric, and its diagonal is ignored. A
                DataFrame is aligned to the classes by its labels.
            seed: The random seed of the search.

        Returns:
            A new codebook.

        Example:
            >>> Codebook.binary(4).assigned(torch.rand(4, 4)).num_outputs
            2
        """
        from occ_lightning.codes.assignment import assign_codewords

        similarity = validation.align_to_classes(
            similarity, self.class_names, "similarity", is_square=True
        )
        scores = validation.validate_real_matrix(similarity, "similarity", ignore_diagonal=True)
        if scores.shape != (self.num_classes, self.num_classes):
            raise ValueError(
                "Expected `similarity` to have a row and a column for each of the "
                f"{self.num_classes} classes, got shape {scores.shape}"
            )
        if self.is_one_hot:  # all pairwise distances are equal
            return self
        order = assign_codewords(self.representation.unpack_bits(), scores, validate_seed(seed))
        return self._reorder_rows(order, self.class_names)

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str]) -> Codebook:
        """Read a CSV file with one row per class: the class name, then its bits.

        Args:
            path: The input file. An optional header row names the outputs.

        Returns:
            The codebook.

        Example:
            >>> Codebook.binary(2, ["cat", "dog"]).to_csv("pets.csv")
            >>> Codebook.from_csv("pets.csv").class_names
            ('cat', 'dog')
        """
        from occ_lightning.codes.class_tables import read_codewords  # lazy: imports pandas

        codewords = read_codewords(Path(path).expanduser())
        try:
            return cls(*codewords)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the CSV format of :meth:`from_csv`. Unnamed classes are numbered from 0.

        Args:
            path: The output file, which is overwritten if it exists.

        Example:
            >>> Codebook.binary(2, ["cat", "dog"]).to_csv("pets.csv")
        """
        from occ_lightning.codes.class_tables import write_codewords

        write_codewords(
            Path(path).expanduser(),
            self.representation.unpack_bits(),
            self.class_names,
            self.output_names,
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Codebook:
        """Restore a codebook from the result of :meth:`to_dict`.

        Args:
            stored: A result of :meth:`to_dict`.

        Returns:
            The codebook.

        Example:
            >>> Codebook.from_dict(Codebook.binary(5).to_dict()) == Codebook.binary(5)
            True
        """
        labels = stored["class_names"], stored["output_names"]
        if stored["matrix"] is None:
            codebook = cls.named(stored.get("family") or "one_hot", stored["num_classes"], *labels)
        else:
            codebook = cls(stored["matrix"], *labels)
        return codebook.with_name(str(stored["name"]))

    def to_dict(self) -> dict[str, Any]:
        """Serialize the codebook for a checkpoint.

        Returns:
            A dict that `torch.load(weights_only=True)` accepts.

        Example:
            >>> Codebook.binary(5).to_dict()["num_outputs"]
            3
        """
        family = self.representation.family
        return {
            "name": self.name,
            "num_classes": self.num_classes,
            "num_outputs": self.num_outputs,
            "family": None if self.is_one_hot else family,
            "matrix": None
            if family
            else torch.from_numpy(self.representation.unpack_bits()).byte(),
            "class_names": self.class_names and list(self.class_names),
            "output_names": self.output_names and list(self.output_names),
        }

    def for_classes(self, class_names: Sequence[str]) -> Codebook:
        """Reorder the rows to match the classes of a dataset.

        Args:
            class_names: The class names in the required row order.

        Returns:
            The reordered codebook, or this codebook if it has no class names.

        Example:
            >>> Codebook.binary(2, ["cat", "dog"]).for_classes(["dog", "cat"]).matrix.tolist()
            [[1.0], [0.0]]
        """
        if self.class_names in (None, tuple(class_names)):
            return self
        rows = names.match_class_names(class_names, self.class_names, "the data", "the codebook")
        return self._reorder_rows(np.array(rows), class_names)

    def validate_num_outputs(self, num_outputs: int | None) -> None:
        """Raise unless `num_outputs` is None or equals the codeword length."""
        if num_outputs not in (None, self.num_outputs):
            raise ValueError(
                f"`num_outputs` is {num_outputs}, but {self.name} has {self.num_outputs} outputs "
                f"for {self.num_classes} classes; omit it, or use max_distance or learnt"
            )

    @property
    def matrix(self) -> Tensor:
        """A new float32 (classes, outputs) tensor of the codewords."""
        if self.packed is None:
            return torch.eye(self.num_classes, dtype=torch.float32)
        return self.packed.unpack_bits().float()

    @property
    def is_one_hot(self) -> bool:
        """Whether the codewords form the identity matrix."""
        return isinstance(self.representation, OneHot)

    @property
    def has_trellis(self) -> bool:
        """Whether losses and decoders traverse a trellis instead of iterating over classes."""
        return isinstance(self.representation, Trellis)

    @cached_property
    def min_distance(self) -> int:
        """The minimum Hamming distance between two codewords."""
        return self.representation.compute_min_distance()

    @cached_property
    def packed_bits(self) -> Tensor:
        """The codewords as uint8, with eight outputs per byte. Empty for one-hot."""
        bits = np.zeros((0, 0), np.bool_) if self.is_one_hot else self.representation.unpack_bits()
        with tracing.disable_tracing():
            return torch.from_numpy(np.packbits(bits, axis=1))

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 digest of the codewords, excluding class and output names."""
        digest = hashlib.sha256(f"{self.num_classes}x{self.num_outputs}".encode())
        for field in self.packed or ():
            if isinstance(field, Tensor):
                digest.update(field.numpy().tobytes())
        return digest.hexdigest()

    def get_packed(self, device: torch.device, dense: bool = False) -> PackedCode | None:
        """Return `packed`, cached on `device`. With `dense`, expand a trellis to codewords."""
        dense = dense and self.has_trellis
        if self.packed is None or (device == _CPU and not dense):
            return self.packed
        return cast(PackedCode, self._get_device_copy(device, "dense" if dense else "packed"))

    def get_matrix(self, device: torch.device) -> Tensor:
        """Return `matrix`, cached on `device`. The tensor is shared, so do not modify it."""
        return cast(Tensor, self._get_device_copy(device, "matrix"))

    def get_packed_bits(self, device: torch.device) -> Tensor:
        return cast(Tensor, self._get_device_copy(device, "packed_bits"))

    def _get_device_copy(self, device: torch.device, format_name: str) -> Any:
        if self._cache_device_copy(device, format_name):
            return self._copies[format_name][device]
        # The CUDA graph repeats this copy on every replay, so the result cannot be cached.
        return self._copies[format_name][_PINNED].to(device, non_blocking=True)

    @tracing.assume_constant_result  # keeps the copy out of a compiled graph
    def _cache_device_copy(self, device: torch.device, format_name: str) -> bool:
        """Cache a copy on `device`, and return whether one is available.

        During CUDA graph capture, cache a pinned host copy instead and return False.
        """
        copies = self._copies[format_name]
        if device in copies:
            return True
        is_capturing = device.type == "cuda" and tracing.is_capturing_cuda_graph()
        if not (is_capturing and _PINNED in copies):
            with tracing.disable_tracing():
                if format_name == "dense":
                    source = PackedCode.from_bits(self.representation.unpack_bits())
                else:
                    source = getattr(self, format_name)
                key = _PINNED if is_capturing else device
                copies[key] = source.pin_memory() if is_capturing else source.to(device)
        return not is_capturing

    def _reorder_rows(self, rows: Any, class_names: OptionalNames) -> Codebook:
        bits = self.representation.unpack_bits()[rows]
        return Codebook(bits, class_names, self.output_names).with_name(self.name)

    def with_name(self, name: str) -> Codebook:
        """Return a shallow copy with a different `name`."""
        codebook = Codebook.__new__(Codebook)
        codebook.__dict__.update(self.__dict__, name=name)
        return codebook

    def _initialize_fields(
        self,
        name: str,
        code: Representation,
        class_names: OptionalNames,
        output_names: OptionalNames,
    ) -> None:
        self.__dict__.update(
            name=name,
            num_classes=code.num_classes,
            num_outputs=code.num_outputs,
            class_names=validation.validate_names(class_names, code.num_classes, "`class_names`"),
            output_names=validation.validate_names(
                output_names, code.num_outputs, "`output_names`"
            ),
            representation=code,
            packed=code.packed,
            _copies={"packed": {}, "dense": {}, "matrix": {}, "packed_bits": {}},
        )

    def _get_equality_key(self) -> tuple[object, ...]:
        return self.fingerprint, self.class_names, self.output_names

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Codebook) and self._get_equality_key() == other._get_equality_key()
        )

    def __hash__(self) -> int:
        return hash(self._get_equality_key())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Cannot set `{name}`: Codebook is immutable; create a new Codebook")

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook.from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: dict[int, object]) -> Codebook:
        return self

    def __repr__(self) -> str:
        return f"Codebook({self.name}, {self.num_classes} classes, {self.num_outputs} outputs)"
