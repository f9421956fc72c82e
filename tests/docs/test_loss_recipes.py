"""The recipes of docs/losses.md, executed as printed, match dense float64 computations."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers.dense_layers import assert_close_with_gradients, create_layer_case
from helpers.doc_pages import run_python_blocks

from occ_lightning import functional

CLASS_COUNT = 301


@pytest.fixture(scope="module")
def recipes():
    return SimpleNamespace(**run_python_blocks("docs/losses.md"))


@pytest.fixture(params=[(24,), (4, 6)], ids=["rows", "sequences"])
def case(request):
    """A layer without a bias or ignored rows."""
    case = create_layer_case(0, (24, 16, CLASS_COUNT))
    input = case.input.detach().unflatten(0, request.param).requires_grad_()
    return case._replace(input=input, target=case.target.abs().view(request.param))


@pytest.mark.parametrize(("arc_margin", "cos_margin"), [(0.5, 0), (0, 0.35), (0.3, 0.2)])
def test_margin_loss_matches_dense(recipes, case, arc_margin, cos_margin):
    dense = case.to_float64()
    cosines = F.cosine_similarity(dense.input[..., None, :], dense.weight, dim=-1)
    is_target = F.one_hot(case.target, CLASS_COUNT)
    scores = 64 * (torch.cos(cosines.acos() + arc_margin * is_target) - cos_margin * is_target)
    expected = F.cross_entropy(scores.flatten(0, -2), case.target.flatten())
    actual = recipes.compute_margin_loss(*case[:2], case.target, 64, arc_margin, cos_margin)
    assert_close_with_gradients(actual, case, expected, dense)


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_margin_gradient_is_finite_for_features_parallel_to_target(recipes, case, uses_autocast):
    features = case.weight[case.target].detach().requires_grad_()
    with torch.autocast("cpu", enabled=uses_autocast):
        loss = recipes.compute_margin_loss(features, case.weight, case.target, arc_margin=0.5)
    loss.backward()
    assert features.grad.isfinite().all()


def test_distillation_loss_matches_dense(recipes, case):
    teacher_features = torch.randn(*case.target.shape, 8)
    teacher_weight = torch.randn(CLASS_COUNT, 8)
    teacher_scores = F.linear(teacher_features.double(), teacher_weight.double())
    is_truncated = teacher_scores < teacher_scores.topk(20).values[..., -1:]
    teacher_probs = teacher_scores.masked_fill(is_truncated, -torch.inf).softmax(-1)
    dense = case.to_float64()
    log_probs = F.linear(*dense[:2]).log_softmax(-1)
    expected = (teacher_probs.xlogy(teacher_probs) - teacher_probs * log_probs).sum(-1).mean()
    teacher_top_k = functional.linear_top_k(teacher_features, teacher_weight, 20)
    actual = recipes.compute_distillation_loss(*case[:2], *teacher_top_k)
    assert_close_with_gradients(actual, case, expected, dense)


@pytest.mark.parametrize("is_per_row", [False, True])
def test_mixup_loss_matches_dense(recipes, case, is_per_row):
    fraction = torch.rand(case.target.shape if is_per_row else ())
    targets = case.target, case.target.flip(0)
    first, second = (F.one_hot(target, CLASS_COUNT).double() for target in targets)
    soft_target = second.lerp(first, fraction[..., None].double())
    dense = case.to_float64()
    expected = F.cross_entropy(F.linear(*dense[:2]).flatten(0, -2), soft_target.flatten(0, -2))
    actual = recipes.compute_mixup_loss(*case[:2], *targets, fraction)
    assert_close_with_gradients(actual, case, expected, dense)


def compute_indexed_losses(recipes, case):
    margin_loss = recipes.compute_margin_loss(*case[:2], case.target, arc_margin=0.5)
    return margin_loss + recipes.compute_mixup_loss(*case[:2], case.target, case.target, 0.7)


def test_recipes_reject_ignored_target(recipes, case):
    target = torch.full_like(case.target, -100)
    with pytest.raises(IndexError):
        recipes.compute_margin_loss(*case[:2], target)
    with pytest.raises(IndexError):
        recipes.compute_mixup_loss(*case[:2], case.target, target, 0.7)


def test_recipes_give_same_dense_gradient_when_compiled(recipes, case):
    compiled = torch.compile(compute_indexed_losses, backend="aot_eager", fullgraph=True)
    (actual,) = torch.autograd.grad(compiled(recipes, case), case.weight)
    (expected,) = torch.autograd.grad(compute_indexed_losses(recipes, case), case.weight)
    assert not expected.is_sparse
    torch.testing.assert_close(actual, expected)


def create_causal_model(case, softcap):
    """Return a stand-in for a Hugging Face model, whose hidden states are rows of `case.input`."""
    return SimpleNamespace(
        base_model=lambda input_ids: SimpleNamespace(last_hidden_state=case.input[input_ids]),
        get_output_embeddings=lambda: case,
        config=SimpleNamespace(**({"final_logit_softcapping": softcap} if softcap else {})),
    )


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("accumulates", [False, True])
def test_causal_loss_matches_dense_loss_of_whole_batch(recipes, softcap, accumulates):
    case = create_layer_case(1, (CLASS_COUNT, 16, CLASS_COUNT))
    input_ids = torch.randint(CLASS_COUNT, (4, 9))
    labels = input_ids.masked_fill(torch.arange(9) >= torch.tensor([[9], [2], [1], [6]]), -100)
    dense = case.to_float64()
    scores = F.linear(dense.input[input_ids[:, :-1]], dense.weight, dense.bias)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    expected = F.cross_entropy(scores.transpose(1, 2), labels[:, 1:])

    model = create_causal_model(case, softcap)
    label_count = (labels[:, 1:] != -100).sum() if accumulates else None
    actual = sum(
        recipes.compute_causal_loss(model, labels[rows], label_count, input_ids=input_ids[rows])
        for rows in torch.arange(4).split(1 if accumulates else 4)
    )
    assert_close_with_gradients(actual, case, expected, dense)
