"""Compares `functional` with torch, and with direct implementations of the formulas."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers.random_cases import assert_within_rounding
from torch.testing import assert_close

from occ_lightning import Codebook, CodeLoss, functional

CODEBOOK = Codebook.constant_weight(7)


@pytest.mark.parametrize("shape", [(), (9,), (3, 4), (2, 3, 2, 2)])
@pytest.mark.parametrize("codebook", [None, CODEBOOK], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_cross_entropy_matches_torch_on_class_scores(device, shape, codebook, dtype):
    dim = min(1, len(shape))
    matrix = (codebook or Codebook.one_hot(7)).matrix.double()
    outputs = torch.randn(*shape, matrix.shape[1]).movedim(-1, dim).to(dtype)
    hard_target = torch.randint(7, shape)
    soft_target = torch.rand(*shape, 7).movedim(-1, dim).to(dtype)
    for (target, ignore_index), weight, reduction, smoothing in itertools.product(
        [
            (hard_target, -100),
            (hard_target, 2),
            (hard_target.byte()[..., None][..., 0], 300),
            (soft_target, -100),
        ],
        [None, torch.rand(7).to(dtype)],
        ["mean", "sum", "none"],
        [0.0, 0.2],
    ):
        options = {
            "reduction": reduction,
            "label_smoothing": smoothing,
            "ignore_index": ignore_index,
        }
        float64_outputs = outputs.double().detach().requires_grad_()
        expected = F.cross_entropy(
            (float64_outputs.movedim(dim, -1) @ matrix.T).movedim(-1, dim),
            target.double() if target is soft_target else target.long(),
            None if weight is None else weight.double(),
            **options,
        )
        device_outputs = outputs.to(device).detach().requires_grad_()
        weight = None if weight is None else weight.to(device)
        loss = functional.cross_entropy(
            device_outputs, target.to(device), weight, codebook=codebook, **options
        )
        assert loss.dtype == dtype
        assert loss.shape == expected.shape
        assert_within_rounding(loss.detach(), expected.detach())
        if not expected.isnan().any():
            (expected_gradient,) = torch.autograd.grad(expected.sum(), float64_outputs)
            assert_within_rounding(
                torch.autograd.grad(loss.sum(), device_outputs)[0], expected_gradient, scale=1
            )


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_soft_target_dtype_promotion_and_gradient_match_torch(device, dtypes):
    outputs, soft_target = (torch.rand(5, 3, device=device).to(dtype) for dtype in dtypes)
    assert (
        functional.cross_entropy(outputs, soft_target).dtype
        == F.cross_entropy(outputs, soft_target).dtype
    )
    assert (
        functional.cross_entropy(soft_target, outputs).dtype
        == F.cross_entropy(soft_target, outputs).dtype
    )
    soft_target.requires_grad_()
    expected = torch.autograd.grad(
        F.cross_entropy(outputs.to(soft_target.dtype), soft_target), soft_target
    )
    assert_close(
        torch.autograd.grad(functional.cross_entropy(outputs, soft_target), soft_target), expected
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("codebook", [Codebook.one_hot(7), CODEBOOK], ids=repr)
def test_mse_and_sigmoid_losses_match_formulas(device, codebook, smoothing):
    matrix = codebook.matrix.to(device)
    outputs = torch.randn(20, codebook.num_outputs, device=device)
    target = torch.arange(20, device=device) % 7
    weight = torch.rand(7, device=device)
    probs = (outputs @ matrix.T).softmax(1)
    soft_target = F.one_hot(target, 7) * (1 - smoothing) + smoothing / 7
    definitions = {
        ("mse", "softmax"): (probs - soft_target).square(),
        ("mse", "sigmoid"): (outputs.sigmoid() - soft_target @ matrix).square(),
        ("ce", "sigmoid"): F.binary_cross_entropy_with_logits(
            outputs, soft_target @ matrix, reduction="none"
        ),
    }
    if not smoothing:
        definitions["target_mse", "softmax"] = (1 - probs.gather(1, target[:, None])).square()
    for (loss, activation), terms in definitions.items():
        loss_options = {"loss": loss, "activation": activation}
        criterion = CodeLoss(codebook, weight=weight, label_smoothing=smoothing, **loss_options)
        assert_close(
            criterion(outputs, target), (terms.sum(1) * weight[target]).sum() / weight[target].sum()
        )
        if loss != "target_mse":
            assert_close(
                CodeLoss(codebook, **loss_options)(outputs, soft_target), terms.sum(1).mean()
            )


def test_decoders_match_formulas(device):
    outputs, matrix = torch.randn(500, 5, device=device), CODEBOOK.matrix.to(device)
    for decoder, expected in {
        "likelihood": (outputs @ matrix.T).argmax(1),
        "euclidean": (outputs.sigmoid()[:, None] - matrix).square().sum(2).argmin(1),
        "hamming": ((outputs > 0)[:, None] != matrix).sum(2).argmin(1),
    }.items():
        assert torch.equal(functional.decode(outputs, codebook=CODEBOOK, decoder=decoder), expected)
        _, classes = functional.loss_and_decode(
            outputs, expected, codebook=CODEBOOK, decoder=decoder
        )
        assert torch.equal(classes, expected)


def test_functions_match_worked_example(device, worked_example):
    probabilities, target, (error, ce, mse) = worked_example
    outputs, target = probabilities.log().to(device), target.to(device)
    assert float(functional.cross_entropy(outputs, target)) == pytest.approx(ce, abs=1e-6)
    assert float(functional.mse(outputs, target)) == pytest.approx(mse, abs=1e-6)
    assert float((functional.decode(outputs) != target).float().mean()) == pytest.approx(error)


OUTPUTS = torch.zeros(4, 3)
TARGET = torch.zeros(4, dtype=torch.long)
SOFT_TARGET = torch.full((4, 3), 1 / 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((OUTPUTS, TARGET[:3]), {}, r"`target` must have shape \(4,\)"),
        ((OUTPUTS, TARGET.float()), {}, "class indices as an integer tensor"),
        ((OUTPUTS, TARGET.bool()), {}, "torch.bool"),
        ((OUTPUTS, None), {}, "`target` must be a tensor"),
        ((OUTPUTS.long(), TARGET), {}, "torch.int64"),
        ((OUTPUTS.numpy(), TARGET), {}, "`input` must be a tensor"),
        ((OUTPUTS, TARGET, torch.ones(2)), {}, r"`weight` must have shape \(3,\)"),
        ((OUTPUTS, TARGET), {"codebook": CODEBOOK}, "has 3 outputs, but `codebook` has 5"),
        ((OUTPUTS, TARGET), {"codebook": torch.eye(3)}, "must be a Codebook"),
        ((OUTPUTS, TARGET), {"loss": "hinge"}, "ce, mse, target_mse, .*'hinge'"),
        ((OUTPUTS, TARGET), {"activation": "relu"}, "softmax, sigmoid"),
        ((OUTPUTS, TARGET), {"reduction": "avg"}, "mean, sum, none"),
        ((OUTPUTS, TARGET), {"decoder": "nearest"}, "likelihood, euclidean, hamming"),
        ((OUTPUTS, TARGET), {"label_smoothing": 1.5}, "between 0 and 1"),
        ((OUTPUTS, SOFT_TARGET), {"ignore_index": 1}, "ignore_index"),
        ((OUTPUTS, SOFT_TARGET, torch.ones(3)), {"loss": "mse"}, "requires softmax cross-entropy"),
        ((OUTPUTS, SOFT_TARGET), {"loss": "target_mse"}, "integer class indices"),
        (
            (OUTPUTS, TARGET),
            {"loss": "target_mse", "label_smoothing": 0.1},
            "`label_smoothing` must be 0",
        ),
        ((OUTPUTS, TARGET), {"loss": "target_mse", "activation": "sigmoid"}, "every output to 1"),
    ],
)
def test_invalid_argument_raises_descriptive_error(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        functional.loss_and_decode(*arguments, **options)


def test_imports_do_not_load_unused_dependencies():
    program = """
import sys, occ_lightning
assert "torch" not in sys.modules
from occ_lightning import Codebook, CodeLoss, functional
assert not {"torchmetrics", "lightning", "torchvision", "torch._dynamo"} & set(sys.modules)
from occ_lightning import metrics
assert "lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
