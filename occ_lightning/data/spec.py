"""The description of a dataset that a model stores: input shape, classes and preprocessor."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import torch

from occ_lightning.names import format_list

MANY_CLASSES = 500
MAX_ORDINAL_CLASSES = 200  # with more classes, numeric labels are treated as identifiers
# The rules by which data is read and scaled. Version 2 is that of release 0.2.0 and earlier.
DATA_VERSION, LEGACY_DATA_VERSION = 3, 2
# bytes: uint8. binary: uint8 images of only 0 and 1. fractions: another dtype, from 0 to 1.
# float64: features whose variation float32 would erase. numbers: any other values.
ValueRange = Literal["bytes", "binary", "fractions", "numbers", "float64"]


@dataclass(frozen=True)
class TableColumns:
    """The training table's columns, against which the columns of other files are matched."""

    names: list[str]
    has_header: bool
    label: str | None
    id: str | None


@dataclass(frozen=True)
class ArrayPreprocessor:
    """Clips the outliers of an array, and leaves its other values unchanged.

    Attributes:
        values: The value range of the training inputs, if known.
        feature_names: The features' names, if they have any.
        clip: The lower and upper bound of each feature that had outliers, by feature index.
    """

    values: ValueRange | None = None
    feature_names: list[str] = field(default_factory=list)
    clip: dict[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class ImagePreprocessor:
    """Decodes and resizes images to the input shape.

    Attributes:
        values: The value range of the training inputs.
        handwriting: "mnist" or "emnist", to crop and center image files as in that dataset.
        pixel_range: The values that become 0 and 256, in files of more than 8 bits.
        columns: The columns of the table that held the training images, if any.
    """

    values: ValueRange | None = "bytes"
    handwriting: str | None = None
    pixel_range: tuple[float, float] | None = None
    columns: TableColumns | None = None


@dataclass(frozen=True)
class TablePreprocessor:
    """Encodes a table as scaled numbers, then missing-value flags, then one-hot categories.

    Attributes:
        columns: The training table's columns.
        numbers: Each numeric column's center and scale, and whether it has a missing-value flag.
        categories: Each text column's categories. "" stands for a missing value.
        compresses: Whether scaled numbers go through asinh, which compresses outliers.
        dropped: The reason why each other column is not a feature.
        durations: The `numbers` columns that hold timedeltas, which are read as seconds.
    """

    columns: TableColumns
    numbers: dict[str, tuple[float, float, bool]]
    categories: dict[str, list[str]]
    compresses: bool = True
    dropped: dict[str, str] = field(default_factory=dict)
    durations: list[str] = field(default_factory=list)

    @property
    def features(self) -> list[str]:
        return [*self.numbers, *self.categories]

    @property
    def width(self) -> int:
        flag_count = sum(has_flag for _, _, has_flag in self.numbers.values())
        return len(self.numbers) + flag_count + sum(map(len, self.categories.values()))


Preprocessor = ArrayPreprocessor | ImagePreprocessor | TablePreprocessor
_PREPROCESSOR_TYPES = {
    "array": ArrayPreprocessor,
    "image": ImagePreprocessor,
    "table": TablePreprocessor,
}
_FIELD_PARSERS: dict[str, Any] = {
    "columns": lambda fields: TableColumns(**fields),
    "clip": lambda bounds: {int(feature): tuple(pair) for feature, pair in bounds.items()},
    "numbers": lambda scalings: {name: tuple(scaling) for name, scaling in scalings.items()},
    "pixel_range": tuple,
}


@dataclass(frozen=True)
class DataSpec:
    """The metadata needed to build a network and encode new inputs without the dataset.

    Attributes:
        input_shape: One row's shape: (channels, height, width) or (features,).
        class_names: The labels, in class order.
        preprocessor: Converts a raw input to a row of that shape.
        is_ordered: Whether the class order is meaningful rather than alphabetical.
        unseen: The indices of the classes that have no training rows.
        has_many_classes: Whether the defaults are those for many classes.
        num_rows: The training source's row count, including held-out rows; 0 if unknown.
        for_pretrained: Whether the defaults are those for a pretrained backbone.
        data_version: The rules that the training data was read by, which later inputs follow too.
            See docs/checkpoints.md.
    """

    input_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    preprocessor: Preprocessor = field(default_factory=ArrayPreprocessor)
    is_ordered: bool = True
    unseen: tuple[int, ...] = ()
    has_many_classes: bool = False
    num_rows: int = 0
    for_pretrained: bool = False
    data_version: int = field(default=DATA_VERSION, compare=False)

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.input_shape))
        inputs = f"{shape} features" if len(self.input_shape) == 1 else f"{shape} inputs"
        return f"{inputs}, {len(self.class_names):,} classes ({format_list(self.class_names)})"

    def matches(self, other: DataSpec) -> bool:
        """Return whether `self` and `other` have equal `input_shape` and `class_names`."""
        return (self.input_shape, self.class_names) == (other.input_shape, other.class_names)

    @property
    def is_tabular(self) -> bool:
        """Whether tabular defaults apply: `input_shape` is 1-D and `has_many_classes` is false."""
        return len(self.input_shape) == 1 and not self.has_many_classes

    @property
    def has_ordinal_metrics(self) -> bool:
        """Whether distances between class indices are meaningful. False for handwriting."""
        has_few_classes = 2 < len(self.class_names) <= MAX_ORDINAL_CLASSES
        return self.is_ordered and has_few_classes and not self.handwriting

    @property
    def handwriting(self) -> str | None:
        return getattr(self.preprocessor, "handwriting", None)

    @property
    def value_range(self) -> ValueRange | None:
        return getattr(self.preprocessor, "values", None)

    @property
    def is_legacy(self) -> bool:
        return self.data_version <= LEGACY_DATA_VERSION

    @property
    def divides_bytes(self) -> bool:
        """Whether uint8 inputs are divided by 255. False for non-legacy features and 0/1 masks."""
        is_image = len(self.input_shape) > 1
        return self.value_range != "binary" and (is_image or self.is_legacy)

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the data loaders' floating-point inputs."""
        return torch.float64 if self.value_range == "float64" else torch.float32

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype in which the training inputs were hashed."""
        return torch.uint8 if self.value_range in ("bytes", "binary") else self.float_dtype

    @property
    def columns(self) -> TableColumns | None:
        """The training table's columns, or None if the data was not a table."""
        return getattr(self.preprocessor, "columns", None)

    def with_handwriting(self, handwriting: bool | None) -> DataSpec:
        if handwriting is None or handwriting == bool(self.handwriting):
            return self
        if not isinstance(self.preprocessor, ImagePreprocessor):
            raise ValueError(f"`handwriting` applies to images only, but the data has {self}")
        preprocessor = replace(self.preprocessor, handwriting="mnist" if handwriting else None)
        return replace(self, preprocessor=preprocessor)

    def with_data_version(self, data_version: int) -> DataSpec:
        preprocessor = self.preprocessor
        if data_version <= LEGACY_DATA_VERSION and not isinstance(preprocessor, TablePreprocessor):
            legacy_ranges: dict[Any, ValueRange] = {"binary": "bytes", "float64": "numbers"}
            values = legacy_ranges.get(preprocessor.values, preprocessor.values)
            preprocessor = replace(preprocessor, values=values)
        return replace(self, preprocessor=preprocessor, data_version=data_version)

    def to_dict(self) -> dict[str, Any]:
        type_names = {cls: name for name, cls in _PREPROCESSOR_TYPES.items()}
        preprocessor = {"kind": type_names[type(self.preprocessor)], **asdict(self.preprocessor)}
        return vars(self) | {"preprocessor": preprocessor}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> DataSpec:
        """Parse the result of `to_dict` after a JSON round trip. Other keys are ignored."""
        fields = {
            name: _FIELD_PARSERS[name](value) if value and name in _FIELD_PARSERS else value
            for name, value in stored["preprocessor"].items()
        }
        return cls(
            tuple(stored["input_shape"]),
            tuple(stored["class_names"]),
            _PREPROCESSOR_TYPES[fields.pop("kind")](**fields),
            stored["is_ordered"],
            tuple(stored.get("unseen", ())),
            stored.get("has_many_classes", False),
            stored.get("num_rows", 0),
            stored.get("for_pretrained", False),
            stored.get("data_version", LEGACY_DATA_VERSION),
        )
