"""The losses as an ``nn.Module``."""

from collections.abc import Callable

from torch import Tensor, nn

from occ_lightning.codes import Codebook
from occ_lightning.ops import Options, checks, evaluate
from occ_lightning.ops.options import LOSSES, Activation, Decoder, Loss, Reduction
from occ_lightning.validation import validate_choice


class CodeLoss(nn.Module):
    """A loss for any codebook. With no arguments, it is equivalent to ``nn.CrossEntropyLoss()``.

    Call it with outputs of shape (rows, outputs, ...) and targets of shape (rows, ...).

    Args:
        codebook: The codeword of each class. None means one-hot.
        loss: ``"ce"``, ``"mse"`` or ``"target_mse"``.
        activation: ``"softmax"`` over the class scores, or ``"sigmoid"`` on each output.
        weight: A weight for each class, (classes,).
        ignore_index: Rows whose target equals this value are ignored.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.

    Example:
        >>> import torch
        >>> criterion = CodeLoss(Codebook.constant_weight(10), loss="mse")
        >>> criterion(torch.zeros(2, 5), torch.tensor([3, 7]))
        tensor(0.9000)
    """

    weight: Tensor | None
    # Set by a model during training, to exclude classes without training rows from the softmax.
    select_classes: Callable[..., tuple[Tensor, Tensor | None, Codebook]] | None = None

    def __init__(
        self,
        codebook: Codebook | None = None,
        *,
        loss: Loss = "ce",
        activation: Activation = "softmax",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.codebook = codebook
        self.loss = validate_choice("loss", loss, LOSSES)
        self.activation = activation
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.register_buffer("weight", weight)
        checks.check_codebook(codebook)
        checks.check_options(self.get_options())

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.select_classes is not None:
            return evaluate(
                input, *self.select_classes(target, self.weight), self.get_options()
            ).loss
        return evaluate(input, target, self.weight, self.codebook, self.get_options()).loss

    def with_totals(
        self, input: Tensor, target: Tensor, decoder: Decoder = "likelihood"
    ) -> tuple[Tensor, Tensor]:
        """Compute the loss and the metric totals in one kernel call.

        Args:
            input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
            target: The class indices, (rows, d1, ...).
            decoder: The rule that maps outputs to a class, for the error rate.

        Returns:
            The loss, and the totals to pass to a metric's ``add``.

        Example:
            >>> import torch
            >>> from occ_lightning.metrics import CodewordAccuracy
            >>> loss, totals = CodeLoss().with_totals(torch.eye(2), torch.tensor([0, 0]))
            >>> float(CodewordAccuracy().add(totals))
            0.5
        """
        results = evaluate(
            input, target, self.weight, self.codebook, self.get_options(decoder, totals=True)
        )
        return results.loss, results.totals

    def extra_repr(self) -> str:
        return f"{self.codebook or 'one_hot'}, loss={self.loss!r}, activation={self.activation!r}"

    def get_options(self, decoder: Decoder = "likelihood", totals: bool = False) -> Options:
        """Return this module's settings as the `options` argument of `evaluate`."""
        return Options(
            self.loss,
            self.activation,
            self.reduction,
            self.ignore_index,
            self.label_smoothing,
            decoder,
            totals=totals,
        )
