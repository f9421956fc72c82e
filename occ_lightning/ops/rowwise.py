"""Selects and runs the back end for outputs that are in memory. Callers validate the arguments."""

import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.codes import Codebook
from occ_lightning.ops import custom_ops, eager, native, reference, scores, sharded
from occ_lightning.ops.options import Options, Results, get_compute_dtype

_warned_devices: set[str] = set()


def evaluate(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    codebook: Codebook | None,
    options: Options,
) -> Results:
    """Normalize the dtypes and shapes of the arguments, and call the selected back end."""
    loss_dtype = input.dtype
    is_soft_target = False
    if target is not None and target.dtype is not torch.int64:
        is_soft_target = target.is_floating_point()
        input, target, loss_dtype = promote_dtypes(input, target, weight)
    if weight is not None:
        weight = weight.to(get_compute_dtype(loss_dtype)).contiguous()
    if loss_dtype is not torch.float32 and tracing.is_autocasting(input.device):
        loss_dtype = get_compute_dtype(loss_dtype)  # `get_result_dtype`, inlined on the hot path
    backend = select_backend(input, target, weight)
    if backend is reference and sharded.is_sharded(input):
        return _evaluate_sharded(input, target, weight, codebook, options)

    code: Any
    if codebook is None or codebook.is_one_hot:
        code = None
    elif backend is reference and tracing.is_exporting():
        code = scores.get_codeword_matrix(codebook, input.device)
    else:
        # These cases need a score for each class, which a trellis does not compute.
        requires_dense_code = (
            backend is reference
            or is_soft_target
            or (weight is not None and options.label_smoothing > 0)
            or options.top_k > 1
        )
        code = codebook.get_packed(input.device, requires_dense_code)
    if input.ndim in (2, 3):
        return backend.evaluate(input, target, weight, code, options, loss_dtype)  # type: ignore[no-any-return]

    batch_shape = (input.shape[0], *input.shape[2:]) if input.ndim > 1 else ()
    if target is not None and is_soft_target:
        target = to_batched(target)
    elif target is not None:
        target = target.flatten(1) if batch_shape else target.reshape(1)
    results = backend.evaluate(to_batched(input), target, weight, code, options, loss_dtype)
    return reshape_results(results, batch_shape, options)


def _evaluate_sharded(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    codebook: Codebook | None,
    options: Options,
) -> Results:
    """Compute plain cross-entropy on the shards, and all other results on the gathered tensors."""
    loss = sharded.compute_cross_entropy(input, target, weight, codebook, options)
    if loss is not None:
        if not (options.decode or options.totals):
            return Results(loss)
        options = options._replace(loss=None)
    results = evaluate(*sharded.gather_tensors(input, target, weight), codebook, options)
    results = sharded.replicate_results(results, input)
    return results if loss is None else results._replace(loss=loss)


def promote_dtypes(
    input: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, torch.dtype]:
    """Return `input` and `target` in dtypes that the back ends accept, and the loss's dtype."""
    if not target.is_floating_point():
        return input, target.long(), input.dtype
    loss_dtype = torch.promote_types(input.dtype, target.dtype)
    if weight is not None:
        loss_dtype = torch.promote_types(loss_dtype, weight.dtype)
    if loss_dtype is torch.float64:
        input, target = input.double(), target.double()
    return input, target, loss_dtype


def get_result_dtype(input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or at least float32 if autocast is enabled on `input`'s device."""
    is_upcast = dtype is not torch.float32 and tracing.is_autocasting(input.device)
    return get_compute_dtype(dtype) if is_upcast else dtype


def to_batched(tensor: Tensor) -> Tensor:
    """Reshape a 1-D `tensor` to 2-D, or a `tensor` with more than 3 dimensions to 3-D."""
    return tensor[None] if tensor.ndim == 1 else tensor.flatten(2)


def reshape_results(results: Results, shape: tuple[int, ...], options: Options) -> Results:
    """Reshape the per-row tensors of `results` to `shape`."""
    loss, classes, totals = results
    if loss is not None and options.reduction == "none":
        loss = loss.reshape(shape)
    return Results(loss, None if classes is None else classes.reshape(shape), totals)


def select_backend(
    input: Tensor, target: Tensor | None = None, weight: Tensor | None = None
) -> ModuleType:
    """Return `eager` or `custom_ops` if the kernel supports the call, otherwise `reference`."""
    if tracing.is_exporting():  # an exported graph must run without this package
        return reference
    if not native.supports_tensor(input):
        _warn_once_per_device(input.device)
        return reference
    # The kernel computes only the first-order, reverse-mode gradient with respect to `input`.
    if (target is not None and target.requires_grad) or (
        weight is not None and weight.requires_grad
    ):
        return reference
    if tracing.is_plain_eager():
        has_plain_storage = (
            tracing.has_plain_storage(input)
            and tracing.has_plain_storage(target)
            and tracing.has_plain_storage(weight)
        )
        return eager if has_plain_storage else reference
    if tracing.is_transformed() or not tracing.is_compiling_or_dispatching():
        return reference
    return custom_ops if tracing.is_traceable(input) and tracing.is_traceable(target) else reference


@tracing.assume_constant_result
def _warn_once_per_device(device: torch.device) -> bool:
    if str(device) not in _warned_devices and device.type != "meta":
        _warned_devices.add(str(device))
        warnings.warn(
            f"occ_lightning uses its slower plain-PyTorch reference for {device} tensors: "
            f"{native.get_unsupported_reason(device)}.",
            stacklevel=2,
        )
    return True
