"""Where the output layer materializes its scores, an ignored NaN row affects no gradient."""

import math

import pytest
import torch
from helpers.dense_layers import create_layer_case
from torch.testing import assert_close

from occ_lightning import Codebook, CodeHead, functional

each_option = pytest.mark.parametrize(
    "options", [{}, {"softcap": 3.0, "z_loss_weight": 0.1}], ids=str
)


@pytest.fixture(params=[191, 192])
def case(request):
    case = create_layer_case(1, (9, 5, request.param))
    case.input.data[case.target == -100] = math.nan
    return case


def compute_loss(input, weight, bias, target, options):
    return functional.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def compute_expected_gradients(case, options):
    rows = case.target != -100
    loss = compute_loss(case.input[rows], case.weight, case.bias, case.target[rows], options)
    return torch.autograd.grad(loss, case[:3])


@each_option
def test_create_graph_ignores_nan_rows(case, options):
    actual = torch.autograd.grad(compute_loss(*case[:4], options), case[:3], create_graph=True)
    assert_close(actual, compute_expected_gradients(case, options))


@each_option
def test_function_transform_ignores_nan_rows(case, options):
    actual = torch.func.grad(compute_loss, argnums=(0, 1, 2))(*case[:4], options)
    assert_close(actual, compute_expected_gradients(case, options))


def test_function_transform_decodes_ignored_rows(case):
    case.target[0] = -100  # a finite row

    def compute_loss_and_classes(weight):
        return functional.linear_loss_and_decode(case.input, weight, case.target)

    expected_loss, expected_classes = compute_loss_and_classes(case.weight)
    gradient, classes = torch.func.grad(compute_loss_and_classes, has_aux=True)(case.weight)
    assert classes.tolist() == expected_classes.tolist()
    assert_close(gradient, torch.autograd.grad(expected_loss, case.weight)[0])


@pytest.mark.parametrize("codebook", [Codebook.one_hot(20), Codebook.binary(20)], ids=str)
def test_unfused_head_with_softcap_ignores_nan_rows(codebook):
    case, head = create_layer_case(1, (9, 5, 20)), CodeHead(5, codebook)
    (expected,) = torch.autograd.grad(head.loss(case.input, case.target, softcap=3.0), case.input)
    case.input.data[case.target == -100] = math.nan
    (actual,) = torch.autograd.grad(head.loss(case.input, case.target, softcap=3.0), case.input)
    assert_close(actual, expected)
    assert_close(torch.func.grad(head.loss)(case.input, case.target, softcap=3.0), expected)
