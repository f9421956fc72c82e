"""Launches the kernels that backpropagate through `RowStatistics.sums`."""

import torch
from torch import Tensor

from occ_lightning.ops.linear.query import Query, Sum
from occ_lightning.ops.linear.triton import launch
from occ_lightning.ops.linear.triton.arguments import GradientOutput
from occ_lightning.ops.options import Layer

# In float16, the scores' gradients are scaled up to `_MAX_FLOAT16_GRADIENT` to limit underflow.
_MAX_FLOAT16_GRADIENT, _MIN_GRADIENT_BOUND = 2.0**14, 2.0**-100


def compute_statistics_gradients(
    layer: Layer,
    query: Query,
    sums: Tensor,
    upstream: Tensor,
    dtype: torch.dtype,
    gradients: list[Tensor | None],
) -> None:
    """Fill the non-None `gradients`, of any floating-point dtype, as `chunked` does."""
    if all(gradient is None for gradient in gradients):
        return
    input_gradient, weight_gradient, bias_gradient = gradients
    sums, upstream = (launch.convert_tensor(x, torch.float32) for x in (sums, upstream))
    row_mask = upstream.any(0)
    launcher = launch.Launcher(layer, query._replace(row_mask=row_mask), dtype)
    row_scales, global_scale = _compute_scales(launcher, upstream)
    tile = launcher.tiles.input_gradient
    grid = launcher.get_row_grid(tile, 4 * launcher.row_count * launcher.width)
    if input_gradient is not None:
        is_final = launcher.chunk_size == launcher.class_count
        output = _create_output(launcher, input_gradient, grid[1], is_final)
        (output.rounded if output.is_rounded else output.partials).zero_()  # for skipped rows
    active_count = row_mask.sum()
    for chunk in launcher.iterate_chunks():
        if weight_gradient is not None or bias_gradient is not None:
            arguments = sums, upstream, global_scale, active_count
            _compute_class_gradients(launcher, chunk, arguments, weight_gradient, bias_gradient)
        if input_gradient is not None:
            launcher.launch_kernel(
                "accumulate_input_gradient", grid, chunk, tile, sums, upstream, row_scales, output
            )
    if input_gradient is not None:
        _sum_partials(output, input_gradient)


def compute_input_gradient(
    weight: Tensor, target: Tensor | None, jacobian: Tensor, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the input's gradient from the result of `compute_statistics_with_jacobian`."""
    gradient = jacobian * upstream[Sum.LOG_EXPONENTIALS, :, None]
    if target is not None:
        index = target.clamp(0, weight.shape[0] - 1)
        coefficients = upstream[Sum.TARGET_SCORE] * (index == target)
        gradient.addcmul_(weight.index_select(0, index).to(dtype), coefficients[:, None])
    return torch.where(upstream.any(0)[:, None], gradient, 0)  # clears the NaNs of ignored rows


def _compute_class_gradients(
    launcher: launch.Launcher,
    chunk: launch.ClassChunk,
    arguments: tuple[Tensor | GradientOutput | int, ...],
    weight_gradient: Tensor | None,
    bias_gradient: Tensor | None,
) -> None:
    """Fill the non-None gradients of the weight and bias, for the classes of `chunk`."""
    is_plain = launch.is_plain_query(launcher.query)
    tile = launcher.tiles.plain_weight_gradient if is_plain else launcher.tiles.weight_gradient
    grid = launcher.get_class_grid(chunk, tile)
    gradient = launcher.allocate(0, 0) if weight_gradient is None else weight_gradient
    output = _create_output(launcher, gradient[chunk.class_slice], grid[1], is_final=True)
    bias_partials = launcher.allocate(0 if bias_gradient is None else grid[1], chunk.class_count)
    flags = int(weight_gradient is not None), int(bias_gradient is not None)
    arguments = (*arguments, output, bias_partials, *flags)
    launcher.launch_kernel(
        "store_class_gradients", grid, chunk, tile, *arguments, IS_PLAIN=is_plain
    )
    if weight_gradient is not None:
        _sum_partials(output, weight_gradient[chunk.class_slice])
    if bias_gradient is not None:
        bias_gradient[chunk.class_slice] = bias_partials.sum(0)


def _compute_scales(launcher: launch.Launcher, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Return the per-row scales of the float16 score gradients, and their global minimum."""
    if launcher.dtype is not torch.float16:
        return launcher.allocate(0), launcher.allocate(0)
    magnitudes = upstream.abs()
    if launcher.query.class_weight is not None:
        magnitudes[Sum.WEIGHTED_SCORES] *= launcher.query.class_weight.abs().max()
    # `Sum.LOG_SQUARES` contributes up to twice its magnitude, which is still finite in float16.
    scales = _MAX_FLOAT16_GRADIENT / magnitudes.sum(0).clamp_(min=_MIN_GRADIENT_BOUND)
    return scales, scales.min()


def _create_output(
    launcher: launch.Launcher, gradient: Tensor, split_count: int, is_final: bool
) -> GradientOutput:
    """Return an output that aliases `gradient` if possible. `is_final` means one kernel launch."""
    empty = launcher.allocate(0, dtype=launcher.dtype)
    is_direct = split_count == 1 and launcher.width == launcher.feature_count
    if is_direct and gradient.dtype is torch.float32:
        return GradientOutput(gradient[None], empty, False)
    if is_direct and gradient.dtype is launcher.dtype and is_final:
        return GradientOutput(launcher.allocate(0), gradient, True)
    return GradientOutput(
        launcher.allocate(split_count, len(gradient), launcher.width), empty, False
    )


def _sum_partials(output: GradientOutput, gradient: Tensor) -> None:
    if not output.is_rounded and output.partials.data_ptr() != gradient.data_ptr():
        partials = output.partials[:, :, : gradient.shape[1]]
        gradient.copy_(partials[0] if len(partials) == 1 else partials.sum(0))
