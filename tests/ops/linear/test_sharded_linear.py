"""An output layer that is sharded by class on gloo processes, against dense float64.

Starting processes is slow, so each test runs several `check_` functions in one launch.
"""

import math
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers.dense_layers import (
    LayerCase,
    compute_dense_ranks,
    compute_dense_scores,
    compute_dense_top_k,
    create_exclusion_mask,
    create_layer_case,
)
from helpers.processes import CollectiveRecorder, distribute_copy, gather_tensor, run_processes
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing import assert_close

from occ_lightning import functional
from occ_lightning.ops import Options, linear, reference
from occ_lightning.ops.linear import class_scores, local, sharded
from occ_lightning.ops.options import Layer


class Layout(NamedTuple):
    mesh: object
    classes: list
    rows: list | None = None  # None means a plain input
    has_plain_indices: bool = False

    def distribute_case(self, case):
        index_placements = None if self.has_plain_indices else self.rows
        placements = self.rows, self.classes, self.classes, index_placements, index_placements
        tensors = zip(case, placements, strict=True)
        return LayerCase(*(distribute_copy(x, self.mesh, placement) for x, placement in tensors))


def list_layouts(mesh):
    return [
        Layout(mesh, [Shard(0)]),
        Layout(mesh, [Shard(0)], [Replicate()], has_plain_indices=True),
        Layout(mesh, [Shard(0)], [Shard(0)]),
    ]


def call_function(function, case, *arguments, **options):
    return function(case.input, case.weight, *arguments, linear_bias=case.bias, **options)


call_logsumexp = partial(call_function, functional.linear_logsumexp)
call_top_k = partial(call_function, functional.linear_top_k)


def call_loss(case, **options):
    return call_function(functional.linear_cross_entropy, case, case.target, **options)


def call_rank(case, **options):
    return call_function(functional.linear_target_rank, case, case.target, **options)


def compare_result(actual, expected, case):
    """Compare the values, and check that `actual` is sharded as the rows of `case.input` are."""
    assert isinstance(actual, DTensor) == isinstance(case.input, DTensor)
    if isinstance(actual, DTensor):
        is_per_row = actual.shape[:1] == case.input.shape[:1]
        replicated = (Replicate(),) * actual.device_mesh.ndim
        assert actual.placements == (case.input.placements if is_per_row else replicated)
    actual = gather_tensor(actual.detach()).to(expected.dtype)
    assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def compare_with_gradients(actual, case, expected, expected_case):
    compare_result(actual, expected, case)
    upstream = torch.randn(expected.shape).where(expected.isfinite(), 0)
    gradients = torch.autograd.grad(gather_tensor(actual), case.get_parameters(), upstream)
    expected_gradients = torch.autograd.grad(
        expected, expected_case.get_parameters(), upstream.double(), retain_graph=True
    )
    for tensor, gradient, expected_gradient in zip(
        case.get_parameters(), gradients, expected_gradients, strict=True
    ):
        assert getattr(gradient, "placements", None) == getattr(tensor, "placements", None)
        assert_close(gather_tensor(gradient).double(), expected_gradient, rtol=1e-4, atol=1e-4)


def compare_losses(layout, plain_case, all_options):
    case, expected_case = layout.distribute_case(plain_case), plain_case.to_float64()
    class_weight = torch.rand(len(plain_case.weight)) + 0.1
    for options in all_options:
        weight = class_weight if options.label_smoothing else None
        scores = compute_dense_scores(expected_case, options.softcap or None)
        expected = reference.evaluate(
            scores, plain_case.target, weight, None, options, torch.float64
        )
        if options.z_loss_weight:
            z_loss = scores.logsumexp(1)[plain_case.target >= 0].square().mean()
            expected = expected._replace(loss=expected.loss + options.z_loss_weight * z_loss)
        actual = linear.evaluate(Layer(*case[:3]), case.target, weight, options)
        compare_with_gradients(actual.loss, case, expected.loss, expected_case)
        if options.decode:
            compare_result(actual.classes, expected.classes, case)
            assert_close(gather_tensor(actual.totals), expected.totals, rtol=1e-5, atol=1e-5)


def compare_rankings(layout, plain_case, all_k):
    case, expected_case = layout.distribute_case(plain_case), plain_case.to_float64()
    scores, class_count = compute_dense_scores(expected_case), len(plain_case.weight)
    for excluded, plain_excluded in (None, None), (case.excluded, plain_case.excluded):
        expected_ranks = compute_dense_ranks(scores, plain_case.target, plain_excluded)
        compare_result(call_rank(case, excluded_classes=excluded), expected_ranks, case)
        for k in all_k:
            expected, expected_classes = compute_dense_top_k(scores, k, plain_excluded)
            log_probs, classes = call_top_k(case, k, excluded_classes=excluded)
            compare_result(classes, expected_classes, case)
            compare_with_gradients(log_probs, case, expected, expected_case)
            with torch.no_grad():
                compare_result(call_top_k(case, k, excluded_classes=excluded)[0], expected, case)
    mask = create_exclusion_mask(plain_case.excluded, class_count)
    expected = scores.masked_fill(mask, -math.inf).logsumexp(1)
    actual = call_logsumexp(case, excluded_classes=case.excluded)
    compare_with_gradients(actual, case, expected, expected_case)


LOSS_OPTIONS = [
    Options("ce", decode=True, totals=True),
    Options("ce", reduction="none", label_smoothing=0.2),
    Options("ce", label_smoothing=0.1, softcap=2.5, z_loss_weight=0.1),
    Options("mse", reduction="sum", label_smoothing=0.1),
    Options("target_mse", reduction="none"),
]


def check_losses(mesh):
    # On three processes, the shards have 193, 193 and 191 classes; 2, 2 and 0; and 1, 1 and 0.
    for layout, (seed, class_count) in product(list_layouts(mesh), enumerate([577, 4, 2])):
        compare_losses(layout, create_layer_case(seed, (7, 5, class_count)), LOSS_OPTIONS)
    tied_case = create_layer_case(3, (7, 2, 577), has_ties=True)
    compare_losses(list_layouts(mesh)[0], tied_case, LOSS_OPTIONS[:1])


def check_rankings(mesh):
    for seed, layout in enumerate(list_layouts(mesh)):
        compare_rankings(layout, create_layer_case(seed, (7, 5, 577)), [10])
        compare_rankings(layout, create_layer_case(seed + 1, (7, 3, 577), has_ties=True), [1, 577])


def check_top_k_gathers_candidates_in_chunks(mesh):
    plain_case, k = create_layer_case(1, (7, 5, 577)), 10
    for layout, chunk_size in zip(list_layouts(mesh), [0, 3, 7], strict=True):
        with mock.patch.object(sharded, "_MAX_CANDIDATES", chunk_size * mesh.size() * k):
            compare_rankings(layout, plain_case, [k])
    case = list_layouts(mesh)[0].distribute_case(create_layer_case(1, (50, 5, 577)))
    with mock.patch.object(sharded, "_MAX_CANDIDATES", 90), CollectiveRecorder() as recorder:
        call_top_k(case, k)
    assert max(recorder.sizes) < 50 * k


def check_unused_nan_row_affects_no_gradient(mesh):
    plain_case = create_layer_case(1, (4, 3, 600))
    plain_case.input.data[1] = math.nan  # an ignored row
    case = list_layouts(mesh)[0].distribute_case(plain_case)
    class_weight = torch.ones(600, requires_grad=True)  # selects the dense fallback

    def compute_gradients(case):
        loss = call_loss(case, weight=class_weight, label_smoothing=0.1)
        total = loss + call_top_k(case, 3).values[case.target >= 0].sum()
        return [*map(gather_tensor, torch.autograd.grad(total, case.get_parameters()))]

    assert_close(compute_gradients(case), compute_gradients(plain_case))


def check_shards_without_finite_scores(mesh):
    for class_count, layout in zip([4, 600, 11], list_layouts(mesh), strict=True):
        case = create_layer_case(1, (4, 3, class_count), has_ties=True)
        shard_size = -(-class_count // mesh.size())
        case.bias.data[:shard_size] = -math.inf
        excluded = torch.full((4, class_count), -(2**63))
        excluded[0, :-1] = torch.arange(class_count - 1)
        compare_rankings(layout, case._replace(excluded=excluded), [3, class_count])
        excluded[1] = torch.arange(class_count)
        case = layout.distribute_case(case._replace(excluded=excluded))
        log_probs, classes = map(gather_tensor, call_top_k(case, 2, excluded_classes=case.excluded))
        assert classes[1].tolist() == [-1, -1]
        assert gather_tensor(call_logsumexp(case, excluded_classes=case.excluded))[1] == -math.inf
        log_probs.nan_to_num(0, 0, 0).sum().backward()
        assert gather_tensor(case.weight.grad).isfinite().all()


def check_duplicate_real_valued_classes_tie(mesh):
    case = create_layer_case(0, (9, 50, 200))
    # Each shard has a different log-sum-exp, and the same first 100 classes.
    weight = torch.cat([torch.cat([case.weight[:100], torch.randn(100, 50) / 9]) for _ in range(3)])
    case = case._replace(weight=weight.detach())
    _, expected = compute_dense_top_k(compute_dense_scores(case.to_float64()), 9)
    case = list_layouts(mesh)[0].distribute_case(case)
    classes = call_top_k(case, 9).indices
    assert classes.tolist() == expected.tolist()
    assert call_rank(case._replace(target=classes[:, 4])).unique().tolist() == [5]


def check_nan_scores(mesh):
    layout, plain_case = list_layouts(mesh)[0], create_layer_case(1, (4, 3, 600))
    plain_case.bias.data[599] = math.nan
    case = layout.distribute_case(plain_case)
    with torch.no_grad():
        assert_close(call_top_k(case, 3), call_top_k(plain_case, 3), equal_nan=True)
    assert call_rank(case).tolist() == call_rank(plain_case).tolist()
    loss, classes = call_function(functional.linear_loss_and_decode, case, case.target)
    assert loss.isnan()
    assert classes.tolist() == [-1] * 4
    plain_case = create_layer_case(1, (4, 3, 600))
    plain_case.input.data[1] = math.nan  # an ignored row
    case = layout.distribute_case(plain_case)
    call_function(functional.linear_loss_and_decode, case, case.target)[0].backward()
    assert case.input.grad.isfinite().all()


def compute_all_results(case):
    return (
        call_logsumexp(case, softcap=5.0, excluded_classes=case.excluded),
        call_loss(case, reduction="none"),
        call_loss(case, softcap=5.0, z_loss_weight=0.01),
        *call_top_k(case, 4, excluded_classes=case.excluded),
        call_rank(case, excluded_classes=case.excluded),
    )


def compute_results_and_gradients(case, function=compute_all_results):
    results = [gather_tensor(result) for result in function(case)]
    total = sum(result.sum() for result in results[:4])
    return results, [*map(gather_tensor, torch.autograd.grad(total, case.get_parameters()))]


def compare_with_one_process(layout, case, function=compute_all_results, **tolerances):
    actual = compute_results_and_gradients(layout.distribute_case(case), function)
    assert_close(actual, compute_results_and_gradients(case), **tolerances)


def reshape_rows(case, shape):
    rows = {name: getattr(case, name).detach() for name in ("input", "target", "excluded")}
    case = case._replace(
        **{name: x[: math.prod(shape)].reshape((*shape, *x.shape[1:])) for name, x in rows.items()}
    )
    case.input.requires_grad_()
    return case


def check_row_shapes(mesh):
    case = create_layer_case(1, (20, 4, 30))
    for shape, rows in ((), None), ((0,), [Shard(0)]), ((4, 5), [Shard(0)]), ((4, 5), [Shard(1)]):
        layout = Layout(mesh, [Shard(0)], rows)
        compare_with_one_process(layout, reshape_rows(case, shape), equal_nan=True)


def check_plain_bias_and_trainable_class_weights(mesh):
    plain_case, weight = create_layer_case(1, (7, 4, 4)), torch.rand(4, requires_grad=True)
    case = list_layouts(mesh)[0].distribute_case(plain_case)._replace(bias=plain_case.bias)
    actual, expected = (
        torch.autograd.grad(call_loss(x, weight=weight, label_smoothing=0.3), [x.bias, weight])
        for x in (case, plain_case)
    )
    assert_close(actual, expected)
    sharded_weight = distribute_copy(weight.detach(), mesh, [Shard(0)])
    assert_close(call_loss(case, weight=sharded_weight), call_loss(plain_case, weight=weight))


def check_autocast_and_bfloat16(mesh):
    layout, tolerances = list_layouts(mesh)[2], {"rtol": 0.03, "atol": 0.05}
    with torch.autocast("cpu", torch.bfloat16):
        case = create_layer_case(3, (7, 4, 600), has_ties=True)
        compare_with_one_process(layout, case, **tolerances)
    case = create_layer_case(3, (7, 4, 600), dtype=torch.bfloat16, has_ties=True)
    compare_with_one_process(layout, case, **tolerances)


def check_compiled_calls(mesh):
    function = torch.compile(compute_all_results, backend="aot_eager", fullgraph=True)
    compare_with_one_process(list_layouts(mesh)[0], create_layer_case(1, (7, 4, 577)), function)


def check_nothing_is_gathered_or_materialized(mesh):
    plain_case = create_layer_case(1, (7, 16, 6001))
    for layout in list_layouts(mesh):
        case = layout.distribute_case(plain_case)
        with mock.patch.object(local, "compute_scores", wraps=local.compute_scores) as spy:
            compute_results_and_gradients(case)
        assert not spy.called
        with CollectiveRecorder() as recorder:
            sum(gather_tensor(result).sum() for result in compute_all_results(case)[:4]).backward()
        assert 0 < max(recorder.sizes) <= 9 * 16  # the padded input; a shard's bias has 1,999
    with CollectiveRecorder() as recorder:
        case.weight.full_tensor()
    assert max(recorder.sizes) >= plain_case.weight.numel()


def check_errors_are_raised_on_every_process(mesh):
    plain_case, rank = create_layer_case(1, (7, 3, 30)), dist.get_rank()
    plain_layout, _, row_layout = list_layouts(mesh)
    target, excluded = plain_case.target.clone(), plain_case.excluded.clone()
    target[6], excluded[6, 0] = 30, 31  # only the last process has this row
    for layout in plain_layout, row_layout:
        case = layout.distribute_case(plain_case._replace(target=target, excluded=excluded))
        for call in call_loss, call_rank:
            with pytest.raises(IndexError, match="target 30 is out of bounds for 30 classes"):
                call(case)
        with pytest.raises(IndexError, match="`excluded_classes` entry 31"):
            call_top_k(case, 1, excluded_classes=case.excluded)
    case = plain_layout.distribute_case(plain_case)
    for name, value in [
        ("target", target if rank == 1 else case.target),
        ("input", case.input.roll(rank, 0)),
        ("input", case.input[rank:]),
    ]:
        with pytest.raises(ValueError, match=f"`{name}` is a plain tensor, so it must be the same"):
            call_loss(case._replace(**{name: value}))
    assert call_loss(case._replace(input=case.input * (1 + 1e-6 * rank))).isfinite()
    with pytest.raises(RuntimeError, match="`create_graph=True` is not supported"):
        torch.autograd.grad(call_loss(case), case.input, create_graph=True)
    weight = DTensor.from_local(
        torch.ones(9 + 3 * (rank == 0), 3), mesh, [Shard(0)], shape=(30, 3), stride=(3, 1)
    )
    with pytest.raises(ValueError, match=r"to have the sizes \[10, 10, 10\]"):
        call_loss(case._replace(weight=weight))


def check_losses_that_need_all_scores(mesh):
    plain_case = create_layer_case(1, (6, 3, 30))
    soft_case = plain_case._replace(target=F.one_hot(plain_case.target.clamp(min=0), 30).float())
    for case, options in [
        (soft_case, Options("ce")),
        (plain_case, Options("ce", "sigmoid")),
        (plain_case, Options("mse", decoder="hamming", decode=True)),
    ]:
        plain_layout, replicated_layout, _ = list_layouts(mesh)
        sharded_case = plain_layout.distribute_case(case)
        with pytest.raises(ValueError, match="requires an integer `target`, `activation` 'softm"):
            linear.evaluate(Layer(*sharded_case[:3]), case.target, None, options)
        sharded_case, expected_case = replicated_layout.distribute_case(case), case.to_float64()
        actual = linear.evaluate(Layer(*sharded_case[:3]), case.target, None, options).loss
        expected = linear.evaluate(Layer(*expected_case[:3]), case.target, None, options).loss
        compare_result(actual, expected, sharded_case)
        actual_gradient = torch.autograd.grad(actual, sharded_case.weight)[0].full_tensor()
        assert_close(
            actual_gradient, torch.autograd.grad(expected, expected_case.weight)[0].float()
        )


def check_other_placements(mesh):
    plain_case = create_layer_case(3, (6, 6, 30))
    for classes in [Replicate()], [Shard(1)]:
        case = Layout(mesh, classes, [Replicate()]).distribute_case(plain_case)
        assert_close(call_loss(case).full_tensor(), call_loss(plain_case))
        for call in call_logsumexp, call_rank, lambda case: call_top_k(case, 3):
            with pytest.raises(ValueError, match=r"must be sharded by class.*got the placements"):
                call(case)


def check_two_dimensional_layouts(mesh):
    for seed, (row_count, class_count, classes, rows) in enumerate(
        [
            (7, 385, [Replicate(), Shard(0)], [Shard(0), Replicate()]),
            (1, 23, [Shard(0), Replicate()], [Replicate(), Shard(0)]),  # an empty row shard
            (5, 23, [Replicate(), Shard(0)], [Shard(0), Shard(0)]),
            (5, 23, [Shard(0), Shard(0)], [Shard(0), Replicate()]),
            (5, 23, [Replicate(), Shard(0)], None),
        ],
        start=1,
    ):
        layout, shape = Layout(mesh, classes, rows), (row_count, 3, class_count)
        compare_losses(layout, create_layer_case(seed, shape), LOSS_OPTIONS[:3])
        compare_rankings(layout, create_layer_case(seed, shape, has_ties=True), [15])
    layout = Layout(mesh, [Replicate(), Shard(0)], [Shard(1), Replicate()])
    compare_with_one_process(layout, reshape_rows(create_layer_case(1, (15, 4, 30)), (3, 5)))


def check_two_dimensional_errors(mesh):
    plain_case = create_layer_case(1, (7, 3, 30))
    plain_case.target[6] = -2
    case = Layout(mesh, [Replicate(), Shard(0)], [Shard(0), Replicate()]).distribute_case(
        plain_case
    )
    with pytest.raises(IndexError, match="target -2"):
        call_loss(case)
    input = distribute_copy(plain_case.input, mesh["rows"], [Shard(0)])
    with pytest.raises(ValueError, match=r"`input` is on DeviceMesh.*but `linear_weight` is on"):
        call_loss(case._replace(input=input))


class LossLayer(nn.Linear):
    def forward(self, input, target):
        return functional.linear_cross_entropy(input, self.weight, target, linear_bias=self.bias)


def check_two_dimensional_fsdp(mesh):
    layer, input, target = LossLayer(3, 24), torch.randn(2, 5, 3), torch.randint(24, (2, 5))
    expected = torch.autograd.grad(layer(input, target), [*layer.parameters()])
    for name, parameter in [*layer.named_parameters()]:
        setattr(layer, name, nn.Parameter(distribute_copy(parameter, mesh["classes"], [Shard(0)])))
    fully_shard(layer, mesh=mesh["rows"])
    rank = mesh.get_local_rank("rows")
    layer(input[rank], target[rank]).backward()
    assert_close(tuple(parameter.grad.full_tensor() for parameter in layer.parameters()), expected)


def run_checks(mesh_shape, checks):
    mesh = init_device_mesh(
        "cpu", mesh_shape, mesh_dim_names=("rows", "classes")[: len(mesh_shape)]
    )
    for check in checks:
        check(mesh)


@pytest.mark.slow
def test_checks_pass_on_three_processes(tmp_path):
    checks = [
        check_losses,
        check_rankings,
        check_top_k_gathers_candidates_in_chunks,
        check_unused_nan_row_affects_no_gradient,
        check_shards_without_finite_scores,
        check_duplicate_real_valued_classes_tie,
        check_nan_scores,
        check_row_shapes,
        check_plain_bias_and_trainable_class_weights,
        check_autocast_and_bfloat16,
        check_nothing_is_gathered_or_materialized,
        check_errors_are_raised_on_every_process,
        check_losses_that_need_all_scores,
        check_other_placements,
        check_compiled_calls,
    ]
    run_processes(tmp_path, (3, run_checks, (3,), checks))


@pytest.mark.slow
def test_checks_pass_on_a_two_dimensional_mesh(tmp_path):
    checks = [
        check_two_dimensional_layouts,
        check_two_dimensional_errors,
        check_two_dimensional_fsdp,
    ]
    run_processes(tmp_path, (4, run_checks, (2, 2), checks))


@pytest.mark.parametrize("chunk_elements", [1, 9 * 5 * 3, 9 * 5 * 7])
def test_class_scores_match_dense_for_any_chunk_size(chunk_elements, monkeypatch):
    monkeypatch.setattr(class_scores, "_CHUNK_ELEMENTS", chunk_elements)
    case = create_layer_case(1, (7, 5, 20))
    expected_case, classes = case.to_float64(), case.excluded.clamp(min=0)
    actual = class_scores.compute_class_scores(Layer(*case[:3]), classes)
    expected = compute_dense_scores(expected_case).gather(1, classes)
    compare_with_gradients(actual, case, expected, expected_case)
