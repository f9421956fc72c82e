"""Ranks, exclusions and the loss options of `CodeHead`, for every type of code."""

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import compute_dense_ranks, compute_dense_top_k

from occ_lightning import Codebook, CodeHead


def create_hooked_head():
    head = CodeHead(6, Codebook.one_hot(300))
    head.register_forward_hook(lambda module, inputs, outputs: -outputs)
    return head


HEADS = {
    "small_one_hot": lambda: CodeHead(6, Codebook.one_hot(30)),
    "fused_one_hot": lambda: CodeHead(6, Codebook.one_hot(300)),
    "hooked_one_hot": create_hooked_head,
    "binary": lambda: CodeHead(6, Codebook.binary(300)),
    "constant_weight": lambda: CodeHead(6, Codebook.constant_weight(40)),
    "hadamard": lambda: CodeHead(6, Codebook.hadamard(64)),
    "learnt": lambda: CodeHead.learnt(6, 300, 4),
}


@pytest.fixture(params=HEADS)
def head(request, device):
    head = HEADS[request.param]().to(device)
    head.temperature = 2.0
    return head


def compute_scores(head, features):
    return head.logits(head(features)).cpu().double() @ head.codebook.matrix.double().T


def test_rank_and_prediction_skip_excluded_classes(head, device):
    features, class_count = torch.randn(20, 6, device=device), head.codebook.num_classes
    scores = compute_scores(head, features).detach()
    target = torch.randint(class_count, (20,))
    target[3] = -100
    excluded = torch.cat([scores.topk(3).indices, torch.randint(-5, class_count, (20, 4))], 1)
    ranks = head.get_target_rank(features, target.to(device), excluded_classes=excluded.to(device))
    assert ranks.tolist() == compute_dense_ranks(scores, target, excluded).tolist()
    probabilities, classes = head.predict(
        features.view(4, 5, 6), 5, excluded_classes=excluded.view(4, 5, 7).to(device)
    )
    expected_log_probs, expected_classes = compute_dense_top_k(scores / 2, 5, excluded)
    assert classes.tolist() == expected_classes.view(4, 5, 5).tolist()
    torch.testing.assert_close(probabilities.cpu(), expected_log_probs.exp().view(4, 5, 5).float())


def test_softcap_z_loss_and_logsumexp_apply_to_class_scores(head, device):
    features = torch.randn(20, 6, device=device)
    target = torch.randint(head.codebook.num_classes, (20,))
    scores = 1.5 * torch.tanh(compute_scores(head, features) / 1.5)
    expected = F.cross_entropy(scores, target) + 0.1 * scores.logsumexp(1).square().mean()
    actual = head.loss(features, target.to(device), softcap=1.5, z_loss_weight=0.1)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    parameters = list(head.parameters())
    gradients = torch.autograd.grad(actual, parameters)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, parameters))
    logsumexp = head.logsumexp(features, softcap=1.5)
    torch.testing.assert_close(logsumexp.cpu(), scores.logsumexp(1).float())


def test_exclusions_require_the_likelihood_decoder():
    head = CodeHead(6, Codebook.binary(10), decoder="hamming")
    with pytest.raises(ValueError, match="got 'hamming'"):
        head.predict(torch.randn(1, 6), excluded_classes=torch.tensor([[1]]))
