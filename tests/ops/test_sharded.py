"""Class-sharded DTensor logits on two processes."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel

from occ_lightning import functional


def compare_gradients(rank, store_path):
    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    outputs = torch.randn(8, 6, requires_grad=True)
    labels = torch.tensor([0, 5, 2, -100, 3, 3, 1, 4])
    targets = labels, distribute_tensor(labels, mesh, [Replicate()])
    loss_pairs = [
        (functional.cross_entropy, F.cross_entropy),
        (lambda *arguments: functional.loss_and_decode(*arguments)[0], F.cross_entropy),
        (functional.mse, functional.mse),
    ]
    for target, (sharded_loss, unsharded_loss) in product(targets, loss_pairs):
        sharded_outputs = distribute_tensor(outputs.detach(), mesh, [Shard(1)]).requires_grad_()
        with loss_parallel():
            (loss := sharded_loss(sharded_outputs, target)).backward()
        torch.testing.assert_close(loss.full_tensor(), unsharded_loss(outputs, labels))
        torch.testing.assert_close(
            sharded_outputs.grad.full_tensor(),
            *torch.autograd.grad(unsharded_loss(outputs, labels), outputs),
        )
    dist.destroy_process_group()


@pytest.mark.slow
def test_loss_parallel_gradient_matches_torch(tmp_path):
    torch.multiprocessing.spawn(compare_gradients, (tmp_path / "store",), nprocs=2)
