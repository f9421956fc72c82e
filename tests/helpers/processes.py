"""Starts processes that form a gloo group, and creates DTensors without communication."""

import importlib
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COLLECTIVE_TIMEOUT = timedelta(seconds=180)  # turns a deadlock into a failure


def run_in_group(rank, process_count, directory, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{directory}/store",
        rank=rank,
        world_size=process_count,
        timeout=COLLECTIVE_TIMEOUT,
    )
    try:
        function(*arguments)
    finally:
        dist.destroy_process_group()


def fork_groups(_, directory, launches):
    importlib.import_module("torch._dynamo")  # DTensor would import it on each process
    for process_count, function, *arguments in launches:
        context = process_count, tempfile.mkdtemp(dir=directory), function, arguments
        torch.multiprocessing.start_processes(
            run_in_group, context, process_count, start_method="fork"
        )


def run_processes(directory, *launches):
    """For each `(process_count, function, *arguments)` in turn, call `function` on a new group.

    One new interpreter, which has no threads yet, imports the modules and forks every process.
    """
    torch.multiprocessing.spawn(fork_groups, (directory, launches))


def distribute_copy(tensor, mesh, placements):
    """Return a leaf DTensor of `tensor`, which every process has; or `tensor` for no placements."""
    if tensor is None or placements is None:
        return tensor
    copy = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return copy.requires_grad_(tensor.requires_grad)


def gather_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class CollectiveRecorder(TorchDispatchMode):
    """Records the element count of each tensor that a collective sends or receives."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(hasattr(tensor_type, "full_tensor") for tensor_type in types):
            return NotImplemented  # DTensor then dispatches its collectives to this mode
        result = function(*args, **kwargs or {})
        if "c10d" in function.namespace:
            leaves = tree_leaves((args, result))
            self.sizes += [leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return result
