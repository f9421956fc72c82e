"""Losses and decoders for any codebook, on the fused kernel.

``input`` holds a network's raw outputs, with shape (outputs,), (rows, outputs) or
(rows, outputs, d1, ...). A class's score is the sum of the outputs where its codeword is 1, and
the class probabilities ``p`` are the softmax of the scores. ``codebook=None`` means one-hot.
"""

import torch
from torch import Tensor

from occ_lightning.codes import Codebook
from occ_lightning.ops import Options, checks, evaluate, linear, ranking
from occ_lightning.ops.options import (
    FLOAT_DTYPES,
    LOSSES,
    Activation,
    Decoder,
    Layer,
    Loss,
    Reduction,
)
from occ_lightning.validation import create_choice_error

__all__ = [
    "cross_entropy",
    "decode",
    "linear_cross_entropy",
    "linear_logsumexp",
    "linear_loss_and_decode",
    "linear_target_rank",
    "linear_top_k",
    "log_probs",
    "loss_and_decode",
    "mse",
    "target_mse",
    "top_k",
]

_TORCH_OPTIONS_TYPE = getattr(torch.nn, "LinearCrossEntropyOptions", ())  # absent in torch 2.11


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    codebook: Codebook | None = None,
    activation: Activation = "softmax",
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the cross-entropy ``-log p[y]``, like ``torch.nn.functional.cross_entropy``.

    With ``activation="sigmoid"``, the loss is the binary cross-entropy against the target's
    codeword, summed over outputs.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        target: The class indices, (rows, d1, ...); or probabilities, (rows, classes, d1, ...).
        weight: A weight for each class, (classes,).
        codebook: The codeword of each class. None means one-hot.
        activation: ``"softmax"`` over the class scores, or ``"sigmoid"`` on each output.
        ignore_index: Rows whose target equals this value are ignored.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.

    Returns:
        The loss: a scalar, or shape (rows, d1, ...) with ``reduction="none"``.

    Example:
        >>> outputs = torch.tensor([[0.3, 0.3, 0.4]]).log()
        >>> cross_entropy(outputs, torch.tensor([2]))
        tensor(0.9163)
    """
    options = Options("ce", activation, reduction, ignore_index, label_smoothing)
    return evaluate(input, target, weight, codebook, options).loss


def mse(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    codebook: Codebook | None = None,
    activation: Activation = "softmax",
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the Brier score, ``sum((p - target) ** 2)`` over classes.

    With ``activation="sigmoid"``, the sum is over outputs, against the target's codeword.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        target: The class indices, (rows, d1, ...); or probabilities, (rows, classes, d1, ...).
        weight: A weight for each class, (classes,).
        codebook: The codeword of each class. None means one-hot.
        activation: ``"softmax"`` over the class scores, or ``"sigmoid"`` on each output.
        ignore_index: Rows whose target equals this value are ignored.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.

    Returns:
        The loss: a scalar, or shape (rows, d1, ...) with ``reduction="none"``.

    Example:
        >>> mse(torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2]))
        tensor(0.5400)
    """
    options = Options("mse", activation, reduction, ignore_index, label_smoothing)
    return evaluate(input, target, weight, codebook, options).loss


def target_mse(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    codebook: Codebook | None = None,
    activation: Activation = "softmax",
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the squared error of the target class's probability, ``(1 - p[y]) ** 2``.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        target: The class indices, (rows, d1, ...).
        weight: A weight for each class, (classes,).
        codebook: The codeword of each class. None means one-hot.
        activation: Must be ``"softmax"``.
        ignore_index: Rows whose target equals this value are ignored.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: Must be 0.

    Returns:
        The loss: a scalar, or shape (rows, d1, ...) with ``reduction="none"``.

    Example:
        >>> target_mse(torch.tensor([[0.3, 0.3, 0.4]]).log(), torch.tensor([2]))
        tensor(0.3600)
    """
    options = Options("target_mse", activation, reduction, ignore_index, label_smoothing)
    return evaluate(input, target, weight, codebook, options).loss


def loss_and_decode(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    loss: Loss = "ce",
    decoder: Decoder = "likelihood",
    codebook: Codebook | None = None,
    activation: Activation = "softmax",
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Compute a loss and the predicted class of each row, in one kernel call.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        target: The class indices, (rows, d1, ...); or probabilities, (rows, classes, d1, ...).
        weight: A weight for each class, (classes,).
        loss: ``"ce"``, ``"mse"`` or ``"target_mse"``.
        decoder: The rule that maps outputs to a class, as in :func:`decode`.
        codebook: The codeword of each class. None means one-hot.
        activation: ``"softmax"`` over the class scores, or ``"sigmoid"`` on each output.
        ignore_index: Rows whose target equals this value are ignored.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.

    Returns:
        The loss, and the int64 classes of shape (rows, d1, ...).

    Example:
        >>> outputs = torch.tensor([[2.0, -1.0], [1.0, 3.0]])
        >>> loss_and_decode(outputs, torch.tensor([2, 3]), codebook=Codebook.binary(4))
        (tensor(0.4010), tensor([2, 3]))
    """
    if loss is None:
        raise create_choice_error("loss", loss, LOSSES)
    options = Options(
        loss, activation, reduction, ignore_index, label_smoothing, decoder, decode=True
    )
    results = evaluate(input, target, weight, codebook, options)
    return results.loss, results.classes


def decode(
    input: Tensor, *, codebook: Codebook | None = None, decoder: Decoder = "likelihood"
) -> Tensor:
    """Return the predicted class of each row.

    Ties resolve to the lowest class index, and a row that contains NaN decodes to -1.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        codebook: The codeword of each class. None means one-hot.
        decoder: ``"likelihood"`` selects the most probable class. For outputs trained with a
            sigmoid, ``"euclidean"`` selects the codeword nearest to ``sigmoid(input)``, and
            ``"hamming"`` the codeword nearest to ``input > 0``.

    Returns:
        The int64 classes, of shape (rows, d1, ...).

    Example:
        >>> decode(torch.tensor([[2.0, 1.0, 1.0, 1.0]]), codebook=Codebook.binary(10))
        tensor([7])
    """
    options = Options(decoder=decoder, decode=True)
    return evaluate(input, None, None, codebook, options).classes


def log_probs(input: Tensor, *, codebook: Codebook | None = None) -> Tensor:
    """Return the log-probability of every class, for any codebook.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        codebook: The codeword of each class. None means one-hot.

    Returns:
        A tensor of shape (rows, classes, d1, ...).

    Example:
        >>> log_probs(torch.zeros(1, 2), codebook=Codebook.binary(4)).exp()
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """
    return ranking.compute_log_probs(input, codebook)


def top_k(input: Tensor, k: int, *, codebook: Codebook | None = None) -> tuple[Tensor, Tensor]:
    """Return the ``k`` most probable classes and their log-probabilities, like ``torch.topk``.

    Ties resolve to the lowest class index, as in :func:`decode`. A row that contains NaN returns
    NaN and class -1.

    Args:
        input: The raw outputs: (outputs,), (rows, outputs) or (rows, outputs, d1, ...).
        k: The number of classes to return for each row.
        codebook: The codeword of each class. None means one-hot.

    Returns:
        The log-probabilities and the classes in descending order, each of shape (rows, k, d1, ...).

    Example:
        >>> top_k(torch.tensor([[2.0, -1.0]]), 2, codebook=Codebook.binary(4))[1]
        tensor([[2, 3]])
    """
    return torch.return_types.topk(ranking.compute_top_k(input, k, codebook))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    z_loss_weight: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute ``cross_entropy(F.linear(input, linear_weight, linear_bias), target)``, fused.

    A drop-in replacement for ``torch.nn.functional.linear_cross_entropy``. It allocates no
    rows x classes tensor, unless ``target`` holds probabilities or ``linear_weight`` has more than
    two dimensions.

    Args:
        input: The features, (..., features).
        linear_weight: The output layer's weight, (classes, features); or for a K-dimensional loss
            (classes, d1, ..., features), which appends (d1, ...) to the other shapes.
        target: The class indices, (...); or probabilities, (..., classes).
        linear_bias: The output layer's bias, (classes,).
        weight: A weight for each class, (classes,).
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        ignore_index: Rows whose target equals this value are ignored. None means -100.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.
        options: None or a ``torch.nn.LinearCrossEntropyOptions``. It tunes torch's chunking, and
            has no effect here.
        softcap: If set, each score becomes ``softcap * tanh(score / softcap)``.
        z_loss_weight: Adds ``z_loss_weight * logsumexp(scores) ** 2`` to each row's loss. Class
            weights do not apply to this term, whose mean is over the rows that are not ignored.
        output_dtype: The dtype of the result. With float32, the loss of a 16-bit layer is never
            rounded to 16 bits. By default the dtype of ``input``, or float32 under autocast.

    Returns:
        The loss: a scalar, or shape (...) with ``reduction="none"``.

    Example:
        >>> linear_cross_entropy(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([0, 3]))
        tensor(1.3863)
    """
    if options is not None and not isinstance(options, _TORCH_OPTIONS_TYPE):
        raise TypeError(
            f"`options` must be None or a torch.nn.LinearCrossEntropyOptions, got {options!r}"
        )
    ignore_index = -100 if ignore_index is None else ignore_index
    if output_dtype is not None and output_dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"`output_dtype` must be None or a floating-point dtype, got {output_dtype}"
        )
    loss_options = Options(
        "ce",
        "softmax",
        reduction,
        ignore_index,
        label_smoothing,
        softcap=checks.validate_softcap(softcap),
        z_loss_weight=float(z_loss_weight),
    )
    layer = Layer(input, linear_weight, linear_bias)
    loss = linear.evaluate(
        layer, target, weight, loss_options, upcast=output_dtype is not None
    ).loss
    return loss if output_dtype is None else loss.to(output_dtype)


def linear_loss_and_decode(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    loss: Loss = "ce",
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Compute a softmax loss and the predicted classes, fused with the last Linear layer.

    Args:
        input: The features, (..., features).
        linear_weight: The output layer's weight, (classes, features).
        target: The class indices, (...); or probabilities, (..., classes).
        loss: ``"ce"``, ``"mse"`` or ``"target_mse"``.
        linear_bias: The output layer's bias, (classes,).
        weight: A weight for each class, (classes,).
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        ignore_index: Rows whose target equals this value are ignored.
        label_smoothing: The fraction of the target's probability that is distributed
            uniformly over all classes.

    Returns:
        The loss, and the int64 classes of shape (...).

    Example:
        >>> linear_loss_and_decode(torch.eye(2), torch.eye(2), torch.tensor([0, 0]), loss="mse")
        (tensor(0.6068), tensor([0, 1]))
    """
    if loss is None:
        raise create_choice_error("loss", loss, LOSSES)
    ignore_index = -100 if ignore_index is None else ignore_index
    options = Options(loss, "softmax", reduction, ignore_index, label_smoothing, decode=True)
    results = linear.evaluate(Layer(input, linear_weight, linear_bias), target, weight, options)
    return results.loss, results.classes


def linear_logsumexp(
    input: Tensor,
    linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    excluded_classes: Tensor | None = None,
) -> Tensor:
    """Compute ``F.linear(input, linear_weight, linear_bias).logsumexp(-1)``, fused.

    The result is differentiable. The forward and backward passes allocate no rows x classes tensor.

    Args:
        input: The features, (..., features).
        linear_weight: The output layer's weight, (classes, features).
        linear_bias: The output layer's bias, (classes,).
        softcap: If set, each score becomes ``softcap * tanh(score / softcap)``.
        excluded_classes: Each row's classes to leave out, as integers of shape (..., count).
            Negative entries are padding, and a repeated class counts once.

    Returns:
        A tensor of shape (...), in float32 or float64, since a loss subtracts a score from it. A
        row without any class gives -inf.

    Example:
        >>> excluded = torch.tensor([[0, -1]])
        >>> linear_logsumexp(torch.zeros(1, 3), torch.ones(4, 3), excluded_classes=excluded)
        tensor([1.0986])
    """
    layer = Layer(input, linear_weight, linear_bias)
    return linear.compute_logsumexp(layer, softcap, excluded_classes)


def linear_target_rank(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    excluded_classes: Tensor | None = None,
    ignore_index: int | None = -100,
) -> Tensor:
    """Return the rank of each target among a Linear layer's scores, with no rows x classes tensor.

    Of two equal scores, the lower class index ranks first. A NaN score ranks before the target,
    and a NaN target score ranks last.

    Args:
        input: The features, (..., features).
        linear_weight: The output layer's weight, (classes, features).
        target: The class indices, (...). A target is ranked even if it is in ``excluded_classes``.
        linear_bias: The output layer's bias, (classes,).
        excluded_classes: Each row's classes to leave out, as integers of shape (..., count).
            Negative entries are padding, and a repeated class counts once.
        ignore_index: Rows whose target equals this value get the rank 0. None means -100.

    Returns:
        The int64 ranks, of shape (...). The best class has the rank 1.

    Example:
        >>> linear_target_rank(torch.tensor([[1.0, 3.0, 2.0]]), torch.eye(3), torch.tensor([2]))
        tensor([2])
    """
    layer = Layer(input, linear_weight, linear_bias)
    ignore_index = -100 if ignore_index is None else ignore_index
    return linear.compute_target_ranks(layer, target, excluded_classes, ignore_index)


def linear_top_k(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    excluded_classes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the ``k`` most probable classes of a Linear layer, with no rows x classes tensor.

    Args:
        input: The features, (..., features).
        linear_weight: The output layer's weight, (classes, features).
        k: The number of classes to return for each row.
        linear_bias: The output layer's bias, (classes,).
        excluded_classes: Each row's classes to leave out, as integers of shape (..., count).
            Negative entries are padding, and a repeated class counts once.

    Returns:
        The log-probabilities and the classes in descending order, each of shape (..., k). With
        ``excluded_classes``, the softmax is over the other classes; and where fewer than ``k`` of
        those have a probability above 0, the remaining classes are -1.

    Example:
        >>> linear_top_k(torch.tensor([[1.0, 2.0]]), torch.eye(2), 1)[1]
        tensor([[1]])
    """
    layer = Layer(input, linear_weight, linear_bias)
    return torch.return_types.topk(linear.compute_top_k(layer, k, excluded_classes))
