"""The input transform inside a model: offsets, feature scaling and piecewise-linear bins."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from torch import Tensor, nn

from occ_lightning import tracing
from occ_lightning.data import DataSpec, EncodedDataset, TablePreprocessor
from occ_lightning.data.preprocessing.augmentation import to_float
from occ_lightning.data.preprocessing.scaling import compute_center_and_scale
from occ_lightning.data.preprocessing.tabular import scale_numbers

type Offsets = dict[int, tuple[float, float]]

_ROWS_PER_BIN, _MAX_BINS, _MAX_TOTAL_BINS, _MIN_BINS = 500, 48, 2048, 4
_MAX_UNBINNED_VALUES = 32  # a feature with at most this many distinct values is not binned
_BINNING_ROWS, _SCALING_ROWS = 16_384, 2048
_MAX_SCALE_RATIO = 10  # features whose scales are within this ratio are not standardized
_MIN_SCALE = 1e-3  # below this, batch norm's epsilon exceeds a feature's variance
_MAX_CENTER_TO_SCALE = 10  # batch norm's running mean cannot track a larger offset
_OFFSET_ROWS, _OFFSET_IMAGES, _OFFSET_PIXELS = 512, 32, 1 << 15
_MIN_BIN_WIDTH = 1e-4  # keeps a bin's slope finite in float16


@dataclass(frozen=True)
class InputEncoding:
    """Statistics of the training inputs that a model applies, in this order, to every batch.

    Attributes:
        offsets: The center and scale of each feature or channel that is far from 0, by index.
            Only the center is subtracted.
        scaling: Each feature's center and scale, if the mlp standardizes an array's features.
        bins: The edges of the mlp's piecewise-linear bins, by feature index.
    """

    offsets: Offsets = field(default_factory=dict)
    scaling: list[list[float]] = field(default_factory=list)
    bins: dict[int, list[float]] = field(default_factory=dict)
    # The offsets by device and dtype. A module's buffer would be rounded by a cast to float16.
    _centers: dict[Any, Tensor] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def bin_count(self) -> int:
        return sum(len(edges) - 1 for edges in self.bins.values())

    def to_dict(self) -> dict[str, Any]:
        return {"bins": self.bins, "scaling": self.scaling, "offsets": self.offsets}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> InputEncoding:
        return cls(
            {int(index): tuple(pair) for index, pair in stored.get("offsets", {}).items()},
            stored.get("scaling", []),
            {int(index): edges for index, edges in stored.get("bins", {}).items()},
        )

    def normalize_inputs(self, inputs: Tensor, spec: DataSpec, dtype: torch.dtype) -> Tensor:
        """Cast a batch to `dtype`, after dividing uint8 images by 255 and removing `offsets`."""
        if spec.divides_bytes:
            inputs = to_float(inputs)
        if self.offsets:
            cache = self._centers if tracing.is_plain_eager() else {}  # never cache a traced tensor
            if (key := (inputs.device, inputs.dtype, dtype, spec.float_dtype)) not in cache:
                if inputs.dtype == dtype and dtype.itemsize < 4:  # Lightning has cast the batch
                    _validate_precision(self.offsets, dtype)
                centers = [self.offsets.get(i, (0, 0))[0] for i in range(spec.input_shape[0])]
                cache[key] = torch.tensor(centers, dtype=spec.float_dtype, device=inputs.device)
            inputs = inputs.to(spec.float_dtype) - cache[key].view(-1, *[1] * (inputs.ndim - 2))
        return inputs.to(dtype)


class FeatureEncoder(nn.Module):
    """Applies the `scaling` of an `InputEncoding`, and appends one input for each of its `bins`.

    A bin's input rises from 0 to 1 as its feature crosses the bin, so that an mlp can learn the
    sharp thresholds that trees find (Gorishniy, Rubachev and Babenko, 2022).
    """

    def __init__(self, encoding: InputEncoding) -> None:
        super().__init__()
        bins = [(i, *bounds) for i, edges in encoding.bins.items() for bounds in pairwise(edges)]
        feature_indices, starts, ends = torch.tensor(bins, dtype=torch.float32).reshape(-1, 3).T
        slopes = 1 / (ends - starts).clamp(min=_MIN_BIN_WIDTH)
        # These buffers are not persistent, since `_extra_state` stores `encoding`.
        self.feature_indices = nn.Buffer(feature_indices.long(), persistent=False)
        self.starts = nn.Buffer(starts.clone(), persistent=False)
        self.slopes = nn.Buffer(slopes, persistent=False)
        self.scaling = nn.Buffer(torch.tensor(encoding.scaling), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.scaling):
            inputs = _standardize_features(inputs, self.scaling)
        if not len(self.feature_indices):
            return inputs
        columns = inputs.T.contiguous()  # `index_select` is much faster along the first dimension
        bins = columns.index_select(0, self.feature_indices).sub_(self.starts[:, None])
        return torch.cat([columns, bins.mul_(self.slopes[:, None]).clamp_(0, 1)]).T


def get_default_bin_count(dataset: EncodedDataset) -> int:
    max_per_feature = _MAX_TOTAL_BINS // max(_count_numeric_features(dataset.spec), 1)
    bin_count = min(len(dataset) // _ROWS_PER_BIN, _MAX_BINS, max_per_feature)
    return bin_count if bin_count >= _MIN_BINS else 0


def fit_offsets(dataset: EncodedDataset) -> Offsets:
    """Return the median and scale of each feature or channel with a large `|median| / scale`."""
    spec = dataset.spec
    is_image = len(spec.input_shape) > 1
    has_pixel_range = is_image and spec.value_range in ("bytes", "binary", "fractions")
    if has_pixel_range or spec.is_legacy or isinstance(spec.preprocessor, TablePreprocessor):
        return {}
    sample = _sample_inputs(dataset, _OFFSET_IMAGES if is_image else _OFFSET_ROWS)
    if is_image and sample.min() >= 0 and sample.max() <= 1:  # a Dataset has no `value_range`
        return {}
    columns = sample.transpose(0, 1).flatten(1).double().numpy()
    columns = columns[:, :: columns.shape[1] // _OFFSET_PIXELS + 1]
    centers, scales = _fit_scaling(columns).T
    # A constant feature is compared with the largest scale of the other features.
    centers = np.where(scales > 0, centers, columns[:, 0])
    scales = np.where(scales > 0, scales, scales.max() or 1)
    indices = np.flatnonzero(np.abs(centers) > _MAX_CENTER_TO_SCALE * scales).tolist()
    return {index: (float(centers[index]), float(scales[index])) for index in indices}


def fit_mlp_encoding(dataset: EncodedDataset, offsets: Offsets, num_bins: int) -> InputEncoding:
    """Fit the `scaling` and the `bins` to `dataset`, after removing `offsets`."""
    spec, encoding = dataset.spec, InputEncoding(offsets)
    is_array = not isinstance(spec.preprocessor, TablePreprocessor)
    may_scale = spec.is_tabular and spec.num_rows and is_array
    if spec.is_legacy:
        may_scale = may_scale and spec.value_range == "numbers"
    if not (num_bins or may_scale):
        return encoding
    inputs = _sample_inputs(dataset, _BINNING_ROWS if num_bins else _SCALING_ROWS)
    sample = encoding.normalize_inputs(inputs, spec, torch.float32)
    if may_scale:
        scaling = _fit_scaling(sample.numpy().T)
        scales = scaling[scaling[:, 1] > 0, 1]
        is_unbounded = spec.value_range == "numbers" or inputs.min() < 0 or inputs.max() > 1
        if len(scales) and (
            (is_unbounded and scales.max() > _MAX_SCALE_RATIO * scales.min())
            or (scales.max() < _MIN_SCALE and not spec.is_legacy)
        ):
            scaling[scaling[:, 1] == 0, 1] = scales.max()
            encoding = replace(encoding, scaling=scaling.tolist())
            sample = _standardize_features(sample, torch.tensor(encoding.scaling))
    all_edges = (_fit_bin_edges(column, num_bins) for column in sample.numpy().T if num_bins)
    return replace(encoding, bins={index: edges for index, edges in enumerate(all_edges) if edges})


def _standardize_features(inputs: Tensor, scaling: Tensor) -> Tensor:
    return scale_numbers(inputs, scaling[:, 0], scaling[:, 1], compresses=True).to(inputs.dtype)


def _validate_precision(offsets: Offsets, dtype: torch.dtype) -> None:
    limits = torch.finfo(dtype)
    for index, (center, scale) in offsets.items():
        if abs(center) > min(scale / limits.eps, limits.max):
            raise ValueError(
                f"{dtype} cannot represent feature or channel {index}, which is about {center:g} "
                f"+- {scale:g}; use float32 inputs, and set `precision` to 16-mixed or bf16-mixed"
            )


def _fit_scaling(columns: NDArray[Any]) -> NDArray[np.float64]:
    """Return the center and scale of each row of `columns`."""
    indices = np.arange(columns.shape[1])
    return np.array([compute_center_and_scale(column, indices, indices) for column in columns])


def _fit_bin_edges(column: NDArray[np.float32], num_bins: int) -> list[float]:
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= _MAX_UNBINNED_VALUES:
        return []
    # Clip the counts, so that a frequent value such as 0 occupies only one bin.
    ranks = counts.clip(max=max(len(column) // num_bins, 1)).cumsum()
    indices = np.searchsorted(ranks, np.linspace(0, ranks[-1], num_bins + 1))
    return [float(edge) for edge in np.unique(values[indices])]


def _sample_inputs(dataset: EncodedDataset, row_count: int) -> Tensor:
    """Return the numeric features, or the images, of a fixed random sample of `dataset`."""
    indices = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:row_count]
    feature_count = _count_numeric_features(dataset.spec)
    with isolate_rng(include_cuda=False):  # a Dataset's transforms may consume the global RNG
        return torch.cat([dataset[x][0][:, :feature_count].clone() for x in indices.split(1024)])


def _count_numeric_features(spec: DataSpec) -> int:
    table = spec.preprocessor
    return len(table.numbers) if isinstance(table, TablePreprocessor) else spec.input_shape[0]
