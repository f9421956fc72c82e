"""The metrics. Each is a mean over the non-ignored rows, or NaN if every row is ignored."""

import operator
from typing import Any, cast

from torch import Tensor
from torchmetrics import MetricCollection

from occ_lightning.codes import Codebook
from occ_lightning.metrics.base import InputType, TotalsMetric
from occ_lightning.ops import Options, Total
from occ_lightning.ops.options import Decoder


class _RowMeanMetric(TotalsMetric):
    higher_is_better = False

    def __init__(
        self,
        codebook: Codebook | None = None,
        input_type: InputType = "logits",
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        options = Options(count_bits=self._total_index is Total.BIT_ERROR_RATE)
        super().__init__(codebook, input_type, ignore_index, options, **kwargs)


class _DecoderMetric(TotalsMetric):
    def __init__(
        self,
        codebook: Codebook | None = None,
        input_type: InputType = "logits",
        ignore_index: int | None = -100,
        *,
        decoder: Decoder = "likelihood",
        top_k: int = 1,
        **kwargs: Any,
    ) -> None:
        options = Options(decoder=decoder, top_k=operator.index(top_k))
        super().__init__(codebook, input_type, ignore_index, options, **kwargs)


class CrossEntropy(_RowMeanMetric):
    """The mean of ``-log p[y]``, as a scalar.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> metric = CrossEntropy(input_type="probs")
        >>> round(float(metric(torch.tensor([[0.3, 0.3, 0.4]]), torch.tensor([2]))), 4)
        0.9163
    """

    _total_index = Total.CE


class SoftmaxMSE(_RowMeanMetric):
    """The Brier score, as a scalar: the mean of the squared errors summed over classes.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> logits, target = torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2])
        >>> round(float(SoftmaxMSE()(logits, target)), 4)
        0.54
    """

    plot_upper_bound = 2.0
    _total_index = Total.MSE


class TargetMSE(_RowMeanMetric):
    """The mean of ``(1 - p[y]) ** 2``, as a scalar.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> logits, target = torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2])
        >>> round(float(TargetMSE()(logits, target)), 4)
        0.36
    """

    plot_upper_bound = 1.0
    _total_index = Total.TARGET_MSE


class BitErrorRate(_RowMeanMetric):
    """The fraction of outputs whose sign disagrees with the target's codeword bit.

    It applies to networks trained with a sigmoid. A NaN output counts as an error.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> logits, target = torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2])
        >>> round(float(BitErrorRate()(logits, target)), 4)
        0.3333
    """

    plot_upper_bound = 1.0
    _total_index = Total.BIT_ERROR_RATE


class ClassificationError(_DecoderMetric):
    """The fraction of rows whose target is not among the decoder's ``top_k`` classes.

    A row that contains NaN counts as an error.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        decoder: The rule that maps outputs to a class, as in ``functional.decode``.
        top_k: A row is correct if its target is among the ``top_k`` highest-ranked classes.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> logits, target = torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2])
        >>> round(float(ClassificationError()(logits, target)), 4)
        0.0
    """

    higher_is_better = False
    plot_upper_bound = 1.0
    _total_index = Total.ERRORS


class CodewordAccuracy(_DecoderMetric):
    """The fraction of rows whose target is among the decoder's ``top_k`` classes.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        decoder: The rule that maps outputs to a class, as in ``functional.decode``.
        top_k: A row is correct if its target is among the ``top_k`` highest-ranked classes.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> logits, target = torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2])
        >>> round(float(CodewordAccuracy()(logits, target)), 4)
        1.0
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def _compute_from_totals(self, totals: Tensor) -> Tensor:
        return (totals[Total.ROWS] - totals[Total.ERRORS]) / totals[Total.ROWS]


class Measures(MetricCollection):
    """``ce``, ``mse``, ``error`` and ``accuracy`` from one kernel call, as a ``MetricCollection``.

    Args:
        codebook: The codeword of each class. None means one-hot.
        input_type: ``"logits"`` for raw outputs, (rows, outputs, ...); or ``"probs"`` for class
            probabilities, (rows, classes, ...). The targets are (rows, ...).
        ignore_index: Rows whose target equals this value are ignored.
        decoder: The rule that maps outputs to a class, as in ``functional.decode``.
        top_k: A row is correct if its target is among the ``top_k`` highest-ranked classes.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> import torch
        >>> sorted(Measures()(torch.eye(2), torch.tensor([0, 0])))
        ['accuracy', 'ce', 'error', 'mse']
    """

    def __init__(
        self,
        codebook: Codebook | None = None,
        input_type: InputType = "logits",
        ignore_index: int | None = -100,
        *,
        decoder: Decoder = "likelihood",
        top_k: int = 1,
        **kwargs: Any,
    ) -> None:
        shared_args = codebook, input_type, ignore_index
        decoder_kwargs: dict[str, Any] = {"decoder": decoder, "top_k": top_k, **kwargs}
        metrics: dict[str, Any] = {
            "ce": CrossEntropy(*shared_args, **kwargs),
            "mse": SoftmaxMSE(*shared_args, **kwargs),
            "error": ClassificationError(*shared_args, **decoder_kwargs),
            "accuracy": CodewordAccuracy(*shared_args, **decoder_kwargs),
        }
        super().__init__(metrics, compute_groups=False)

    def update(self, preds: Tensor, target: Tensor) -> None:  # type: ignore[override]
        super().update(self._compute_batch_totals(preds, target), None)

    def forward(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        return super().forward(self._compute_batch_totals(preds, target), None)

    def add(self, totals: Tensor) -> dict[str, Any]:
        """Accumulate ``totals`` from ``CodeLoss.with_totals``, and return the batch's values."""
        return {name: cast(TotalsMetric, metric).add(totals) for name, metric in self.items()}

    def _compute_batch_totals(self, preds: Tensor, target: Tensor) -> Tensor:
        return cast(TotalsMetric, self.get_submodule("error")).compute_batch_totals(preds, target)
