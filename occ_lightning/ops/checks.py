"""Argument validation, shared by all back ends."""

import math

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.codes import Codebook
from occ_lightning.ops.options import (
    ACTIVATIONS,
    DECODERS,
    FLOAT_DTYPES,
    LOSSES,
    REDUCTIONS,
    Options,
)
from occ_lightning.validation import create_choice_error

_INTEGER_DTYPES = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})


def check_options(options: Options) -> None:
    """Raise if a field of `options` is invalid, or incompatible with `options.loss`."""
    loss, activation, smoothing = options.loss, options.activation, options.label_smoothing
    if loss is not None and loss not in LOSSES:
        raise create_choice_error("loss", loss, LOSSES)
    if activation not in ACTIVATIONS:
        raise create_choice_error("activation", activation, ACTIVATIONS)
    if options.reduction not in REDUCTIONS:
        raise create_choice_error("reduction", options.reduction, REDUCTIONS)
    if options.decoder not in DECODERS:
        raise create_choice_error("decoder", options.decoder, DECODERS)
    if not -(2**63) <= int(options.ignore_index) < 2**63:
        raise ValueError(f"`ignore_index` must fit in int64, got {options.ignore_index}")
    if not 0.0 <= smoothing <= 1.0:
        raise ValueError(f"`label_smoothing` must be between 0 and 1, got {smoothing}")
    if not 0.0 <= options.z_loss_weight < math.inf:
        raise ValueError(
            f"`z_loss_weight` must be finite and at least 0, got {options.z_loss_weight}"
        )
    if activation == "sigmoid" and (options.softcap or options.z_loss_weight):
        raise ValueError(
            "`softcap` and `z_loss_weight` require `activation` 'softmax', got 'sigmoid'"
        )
    if options.top_k < 1:
        raise ValueError(f"`top_k` must be at least 1, got {options.top_k}")
    if loss == "target_mse" and activation == "sigmoid":
        raise ValueError(
            "`activation` must be 'softmax' for the target_mse loss, got 'sigmoid', with which "
            "setting every output to 1 would minimize the loss"
        )
    if loss == "target_mse" and smoothing:
        raise ValueError(f"`label_smoothing` must be 0 for the target_mse loss, got {smoothing}")


def check_codebook(codebook: object) -> None:
    if codebook is not None and not isinstance(codebook, Codebook):
        raise TypeError(
            "`codebook` must be a Codebook, such as Codebook.binary(10) or Codebook(matrix), "
            f"got {type(codebook).__name__}"
        )


def count_classes(input: Tensor, codebook: Codebook | None) -> int:
    """Validate `input` against `codebook`, and return the number of classes."""
    if not isinstance(input, Tensor):
        raise TypeError(f"`input` must be a tensor, got {type(input).__name__}")
    if input.dtype not in FLOAT_DTYPES:
        raise TypeError(f"`input` must be float32, float64, bfloat16 or float16, got {input.dtype}")
    shape = input.shape
    if not shape:
        raise ValueError("`input` must have at least one dimension, got shape ()")
    output_count = shape[1] if len(shape) > 1 else shape[0]
    if codebook is None:
        if not 0 < output_count < 2**30:
            raise ValueError(f"`input` must have 1 to 2^30 - 1 outputs, got shape {tuple(shape)}")
        return output_count
    check_codebook(codebook)
    if output_count != codebook.num_outputs:
        raise ValueError(
            f"`input` of shape {tuple(shape)} has {output_count} outputs, "
            f"but `codebook` has {codebook.num_outputs}"
        )
    return codebook.num_classes


def check_target_type(input: Tensor, target: object) -> Tensor:
    """Return `target`, or raise unless it is an integer or float tensor on `input`'s device."""
    if not isinstance(target, Tensor):
        raise TypeError(f"`target` must be a tensor, got {type(target).__name__}")
    if target.device != input.device:
        raise ValueError(f"`target` is on {target.device}, but `input` is on {input.device}")
    if target.dtype not in _INTEGER_DTYPES and target.dtype not in FLOAT_DTYPES:
        raise TypeError(f"`target` must contain class indices or probabilities, got {target.dtype}")
    return target


def check_target(input: Tensor, target: object, class_count: int, options: Options) -> None:
    """Raise unless `target` has a valid shape for `input`, and a valid dtype for `options`."""
    target, shape = check_target_type(input, target), input.shape
    if len(shape) == 2 and target.dtype is torch.int64 and target.shape == shape[:1]:
        return
    leading_shape, trailing_shape = (shape[:1], shape[2:]) if len(shape) > 1 else ((), ())
    if target.dtype in _INTEGER_DTYPES:
        # As in torch, the target of an unbatched input may have shape (1,).
        expected = (*leading_shape, *trailing_shape)
        if target.shape != expected and (leading_shape or target.shape != (1,)):
            raise ValueError(
                f"`target` must have shape {expected} for `input` of shape {tuple(shape)}, "
                f"got {tuple(target.shape)}"
            )
        return
    if options.totals or options.loss == "target_mse":
        operation = "metrics" if options.totals else "the target_mse loss"
        raise ValueError(
            f"`target` must contain integer class indices for {operation}, got {target.dtype}"
        )
    if target.shape != (*leading_shape, class_count, *trailing_shape):
        raise ValueError(
            f"A {target.dtype} `target` contains probabilities, so it must have shape "
            f"{(*leading_shape, class_count, *trailing_shape)}, got {tuple(target.shape)}; "
            "pass class indices as an integer tensor"
        )
    if options.ignore_index >= 0:
        raise ValueError(
            "`ignore_index` must be negative when `target` contains probabilities, "
            f"got {options.ignore_index}"
        )


def check_weight(weight: object, target: Tensor, class_count: int, options: Options) -> None:
    """Raise unless `weight` holds one value per class, and the loss supports class weights."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"`weight` must be a tensor, got {type(weight).__name__}")
    if weight.shape != (class_count,):
        raise ValueError(f"`weight` must have shape ({class_count},), got {tuple(weight.shape)}")
    if weight.device != target.device:
        raise ValueError(f"`weight` is on {weight.device}, but `input` is on {target.device}")
    if target.is_floating_point() and (options.loss, options.activation) != ("ce", "softmax"):
        raise ValueError(
            "`weight` with a `target` of probabilities requires softmax cross-entropy, "
            f"got `loss` {options.loss!r} and `activation` {options.activation!r}"
        )


def check_class_indices(name: str, indices: Tensor, is_valid: Tensor, class_count: int) -> None:
    """Raise if any entry of `is_valid` is False. On a GPU, a device-side assertion fails."""
    if tracing.is_eager_cpu_tensor(is_valid):
        if not is_valid.all():
            index = int(indices[~is_valid][0])
            raise IndexError(f"{name} {index} is out of bounds for {class_count} classes")
    elif tracing.is_transformed():
        # `vmap` supports no assertion, but `gather` raises for the index 1 of an invalid entry.
        indices.new_zeros(1).gather(0, (~is_valid).flatten().long())
    else:
        tracing.assert_on_device(is_valid.all(), f"{name} is out of bounds")


def validate_excluded_classes(excluded: object, input: Tensor, class_count: int) -> Tensor | None:
    """Return `excluded_classes` as int64 (rows, count), or None if it has no entries."""
    if excluded is None:
        return None
    if not isinstance(excluded, Tensor) or excluded.dtype not in _INTEGER_DTYPES:
        actual = excluded.dtype if isinstance(excluded, Tensor) else type(excluded).__name__
        raise TypeError(f"`excluded_classes` must be a tensor of class indices, got {actual}")
    if excluded.ndim != input.ndim or excluded.shape[:-1] != input.shape[:-1]:
        raise ValueError(
            f"Expected `excluded_classes` of shape (..., count) for rows of shape "
            f"{tuple(input.shape[:-1])}, got {tuple(excluded.shape)}"
        )
    if excluded.device != input.device:
        raise ValueError(
            f"`excluded_classes` is on {excluded.device}, but `input` is on {input.device}"
        )
    if not excluded.numel():
        return None
    excluded = excluded.reshape(-1, excluded.shape[-1]).long()
    check_class_indices("`excluded_classes` entry", excluded, excluded < class_count, class_count)
    return excluded


def validate_softcap(softcap: float | None) -> float:
    """Validate `softcap`, and return the value of `Options.softcap`, which is 0 for None."""
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` must be None or a finite number above 0, got {softcap}")
    return float(softcap or 0)
