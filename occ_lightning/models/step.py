"""Computes a batch's loss, predicted classes and metric sums from a network's outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from occ_lightning.codes import Codebook
from occ_lightning.head import CodeHead
from occ_lightning.loss import CodeLoss
from occ_lightning.ops import Options, Results, Total, evaluate
from occ_lightning.tracing import get_methods, is_customized

_LOSS_METHODS = get_methods(CodeLoss, "__call__", "forward")


class SeenClasses:
    """Restricts the training softmax to the classes that have training rows.

    Any other class would only ever be a negative example, so its score would be suppressed.
    """

    def __init__(self, codebook: Codebook, unseen: Sequence[int], device: torch.device) -> None:
        classes = np.delete(np.arange(codebook.num_classes), unseen)
        self._full_codebook = codebook
        self._codebook = Codebook(codebook.representation.unpack_bits()[classes])
        self._classes = torch.as_tensor(classes, device=device)
        self._indices = torch.full((codebook.num_classes,), -1, device=device)
        self._indices[self._classes] = torch.arange(len(classes), device=device)

    def select_classes(
        self, targets: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Codebook]:
        """Return `targets`, `weight` and the codebook, restricted to the seen classes."""
        weight = None if weight is None else weight[self._classes]
        return self._indices[targets], weight, self._codebook

    @contextmanager
    def restrict_criterion(self, criterion: nn.Module) -> Iterator[None]:
        """Apply `select_classes` inside `CodeLoss.forward`, after any hook or override has run."""
        losses = [
            module
            for module in criterion.modules()
            if isinstance(module, CodeLoss) and module.codebook == self._full_codebook
        ]
        for loss in losses:
            vars(loss)["select_classes"] = self.select_classes
        try:
            yield
        finally:
            for loss in losses:
                del vars(loss)["select_classes"]


def is_stock_criterion(criterion: nn.Module, codebook: Codebook) -> bool:
    """Return whether `criterion` is a `CodeLoss` of `codebook` with no hook or override."""
    return not is_customized(criterion, _LOSS_METHODS) and criterion.codebook == codebook


def evaluate_outputs(
    head: CodeHead,
    criterion: Any,
    outputs: Tensor,
    targets: Tensor,
    training: bool,
    seen_classes: SeenClasses | None,
) -> Results:
    """Run one kernel pass over `outputs`. A custom `criterion` is called in addition."""
    decoder = "likelihood" if head.decoder == "median" else head.decoder
    if is_stock_criterion(criterion, head.codebook):
        options = criterion.get_options(decoder, totals=True)._replace(decode=not training)
        selection = targets, criterion.weight, head.codebook
        if seen_classes:
            selection = seen_classes.select_classes(targets, criterion.weight)
        results = evaluate(outputs, *selection, options)
    else:
        options = Options(decoder=decoder, decode=True, totals=True)
        results = evaluate(outputs, targets, None, head.codebook, options)
        with seen_classes.restrict_criterion(criterion) if seen_classes else nullcontext():
            results = results._replace(loss=criterion(outputs, targets))
    if head.decoder == "median":
        results = results._replace(classes=head.decode(outputs.detach()))
        results.totals[Total.ERRORS] = ((results.classes != targets) & (targets >= 0)).sum()
    return results
