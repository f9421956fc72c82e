"""The base class of the metrics, whose single state is filled by one kernel call."""

import hashlib
import math
from typing import Any, Literal, get_args

from torch import Tensor

from occ_lightning.codes import Codebook
from occ_lightning.metrics.sums import RunningSums
from occ_lightning.ops import Options, Total, checks, evaluate
from occ_lightning.tracing import is_eager_cpu_tensor
from occ_lightning.validation import validate_choice

InputType = Literal["logits", "probs"]
INPUT_TYPES = get_args(InputType)
_INVALID_PROBABILITIES_MESSAGE = (
    "`input_type` is 'probs', but a row of `preds` has a negative value or does not sum to 1; "
    "for logits, pass input_type='logits'"
)


class TotalsMetric(RunningSums):
    """A metric that is computed from the kernel's totals.

    Metrics with equal options have equal states, so a ``MetricCollection`` puts them in one compute
    group, and makes one kernel call for the group. The state's name includes a digest of the
    options, which excludes metrics with different options from the group even if their first
    batches give equal totals.
    """

    _total_index: Total

    def __init__(
        self,
        codebook: Codebook | None,
        input_type: str,
        ignore_index: int | None,
        options: Options,
        **kwargs: Any,
    ) -> None:
        # As in torchmetrics, `ignore_index=None` ignores no row.
        options = options._replace(ignore_index=-(2**63) if ignore_index is None else ignore_index)
        checks.check_codebook(codebook)
        checks.check_options(options)
        input_type = validate_choice("input_type", input_type, INPUT_TYPES)
        if input_type == "probs" and (options.count_bits or options.decoder != "likelihood"):
            feature = "BitErrorRate" if options.count_bits else f"decoder={options.decoder!r}"
            raise ValueError(
                f"`input_type` must be 'logits' for {feature}, which reads raw outputs, got 'probs'"
            )
        identity = repr((codebook and codebook.fingerprint, input_type, options))
        state_name = f"totals_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        super().__init__(len(Total), state_name, **kwargs)
        self.codebook = codebook
        self.input_type = input_type
        self._options = options._replace(totals=True, probabilities=input_type == "probs")

    def _compute_from_totals(self, totals: Tensor) -> Tensor:
        """Return the value of the metric for `totals`: by default, the mean of one total."""
        return totals[self._total_index] / totals[Total.ROWS]

    def update(self, preds: Tensor, target: Tensor | None) -> None:  # type: ignore[override]
        """Accumulate a batch. If ``target`` is None, ``preds`` holds precomputed totals."""
        super().update(preds if target is None else self.compute_batch_totals(preds, target))

    def add(self, totals: Tensor) -> Any:
        """Accumulate ``totals`` from ``CodeLoss.with_totals``, and return the batch's value."""
        if self._options.count_bits or self._options.top_k > 1:
            raise ValueError(
                "add() supports neither BitErrorRate nor `top_k` above 1, got "
                f"{type(self).__name__} with top_k={self._options.top_k}; use update()"
            )
        return self(totals, None)

    def compute(self) -> Any:
        totals = super().compute()
        if self.input_type == "probs" and totals[Total.ROWS].isnan():
            raise ValueError(_INVALID_PROBABILITIES_MESSAGE)
        return self._compute_from_totals(totals)

    def compute_batch_totals(self, preds: Tensor, target: Tensor) -> Tensor:
        """Return the totals of one batch, without updating the state."""
        if self.codebook is None and checks.count_classes(preds, None) == 1:
            raise ValueError(
                f"`preds` must have at least 2 columns, got shape {tuple(preds.shape)}; for binary "
                "classification with a single logit, pass Codebook.binary(2)"
            )
        if self.input_type == "logits":
            return evaluate(preds, target, None, self.codebook, self._options).totals  # type: ignore[no-any-return]
        column_count = checks.count_classes(preds, None)
        if self.codebook is not None and column_count != self.codebook.num_classes:
            raise ValueError(
                "`input_type` is 'probs', so `preds` must have a column for each of the "
                f"{self.codebook.num_classes} classes, got {column_count}"
            )
        totals: Tensor = evaluate(preds, target, None, None, self._options).totals
        # On other devices, reading `totals` would synchronize, so `compute` detects the NaN.
        if is_eager_cpu_tensor(totals) and math.isnan(totals[Total.ROWS]):
            raise ValueError(_INVALID_PROBABILITIES_MESSAGE)
        return totals
