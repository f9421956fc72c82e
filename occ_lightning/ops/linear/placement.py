"""Moves tensors between the processes of a layer whose weight is a DTensor sharded by class.

Each dimension of the device mesh shards the classes, or shards the rows, or replicates both. A
*global* tensor is a plain tensor that has the values of all rows on every process.

`torch.distributed.tensor` is imported inside functions, because importing it takes about 1 s.
"""

import math
from typing import Any

import torch
from torch import Tensor

from occ_lightning import tracing
from occ_lightning.ops.options import Layer, Options, Results, upcast_to_fp32
from occ_lightning.ops.sharded import is_sharded

_REPLICA_TOLERANCE = 1e-3  # relative to the norm; replicas may differ by rounding


def is_class_sharded(weight: Any) -> bool:
    """Return whether `weight` is a 2-D DTensor with `Shard(0)`, and otherwise only `Replicate`."""
    if not is_sharded(weight) or weight.ndim != 2:
        return False
    shard_dims = [_get_shard_dim(p) for p in weight.placements if not p.is_replicate()]
    return set(shard_dims) == {0}


def check_layer(layer: Any) -> None:
    """Raise on every process unless `layer` has a class-sharded weight and compatible operands."""
    if not is_class_sharded(layer.weight):
        raise ValueError(
            "A DTensor `linear_weight` must be sharded by class, with `Shard(0)` and otherwise "
            f"only `Replicate()`, got the placements {layer.weight.placements}"
        )
    _check_argument(layer, "input", layer.input)
    _check_argument(layer, "linear_bias", layer.bias)


def gather_argument(layer: Layer, name: str, argument: Any) -> Any:
    """Return `argument` as a global tensor. A non-DTensor `argument` is returned unchanged."""
    _check_argument(layer, name, argument)
    return argument.full_tensor() if is_sharded(argument) else argument


def distribute_rows(result: Tensor, input: Any) -> Any:
    """Return the global `result`, of shape (..., k) or (...), with the row sharding of `input`."""
    if not is_sharded(input):
        return result
    replicated = _replicate_tensor(result, input.device_mesh)
    return replicated.redistribute(placements=_get_row_placements(input))


def distribute_results(results: Results, input: Any, options: Options) -> Results:
    """Return DTensors for a DTensor `input`. A result that is reduced over rows is replicated."""
    if not is_sharded(input):
        return results
    loss, classes, totals = results
    is_per_row = options.reduction == "none"
    return Results(
        distribute_rows(loss, input) if is_per_row else _replicate_tensor(loss, input.device_mesh),
        None if classes is None else distribute_rows(classes, input),
        None if totals is None else _replicate_tensor(totals, input.device_mesh),
    )


class LayerShard:
    """This process's shard of a layer, with differentiable conversions from and to global tensors.

    Attributes:
        layer: Plain tensors with this process's flattened rows and its classes. An empty shard
            gets one class of zeros, so that every process runs the same collectives in both passes.
        first_class: The global index of the first class of `layer`.
        class_counts: The number of classes of each shard, in class order.
    """

    def __init__(self, layer: Layer) -> None:
        from torch.distributed.tensor import Replicate

        weight: Any = layer.weight
        self.mesh, self.class_placements = weight.device_mesh, list(weight.placements)
        input = _replicate_tensor(layer.input, self.mesh)
        self.row_placements = [
            row_placement if class_placement.is_replicate() else Replicate()
            for row_placement, class_placement in zip(
                _get_row_placements(input), self.class_placements, strict=True
            )
        ]
        self.class_counts, index = _split_classes(weight)
        self.first_class = sum(self.class_counts[:index])
        self.class_count = self.class_counts[index]
        local_input = _select_local(input, self.row_placements, self.class_placements)
        self.batch_shape, self.local_batch_shape = input.shape[:-1], local_input.shape[:-1]
        self.layer = Layer(
            local_input.reshape(-1, input.shape[-1]),
            self.select_classes(weight),
            self.select_classes(layer.bias),
        )

    def select_classes(self, values: Tensor | None) -> Any:
        """Return this process's shard of `values`, of shape (classes, ...)."""
        if values is None:
            return None
        replicated = _replicate_tensor(values, self.mesh)
        local_values = _select_local(replicated, self.class_placements, self.row_placements)
        if local_values.shape[0] != self.class_count:
            raise ValueError(
                f"Expected the shards of {values.shape[0]} classes to have the sizes "
                f"{self.class_counts}, as `Shard(0)` defines, but this process has "
                f"{local_values.shape[0]} classes instead of {self.class_count}"
            )
        if self.class_count:
            return local_values
        return torch.cat([local_values, local_values.new_zeros(1, *values.shape[1:])])

    def select_rows(self, values: Tensor | None) -> Any:
        """Return this process's shard of the global `values`, of shape (rows, ...)."""
        if values is None or not self._has_sharded_rows():
            return values
        row_shape = values.shape[1:]
        replicated = _replicate_tensor(values.reshape((*self.batch_shape, *row_shape)), self.mesh)
        local_values = replicated.redistribute(placements=self.row_placements).to_local()
        return local_values.reshape(self.layer.input.shape[0], *row_shape)

    def select_indices(self, classes: Tensor | None) -> Any:
        """Return this process's rows of the global `classes`, relative to `first_class`."""
        if classes is None:
            return None
        return self.select_rows(classes).clamp(min=-1) - self.first_class

    def gather_shards(self, values: Tensor) -> list[Tensor]:
        """Return the `values` of each shard that has classes, in class order."""
        mesh_dims = [dim for dim, p in enumerate(self.class_placements) if p.is_shard()]
        gathered = _gather_values(values, self.mesh, mesh_dims)
        return [gathered[index] for index, count in enumerate(self.class_counts) if count]

    def gather_rows(self, values: Tensor) -> Tensor:
        """Return the global tensor of this process's `values`, of shape (rows, ...)."""
        from torch.distributed.tensor import DTensor

        if not self._has_sharded_rows():
            return values
        row_shape = values.shape[1:]
        shape = (*self.batch_shape, *row_shape)
        distributed = DTensor.from_local(
            values.reshape((*self.local_batch_shape, *row_shape)).contiguous(),
            self.mesh,
            self.row_placements,
            shape=torch.Size(shape),
            stride=tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))),
        )
        return distributed.full_tensor().reshape(math.prod(self.batch_shape), *row_shape)

    def _has_sharded_rows(self) -> bool:
        return any(placement.is_shard() for placement in self.row_placements)


def _replicate_tensor(tensor: Tensor, mesh: Any) -> Any:
    """Return a DTensor unchanged, or a plain `tensor` as a replicated DTensor."""
    from torch.distributed.tensor import DTensor

    if is_sharded(tensor):
        return tensor
    # Under `no_grad`, DTensor warns about a local tensor that requires a gradient.
    return DTensor.from_local(tensor if torch.is_grad_enabled() else tensor.detach(), mesh)


def _get_shard_dim(placement: Any) -> int | None:
    """Return the dimension that `placement` splits into contiguous shards, if any."""
    from torch.distributed.tensor import Shard

    return placement.dim if type(placement) is Shard else None


def _get_row_placements(input: Any) -> list[Any]:
    """Return `input.placements`, with `Replicate()` replacing each that does not shard rows."""
    from torch.distributed.tensor import Replicate

    return [
        Replicate() if _get_shard_dim(placement) in (None, input.ndim - 1) else placement
        for placement in input.placements
    ]


def _split_classes(weight: Any) -> tuple[list[int], int]:
    """Return each shard's class count, by `torch.chunk`'s rule, and this process's shard index."""
    mesh, class_counts, shard_index = weight.device_mesh, [weight.shape[0]], 0
    for mesh_dim, placement in enumerate(weight.placements):
        if placement.is_replicate():
            continue
        size, parent_counts, class_counts = mesh.size(mesh_dim), class_counts, []
        shard_index = shard_index * size + mesh.get_local_rank(mesh_dim)
        for count in parent_counts:
            chunk_size = -(-count // size)
            class_counts += [max(0, min(chunk_size, count - i * chunk_size)) for i in range(size)]
    return class_counts, shard_index


def _select_local(tensor: Any, placements: list[Any], other_placements: list[Any]) -> Tensor:
    """Return the local shard of `tensor` under `placements`.

    The gradient is summed over the mesh dimensions at which `other_placements` has a `Shard`.
    """
    from torch.distributed.tensor import Partial

    grad_placements = [
        Partial() if other.is_shard() else placement
        for placement, other in zip(placements, other_placements, strict=True)
    ]
    return tensor.redistribute(placements=placements).to_local(grad_placements=grad_placements)  # type: ignore[no-any-return]


def _gather_values(values: Tensor, mesh: Any, mesh_dims: list[int]) -> Tensor:
    """Stack the `values` of the processes along `mesh_dims`, in row-major order."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    values = values[None].contiguous()
    for mesh_dim in reversed(mesh_dims):  # DTensor warns if one call gathers 2 mesh dimensions
        placements = [Shard(0) if dim == mesh_dim else Replicate() for dim in range(mesh.ndim)]
        values = DTensor.from_local(values, mesh, placements).full_tensor()
    return values


def _check_argument(layer: Any, name: str, argument: Any) -> None:
    mesh = layer.weight.device_mesh
    if is_sharded(argument):
        if argument.device_mesh != mesh:
            raise ValueError(
                f"`{name}` is on {argument.device_mesh}, but `linear_weight` is on {mesh}"
            )
    elif isinstance(argument, Tensor) and argument.device == layer.weight.device:
        _check_replicated(name, argument.detach(), mesh)


def _check_replicated(name: str, tensor: Tensor, mesh: Any) -> None:
    """Raise on every process if the checksum of `tensor` differs between the processes of `mesh`.

    Outside `forward`, FSDP2's parameters are also `Shard(0)`, but the batch differs per process.
    """
    if tensor.is_floating_point():
        rows = tensor.reshape(-1, tensor.shape[-1] if name == "input" else 1)
        rows = upcast_to_fp32(rows).nan_to_num(0, 0, 0)
        factors = torch.arange(rows.shape[0], device=rows.device).cos()
        checksum = (rows * factors[:, None]).sum(0)  # depends on the order of the rows
        tolerance = _REPLICA_TOLERANCE * torch.linalg.vector_norm(rows)
    else:
        factors = torch.arange(1, tensor.numel() + 1, device=tensor.device)
        checksum = (tensor.flatten() * factors).sum()[None] % 2**52
        tolerance = checksum.new_zeros(())
    size = checksum.new_full((1,), tensor.numel(), dtype=torch.float64)
    summary = torch.cat([size, tolerance[None].double(), checksum.double()])
    summaries = _gather_values(summary, mesh, list(range(mesh.ndim)))
    differences = summaries - summaries[0]
    distances = torch.linalg.vector_norm(differences[:, 2:], dim=1)
    is_equal = ~((differences[:, 0] != 0) | (distances > summaries[0, 1])).any()
    message = (
        f"`{name}` is a plain tensor, so it must be the same on every process of the device mesh "
        "of `linear_weight`, but it differs. Pass a DTensor sharded by rows instead; with FSDP2, "
        "use the weight inside the sharded module's `forward`"
    )
    if not tracing.is_eager_cpu_tensor(is_equal):
        tracing.assert_on_device(is_equal, message)
    elif not is_equal:
        raise ValueError(message)
