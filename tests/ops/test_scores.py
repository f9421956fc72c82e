"""Scores and rankings from torch operators, which is the path that a GPU uses."""

import pytest
import torch
import torch.nn.functional as F
from helpers.random_cases import create_extreme_outputs, create_random_codebook
from torch.testing import assert_close

from occ_lightning import Codebook, functional
from occ_lightning.ops import Options, evaluate, reference, scores, wide_codes

CODEBOOK = create_random_codebook(300, 40)
UNUSED_OUTPUT_CODEBOOK = Codebook(F.pad(CODEBOOK.matrix, (1, 0)))  # output 0 is 0 in every codeword


def test_infinite_output_does_not_affect_classes_with_zero_bit():
    outputs, matrix = create_extreme_outputs(400, 40), CODEBOOK.matrix
    expected = scores.compute_class_scores(outputs, matrix)
    actual = F.linear(*scores.create_score_operands(outputs, CODEBOOK))
    is_nan_row = expected.isnan().any(1)
    assert torch.equal(actual.isnan().any(1), is_nan_row)
    assert expected[~is_nan_row].isinf().any()
    assert_close(actual[~is_nan_row], expected[~is_nan_row])


def test_row_with_nan_loss_has_nan_gradient():
    outputs = torch.randn(3, 40)
    outputs[0], outputs[1, :2] = torch.nan, torch.tensor([torch.inf, -torch.inf])
    actual = F.linear(*scores.create_score_operands(outputs.requires_grad_(), CODEBOOK))
    F.cross_entropy(actual, torch.arange(3)).backward()
    assert outputs.grad.isnan().all(1).tolist() == [True, True, False]


def test_reduced_precision_matmul_does_not_change_scores(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    outputs = torch.randn(200, 40, requires_grad=True)
    input, weight = scores.create_score_operands(outputs, CODEBOOK)
    assert torch.equal(input.bfloat16().float(), input)
    actual = F.linear(input.double(), weight.double())
    assert_close(actual, outputs.double() @ CODEBOOK.matrix.double().T, rtol=1e-12, atol=1e-12)
    assert_close(
        torch.autograd.grad(actual.sum(), outputs)[0], CODEBOOK.matrix.sum(0).expand(200, -1)
    )


@pytest.mark.parametrize("k", [1, 2, 7, 300])
def test_top_k_breaks_ties_by_class_index(device, k):
    outputs = torch.randint(-1, 2, (50, 40)).float().to(device)
    expected = (outputs @ CODEBOOK.matrix.T.to(device)).argsort(descending=True, stable=True)[:, :k]
    assert torch.equal(functional.top_k(outputs, k, codebook=CODEBOOK)[1], expected)


def test_compiled_graph_creates_each_codebook_representation():
    codebook = Codebook.binary(500)

    def compute_results(outputs, target):
        loss = functional.cross_entropy(outputs, target, codebook=codebook)
        return (
            loss,
            functional.log_probs(outputs, codebook=codebook),
            functional.top_k(outputs, 3, codebook=codebook),
        )

    outputs, target = torch.randn(6, 9), torch.rand(6, 500).softmax(1)
    assert_close(
        torch.compile(compute_results, fullgraph=True, backend="aot_eager")(outputs, target),
        compute_results(outputs, target),
    )


def create_nonfinite_unused_outputs():
    outputs = torch.randn(12, 41).mul(8).round().div(8)
    outputs[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    outputs[1, 5], outputs[3, 5] = -torch.inf, torch.nan
    return outputs


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nonfinite_unused_output_does_not_affect_log_probs(device, is_compiled):
    """Cover the matmul path, which compiled code uses on a CPU too."""
    outputs = create_nonfinite_unused_outputs()

    def rank_classes(outputs):
        options = {"codebook": UNUSED_OUTPUT_CODEBOOK}
        top_k_results = [tuple(functional.top_k(outputs, k, **options)) for k in (1, 3, 33)]
        return functional.log_probs(outputs, **options), top_k_results

    expected = rank_classes(outputs)
    assert expected[0].isnan().any(1).nonzero().tolist() == [[3]]
    if is_compiled:
        torch.compiler.reset()
        rank_classes = torch.compile(rank_classes, fullgraph=True, backend="aot_eager")
    assert_close(rank_classes(outputs.to(device)), expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize("decoder", ["likelihood", "hamming"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("top_k", "decode"), [(1, False), (1, True), (3, True)])
def test_wide_code_with_nan_in_unused_output_matches_reference(
    kernel, decoder, activation, top_k, decode
):
    outputs, codebook = create_nonfinite_unused_outputs(), UNUSED_OUTPUT_CODEBOOK
    target = functional.decode(outputs.nan_to_num(0, 0, -9), codebook=codebook, decoder=decoder)
    target[3] = -100
    options = Options("ce", activation, "none", -100, 0.0, decoder, decode, True, top_k)
    expected = reference.evaluate(outputs, target, None, codebook.packed, options, torch.float32)
    arguments = outputs.to(kernel), target.to(kernel), None, codebook, options
    for actual in evaluate(*arguments), wide_codes.evaluate(*arguments):
        assert_close(actual, expected, equal_nan=True, check_device=False, rtol=1e-5, atol=1e-5)
