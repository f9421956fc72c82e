"""The back end for DTensor inputs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from occ_lightning.codes import Codebook
from occ_lightning.ops.options import Options, Results


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")  # avoids importing DTensor, which takes about 1 s


def compute_cross_entropy(
    input: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    codebook: Codebook | None,
    options: Options,
) -> Tensor | None:
    """Return `F.cross_entropy` of a sharded `input`, or None for any other loss.

    Under `loss_parallel`, the gradient of `log_softmax` is correct only inside `F.cross_entropy`.
    """
    is_plain = (options.loss, options.activation, options.label_smoothing) == ("ce", "softmax", 0)
    is_one_hot = codebook is None or codebook.is_one_hot
    if not (is_plain and is_one_hot) or target is None or target.is_floating_point():
        return None
    return F.cross_entropy(
        input,
        target,
        None if weight is None else weight.to(input.dtype),
        ignore_index=options.ignore_index,
        reduction=options.reduction,
    )


def gather_tensors(input: Any, target: Any, weight: Any) -> tuple[Any, Any, Any]:
    """Return the arguments, with each DTensor replaced by its full tensor."""
    return tuple(x.full_tensor() if is_sharded(x) else x for x in (input, target, weight))


def replicate_results(results: Results, input: Any) -> Results:
    """Wrap `results` as replicated DTensors on the device mesh of `input`."""
    from_local, mesh = type(input).from_local, input.device_mesh
    return Results(*(None if result is None else from_local(result, mesh) for result in results))
