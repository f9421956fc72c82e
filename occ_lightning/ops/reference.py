"""The losses, decoders and totals in plain PyTorch.

This back end is the test oracle for the kernels. It also handles other devices, second derivatives,
`torch.func`, and installs without a compiler. Below, `outputs` has shape (rows, outputs), and
`matrix` holds the codewords, or is None for one-hot.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from occ_lightning.codes.packed import PackedCode
from occ_lightning.ops.options import (
    SUM_TOLERANCE,
    Options,
    Results,
    Total,
    get_widest_dtype,
    upcast_to_fp32,
)
from occ_lightning.ops.scores import compute_class_scores
from occ_lightning.tracing import disable_autocast, is_eager_cpu_tensor, is_exporting

_MAX_CHUNK_ELEMENTS = 2**24  # bounds the (rows, classes, outputs) tensors of the euclidean decoder


def evaluate(
    input: Tensor,  # (rows, outputs) or (outer, outputs, inner)
    target: Tensor | None,  # int64 class indices, or probabilities with the classes in dimension 1
    weight: Tensor | None,  # (classes,)
    code: PackedCode | Tensor | None,  # a Tensor is the codeword matrix
    options: Options,
    loss_dtype: torch.dtype,
) -> Results:
    row_shape = (input.shape[0], *input.shape[2:])
    with disable_autocast(input.device):
        outputs = upcast_to_fp32(_flatten_rows(input))
        matrix = code.unpack_bits() if isinstance(code, PackedCode) else code
        matrix = None if matrix is None else matrix.to(outputs.dtype)
        loss = classes = totals = None
        if options.decode:
            classes = _decode_rows(outputs.detach(), matrix, options.decoder).reshape(row_shape)
        if target is None:
            return Results(classes=classes)
        if target.is_floating_point():
            target = _flatten_rows(target).to(outputs.dtype)
            row_mask = torch.ones_like(outputs[:, 0], dtype=torch.bool)
        else:
            row_mask = target.flatten() != options.ignore_index
            target = torch.where(row_mask, target.flatten(), 0)
            _check_target_range(target, outputs.shape[1] if matrix is None else matrix.shape[0])
            # Zero the ignored rows, so that their NaNs do not propagate to the gradient.
            outputs = torch.where(row_mask[:, None], outputs, 0)
        if options.loss is not None:
            loss = _compute_loss(outputs, target, row_mask, weight, matrix, options).to(loss_dtype)
            loss = loss.reshape(row_shape if options.reduction == "none" else ())
        if options.totals:
            totals = _compute_totals(outputs.detach(), target, row_mask, matrix, options)
        return Results(loss, classes, totals)


def _flatten_rows(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2)


def _check_target_range(target: Tensor, class_count: int) -> None:
    # On other devices and while tracing, reading `target` would synchronize or break the graph.
    # In both cases, torch's indexing reports an out-of-bounds `target` instead.
    if is_eager_cpu_tensor(target) and len(
        invalid := target[(target < 0) | (target >= class_count)]
    ):
        raise IndexError(f"target {int(invalid[0])} is out of bounds for {class_count} classes")


def _compute_loss(
    outputs: Tensor,
    target: Tensor,
    row_mask: Tensor,
    weight: Tensor | None,
    matrix: Tensor | None,
    options: Options,
) -> Tensor:
    smoothing, is_soft_target = options.label_smoothing, target.is_floating_point()
    row_weight = row_mask.to(outputs.dtype)
    if weight is not None and not is_soft_target:
        row_weight = torch.where(row_mask, weight.gather(0, target), 0)
    if options.activation == "sigmoid":
        bits = _compute_target_bits(outputs, target, matrix, smoothing)
        losses = _compute_sigmoid_losses(outputs, bits, options.loss) * row_weight
    elif options.loss == "ce" and (is_soft_target or smoothing):
        log_probs = compute_class_scores(outputs, matrix).log_softmax(1)
        terms = -log_probs * _smooth_target(log_probs, target, smoothing)
        losses = torch.where(row_mask, (terms if weight is None else terms * weight).sum(1), 0)
    elif is_soft_target or smoothing:
        probs = compute_class_scores(outputs, matrix).softmax(1)
        losses = (probs - _smooth_target(probs, target, smoothing)).square().sum(1) * row_weight
    else:
        scores = compute_class_scores(outputs, matrix)
        losses = _compute_softmax_losses(scores, target, options.loss) * row_weight
    if options.reduction == "none":
        return losses
    total = torch.where(row_mask, losses, 0).sum()  # the mask excludes 0 / 0 from the gradient
    return total / row_weight.sum() if options.reduction == "mean" else total


def _smooth_target(scores: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Return `target` as label-smoothed probabilities, with the shape of `scores`."""
    if not target.is_floating_point():
        target = torch.zeros_like(scores).scatter(1, target[:, None], 1.0)
    return target * (1 - smoothing) + smoothing / scores.shape[1]


def _compute_softmax_losses(scores: Tensor, target: Tensor, loss: str | None) -> Tensor:
    log_probs = scores.log_softmax(1)
    if loss == "ce":
        return -log_probs.gather(1, target[:, None])[:, 0]
    # Sum the non-target probabilities, because `1 - p[target]` suffers catastrophic cancellation.
    non_target_probs = log_probs.exp().scatter(1, target[:, None], 0.0)
    target_error = non_target_probs.sum(1).square()
    return target_error + non_target_probs.square().sum(1) if loss == "mse" else target_error


def _compute_target_bits(
    outputs: Tensor, target: Tensor, matrix: Tensor | None, smoothing: float
) -> Tensor:
    if matrix is None:
        return _smooth_target(outputs, target, smoothing)
    bits = target @ matrix if target.is_floating_point() else matrix.index_select(0, target)
    return bits * (1 - smoothing) + smoothing * matrix.mean(0)


def _compute_sigmoid_losses(outputs: Tensor, bits: Tensor, loss: str | None) -> Tensor:
    if loss == "mse":
        return ((1 - bits) * outputs.sigmoid() - bits * (-outputs).sigmoid()).square().sum(1)
    # An infinite output whose sign matches its bit has loss 0, but `0 * inf` would give NaN.
    is_exact = ((outputs == math.inf) & (bits == 1)) | ((outputs == -math.inf) & (bits == 0))
    outputs = torch.where(is_exact, 0, outputs)
    terms = -bits * F.logsigmoid(outputs) - (1 - bits) * F.logsigmoid(-outputs)
    return torch.where(is_exact, 0, terms).sum(1)


def _compute_totals(
    outputs: Tensor, target: Tensor, row_mask: Tensor, matrix: Tensor | None, options: Options
) -> Tensor:
    dtype = outputs.dtype
    terms = dict.fromkeys(Total, torch.zeros_like(outputs[:, 0])) | {Total.ROWS: row_mask.to(dtype)}
    if options.count_bits:
        is_bit_error = (outputs > 0) != (_compute_target_bits(outputs, target, matrix, 0.0) > 0)
        terms[Total.BIT_ERROR_RATE] = (is_bit_error | outputs.isnan()).to(dtype).sum(1)
    else:
        scores = outputs.log() if options.probabilities else compute_class_scores(outputs, matrix)
        for total, loss in (Total.CE, "ce"), (Total.MSE, "mse"), (Total.TARGET_MSE, "target_mse"):
            terms[total] = _compute_softmax_losses(scores, target, loss)
        terms[Total.ERRORS] = _find_errors(outputs, target, matrix, options).to(dtype)
    if options.probabilities:
        is_invalid = (outputs.amin(1) < 0) | ((outputs.sum(1) - 1).abs() > SUM_TOLERANCE)
        terms[Total.ROWS] = terms[Total.ROWS].masked_fill(is_invalid, math.nan)
    row_terms = torch.stack(list(terms.values())).to(get_widest_dtype(outputs.device))
    sums = torch.where(row_mask, row_terms, 0).sum(1)
    return torch.cat([sums[:-1], sums[-1:] / outputs.shape[1]])


def _decode_rows(outputs: Tensor, matrix: Tensor | None, decoder: str) -> Tensor:
    if decoder == "euclidean" and matrix is not None:
        if is_exporting():  # a graph with a dynamic batch size cannot split the rows into chunks
            return _decode_rows((outputs.double() / 2).tanh(), matrix.double(), "likelihood")
        chunks = _split_rows(outputs, matrix)
        classes = torch.cat([_find_nearest_codewords(chunk, matrix) for chunk in chunks])
        return torch.where(outputs.isnan().any(1), -1, classes)
    scores = _compute_decoder_scores(outputs, matrix, decoder)
    return torch.where(outputs.isnan().any(1) | scores.isnan().any(1), -1, scores.argmax(1))


def _find_errors(
    outputs: Tensor, target: Tensor, matrix: Tensor | None, options: Options
) -> Tensor:
    """Return a mask of the rows whose `target` is outside the `options.top_k` best classes."""
    classes = _decode_rows(outputs, matrix, options.decoder)
    if options.top_k == 1:
        return classes != target
    if options.decoder == "euclidean" and matrix is not None:
        chunks = zip(_split_rows(outputs, matrix), _split_rows(target, matrix), strict=True)
        signs = torch.cat(
            [_compare_distances(chunk, matrix - matrix[labels, None]) for chunk, labels in chunks]
        )
        is_better, is_worse = signs > 0, signs < 0
    else:
        scores = _compute_decoder_scores(outputs, matrix, options.decoder)
        target_scores = scores.gather(1, target[:, None])
        is_better, is_worse = scores > target_scores, scores < target_scores
    has_lower_index = torch.arange(is_better.shape[1], device=outputs.device) < target[:, None]
    return ((is_better | (has_lower_index & ~is_worse)).sum(1) >= options.top_k) | (classes < 0)


def _compute_decoder_scores(outputs: Tensor, matrix: Tensor | None, decoder: str) -> Tensor:
    # The sigmoid is monotonic, so "euclidean" equals "likelihood" for a one-hot code.
    decoder_input = (outputs > 0).to(outputs.dtype) * 2 - 1 if decoder == "hamming" else outputs
    return compute_class_scores(decoder_input, matrix)


def _split_rows(rows: Tensor, matrix: Tensor) -> tuple[Tensor, ...]:
    return torch.split(rows, max(1, _MAX_CHUNK_ELEMENTS // matrix.numel()))


def _find_nearest_codewords(outputs: Tensor, matrix: Tensor) -> Tensor:
    """Reduce the classes pairwise, because distances compare exactly only over differing bits."""
    candidates = torch.arange(matrix.shape[0], device=outputs.device).expand(outputs.shape[0], -1)
    while (count := candidates.shape[1]) > 1:
        lower, higher = candidates[:, 0 : count - 1 : 2], candidates[:, 1::2]
        signs = _compare_distances(outputs, matrix[higher] - matrix[lower])
        nearer = torch.where(signs > 0, higher, lower)
        candidates = torch.cat([nearer, candidates[:, count // 2 * 2 :]], 1)
    return candidates[:, 0]


def _compare_distances(outputs: Tensor, difference: Tensor) -> Tensor:
    """Return the sign of `sum(difference * (2 * sigmoid(outputs) - 1))`, exact under saturation.

    `difference` has shape (rows, pairs, outputs), and holds one codeword minus another. Where
    `abs(outputs) > 1`, a term is split into +-1 and an exponential tail. If all other terms cancel,
    the tails determine the sign, and are rescaled to avoid underflow.
    """
    magnitude, direction = outputs.abs()[:, None], difference * outputs.sign()[:, None]
    is_saturated = (magnitude > 1) & (direction != 0)
    integer_sum = torch.where(is_saturated, direction, 0).sum(2)
    unsaturated_terms = torch.where(is_saturated, 0, direction * (magnitude / 2).tanh())
    leading_sum = integer_sum + _sum_with_tolerance(unsaturated_terms)
    min_magnitude = torch.where(is_saturated, magnitude, math.inf).amin(2, keepdim=True)
    shift = torch.where((leading_sum == 0)[:, :, None], min_magnitude, 0)
    tails = -2 * direction * (shift - magnitude).exp() / (1 + (-magnitude).exp())
    tail_sum = _sum_with_tolerance(torch.where(is_saturated & magnitude.isfinite(), tails, 0))
    return (leading_sum + tail_sum).sign()


def _sum_with_tolerance(terms: Tensor) -> Tensor:
    """Sum `terms`, and return 0 within rounding error, so that permuted equal terms still tie."""
    total = terms.sum(2)
    tolerance = 4 * torch.finfo(terms.dtype).eps * terms.abs().sum(2)
    return torch.where(total.abs() > tolerance, total, 0)
