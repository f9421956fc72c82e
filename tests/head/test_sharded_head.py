"""A CodeHead whose last layer is sharded by class, alone and under `ModelParallelStrategy`."""

import copy
import os
import re
from itertools import product
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from helpers.processes import CollectiveRecorder, distribute_copy, gather_tensor, run_processes
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from occ_lightning import Codebook, CodeHead

PAGE = Path(__file__).parents[2] / "docs/sharding.md"
HEAD_FACTORIES = [
    lambda: CodeHead(8, Codebook.one_hot(1001)),
    lambda: CodeHead(8, Codebook.one_hot(11)),
    lambda: CodeHead.learnt(8, 1001, 4),
]


def shard_head(head, mesh, replicates_other_layers=False):
    head = copy.deepcopy(head)
    for layer in head.children() if replicates_other_layers else [head.last_layer]:
        placements = [Replicate()] * mesh.ndim
        if layer is head.last_layer:
            placements[-1] = Shard(0)
        for name, parameter in [*layer.named_parameters()]:
            setattr(layer, name, nn.Parameter(distribute_copy(parameter, mesh, placements)))
    return head


def call_methods(head, features, target, excluded):
    results = [
        head.loss(features, target, label_smoothing=0.1),
        head.loss(features, target, loss="mse", reduction="none"),
        head.logsumexp(features, excluded_classes=excluded),
        *head.predict(features, 3),
        *head.predict(features, 3, excluded_classes=excluded),
        head.get_target_rank(features, target, excluded_classes=excluded),
    ]
    return [gather_tensor(result) for result in results]


def check_methods_match_an_unsharded_head(mesh):
    for create_head, placements in product(HEAD_FACTORIES, [None, [Shard(0)]]):
        head = create_head()
        head.temperature = 1.7
        sharded_head = shard_head(head, mesh, replicates_other_layers=placements is not None)
        assert sharded_head.is_fused
        # torch's Linear, which a learnt head calls, rejects unevenly sharded 3-D features.
        shape = (3, 2) if head.last_layer is head.linear else (5,)
        batch = torch.randn(*shape, 8), torch.randint(11, shape), torch.randint(-3, 11, (*shape, 4))
        sharded_batch = [distribute_copy(tensor, mesh, placements) for tensor in batch]
        with CollectiveRecorder() as recorder:
            call_methods(sharded_head, *sharded_batch)
        assert max(recorder.sizes) < 500  # the size of a shard's bias
        actual, expected = call_methods(sharded_head, *sharded_batch), call_methods(head, *batch)
        assert_close(actual, expected)
        with torch.inference_mode():
            assert_close(call_methods(sharded_head, *sharded_batch), expected)
        for results in actual, expected:
            sum(result.sum() for result in results[:3]).backward()
        gradients = [gather_tensor(parameter.grad) for parameter in sharded_head.parameters()]
        assert_close(gradients, [parameter.grad for parameter in head.parameters()])


def check_compiled_loss_stays_fused(_):
    mesh = init_device_mesh("cpu", (2, 1))  # the rows are on the other dimension
    head, graphs = HEAD_FACTORIES[0](), []
    sharded_head = shard_head(head, mesh)

    def record_graph(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compute_loss = torch.compile(sharded_head.loss, backend=record_graph, fullgraph=True)
    for row_count in 5, 8, 11:  # the second size recompiles with dynamic shapes
        batch = torch.randn(row_count, 8), torch.randint(1001, (row_count,))
        actual = compute_loss(*(distribute_copy(x, mesh, [Shard(0), Replicate()]) for x in batch))
        expected = head.loss(*batch)
        actual.backward()
        expected.backward()
        assert_close(actual.full_tensor(), expected)
        assert_close(sharded_head.linear.weight.grad.full_tensor(), head.linear.weight.grad)
    assert all("occ_lightning.linear_statistics" in graph for graph in graphs)


def check_methods_that_need_all_scores(mesh):
    head, features = CodeHead(8, Codebook.one_hot(12), decoder="median"), torch.randn(4, 8)
    sharded_head = shard_head(head, mesh)
    for method in sharded_head.log_probs, sharded_head.predict:
        with pytest.raises(ValueError, match="requires `features` to be a DTensor"):
            method(features)
    with pytest.raises(ValueError, match="`to_bits` requires the weights of all classes"):
        sharded_head.to_bits(8, features)
    replicated = distribute_copy(features, mesh, [Replicate()])
    assert_close(sharded_head.log_probs(replicated).full_tensor(), head.log_probs(features))
    assert_close([*map(gather_tensor, sharded_head.predict(replicated))], head.predict(features))


def check_fsdp_shards_are_not_used_for_different_rows(mesh):
    network = fully_shard(nn.Sequential(HEAD_FACTORIES[0]()), mesh=mesh)
    features = torch.randn(mesh.size(), 4, 8)[dist.get_rank()]
    with pytest.raises(ValueError, match="with FSDP2, use the weight inside"):
        network[0].loss(features, torch.arange(4))


def run_checks(checks):
    for check in checks:
        check(init_device_mesh("cpu", (dist.get_world_size(),)))


@pytest.mark.slow
def test_checks_pass_on_two_processes(tmp_path):
    checks = [
        check_methods_match_an_unsharded_head,
        check_compiled_loss_stays_fused,
        check_methods_that_need_all_scores,
        check_fsdp_shards_are_not_used_for_different_rows,
    ]
    run_processes(tmp_path, (2, run_checks, checks))


def run_page(module_name):
    """Run the Python blocks of the page, and return the names that they define."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # Lightning then starts no processes
    namespace = {"__name__": module_name}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(block, PAGE.name, "exec"), namespace)
    return namespace


def create_trainer(epoch_count, is_distributed_checkpoint=True):
    process_count = dist.get_world_size()
    return L.Trainer(
        accelerator="cpu",
        devices=process_count,
        strategy=ModelParallelStrategy(1, process_count, is_distributed_checkpoint),
        max_epochs=epoch_count,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def create_loader():
    generator = torch.Generator().manual_seed(1)
    features = torch.randn(8, 32, generator=generator)
    return DataLoader(TensorDataset(features, torch.randint(10_001, (8,), generator=generator)), 8)


def create_model(namespace, head_type, seed):
    torch.manual_seed(seed)
    model = namespace["ShardedClassifier"]()
    if head_type == "one_hot":
        model.head = CodeHead(32, Codebook.one_hot(10_001))
    return model


def train_unsharded_head(namespace, head_type, step_count):
    model = create_model(namespace, head_type, seed=0)
    optimizer, (batch,) = model.configure_optimizers(), create_loader()
    for _ in range(step_count):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    model.head.temperature = 1.7
    return model.head


def compare_heads(sharded_head, expected_head):
    assert isinstance(sharded_head.last_layer.weight, DTensor)
    state = {key: gather_tensor(value) for key, value in sharded_head.state_dict().items()}
    # Adam's step is about 0.01, and amplifies the rounding of a gradient near 0.
    assert_close(state, expected_head.state_dict(), rtol=0, atol=1e-3)


CHECKPOINT_CASES = [("learnt", True), ("one_hot", True), ("learnt", False)]


def save_checkpoints():
    namespace = run_page("__main__")
    assert namespace["trainer"].callback_metrics["mrr"] > 0
    for index, (head_type, is_distributed_checkpoint) in enumerate(CHECKPOINT_CASES):
        model = create_model(namespace, head_type, seed=0)
        model.head.temperature = 1.7
        trainer = create_trainer(1, is_distributed_checkpoint)
        trainer.fit(model, create_loader())
        trainer.save_checkpoint(f"{index}.ckpt")
        compare_heads(model.head, train_unsharded_head(namespace, head_type, 1))


def resume_checkpoints():
    namespace = run_page("page")
    for index, (head_type, _) in enumerate(CHECKPOINT_CASES):
        model = create_model(namespace, head_type, seed=1)
        create_trainer(2).fit(model, create_loader(), ckpt_path=f"{index}.ckpt")
        compare_heads(model.head, train_unsharded_head(namespace, head_type, 2))
    model = create_model(namespace, "learnt", seed=1)
    model.load_state_dict(torch.load("2.ckpt")["state_dict"])
    assert model.head.temperature == 1.7
    (metrics,) = create_trainer(1).validate(model, create_loader(), "0.ckpt", verbose=False)
    ranks = train_unsharded_head(namespace, "learnt", 1).get_target_rank(
        *next(iter(create_loader()))
    )
    assert metrics["mrr"] == pytest.approx(ranks.reciprocal().mean().item(), rel=0.01)


@pytest.mark.slow
def test_checkpoint_of_two_processes_resumes_on_three(tmp_path):
    run_processes(tmp_path, (2, save_checkpoints), (3, resume_checkpoints))
