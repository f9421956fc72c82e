"""A CodeHead under FSDP2, DDP and torch.distributed.checkpoint."""

import copy
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from occ_lightning import Codebook, CodeClassifier, CodeHead

HEAD_FACTORIES = {
    "binary": lambda: CodeHead(8, Codebook.binary(40)),
    "one_hot_191": lambda: CodeHead(8, Codebook.one_hot(191)),
    "one_hot_192": lambda: CodeHead(8, Codebook.one_hot(192)),
    "learnt_191": lambda: CodeHead.learnt(8, 191, 4),
    "learnt_192": lambda: CodeHead.learnt(8, 192, 4),
}


class Network(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(8, 8), head

    def forward(self, inputs, target):
        features = self.backbone(inputs)
        return self.head.loss(features, target), [
            self.head.predict(features, k) for k in (1, 32, 33)
        ]


def gather_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_sharded_training(mesh, directory):
    rank, layouts = dist.get_rank(), ["root", "head", "registered_loss", "layers"]
    # In torch 2.11, a registered forward method leaves a group sharded for its next forward call.
    if torch.__version__ >= "2.16":
        layouts.append("grouped")
    for create_head, layout in product(HEAD_FACTORIES.values(), layouts):
        torch.manual_seed(0)
        sharded = copy.deepcopy(unsharded := Network(create_head()))
        for layer in sharded.head.children() if layout == "layers" else ():
            fully_shard(layer, mesh=mesh)
        if layout != "root":
            units = [sharded.backbone, sharded.head] if layout == "grouped" else sharded.head
            fully_shard(units, mesh=mesh)
        if layout == "registered_loss":
            register_fsdp_forward_method(sharded.head, "loss")
        fully_shard(sharded, mesh=mesh)
        for _ in range(2):  # the second step accumulates gradients
            inputs, target = torch.randn(mesh.size(), 4, 8), torch.randint(20, (mesh.size(), 4))
            actual = sharded(inputs[rank], target[rank])
            assert_close(actual, unsharded(inputs[rank], target[rank]))
            actual[0].backward()
            unsharded(inputs, target)[0].backward()
            gradients = [gather_tensor(parameter.grad) for parameter in sharded.parameters()]
            assert_close(gradients, [parameter.grad for parameter in unsharded.parameters()])


def check_compiled_sharded_loss(mesh, directory):
    for create_head in HEAD_FACTORIES.values():
        torch.manual_seed(0)
        torch.compiler.reset()
        network, batch = Network(create_head()), (torch.randn(4, 8), torch.arange(4))
        expected = network(*batch)[0]
        expected_gradients = torch.autograd.grad(expected, list(network.parameters()))
        for module in network.head, network:
            fully_shard(module, mesh=mesh)
        (actual := torch.compile(network, backend="eager")(*batch)[0]).backward()
        gradients = tuple(gather_tensor(parameter.grad) for parameter in network.parameters())
        assert_close((actual, gradients), (expected, expected_gradients))


def check_mixed_precision(mesh, directory):
    torch.manual_seed(0)
    network, batch = Network(CodeHead.learnt(8, 192, 4)), (torch.randn(4, 8), torch.arange(4))
    expected = network(*batch)[0]
    for module in network.head, network:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    (actual := network(*batch)[0]).backward()
    assert_close(actual, expected, rtol=0.01, atol=0)
    assert network.head.classes.weight.grad.dtype is torch.float32


def check_state_dict_round_trip(mesh, directory):
    wrappers = {
        "plain": lambda network: network,
        "compiled": torch.compile,
        "ddp": DistributedDataParallel,
        "fsdp": lambda network: fully_shard(network, mesh=mesh),
    }
    for name, wrapper, mode in product(["binary", "learnt_192"], wrappers, ["files", "broadcast"]):
        torch.manual_seed(0)
        source, destination = (Network(HEAD_FACTORIES[name]()) for _ in range(2))
        source.head.temperature = 1.7
        expected = copy.deepcopy(source.state_dict())
        wrapped_source, wrapped_destination = map(wrappers[wrapper], (source, destination))
        is_broadcast = mode == "broadcast"
        options = StateDictOptions(full_state_dict=is_broadcast, broadcast_from_rank0=is_broadcast)
        state = get_model_state_dict(wrapped_source, options=options)
        assert state.keys() == expected.keys()
        if not is_broadcast:
            dcp.save(state, checkpoint_id=directory / f"{name}-{wrapper}")
            state = get_model_state_dict(wrapped_destination)
            dcp.load(state, checkpoint_id=directory / f"{name}-{wrapper}")
        elif dist.get_rank():
            state = {}
        set_model_state_dict(wrapped_destination, state, options=options)
        assert_close(
            {key: gather_tensor(value) for key, value in destination.state_dict().items()}, expected
        )


CHECKS = [check_sharded_training, check_mixed_precision, check_state_dict_round_trip]


def run_checks(rank, world_size, directory, checks):
    store_url = f"file://{directory}/store"
    dist.init_process_group("gloo", init_method=store_url, rank=rank, world_size=world_size)
    try:
        for check in checks:
            check(init_device_mesh("cpu", (world_size,)), directory)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "check", [*CHECKS, pytest.param(check_compiled_sharded_loss, marks=pytest.mark.slow)]
)
def test_distributed_check_passes_on_one_process(check, tmp_path):
    run_checks(0, 1, tmp_path, [check])


@pytest.mark.slow
def test_distributed_checks_pass_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_checks, (2, tmp_path, CHECKS), nprocs=2)


def test_classifier_state_dict_round_trip():
    source, destination = (CodeClassifier("binary", num_classes=9, input_shape=5) for _ in range(2))
    source.temperature, inputs = 1.7, torch.randn(3, 5)
    set_model_state_dict(destination, get_model_state_dict(source))
    assert_close(destination.log_probs(inputs), source.log_probs(inputs))


def test_mismatched_codewords_are_rejected_and_are_not_buffers():
    codebooks = Codebook.binary(16), Codebook(1 - Codebook.binary(16).matrix)
    source, destination = (Network(CodeHead(8, codebook)) for codebook in codebooks)
    with pytest.raises(RuntimeError, match=r"head\.codewords are not those of"):
        set_model_state_dict(destination, get_model_state_dict(source))
    assert not list(source.buffers())
    assert not list(source.head.buffers(recurse=False))
