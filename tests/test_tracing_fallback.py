"""The fallback for torch builds that lack a private name used by `tracing`."""

import subprocess
import sys


def test_missing_private_torch_api_gives_the_same_results():
    program = """
import torch
del torch._C._len_torch_dispatch_stack, torch._log_softmax_backward_data
from occ_lightning import functional, tracing
z, y = torch.randn(9, 4, requires_grad=True), torch.randint(4, (9,))
actual, expected = functional.cross_entropy(z, y), torch.nn.functional.cross_entropy(z, y)
torch.testing.assert_close(*((x, torch.autograd.grad(x, z)) for x in (actual, expected)))
torch.testing.assert_close(functional.top_k(z, 2).indices, z.topk(2).indices)
assert not tracing.HAS_PRIVATE_API
"""
    subprocess.run([sys.executable, "-c", program], check=True)
