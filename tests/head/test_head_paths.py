"""A CodeHead returns the same results on both sides of each size threshold of its fast paths."""

import copy
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers.random_cases import create_random_codebook
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from occ_lightning import Codebook, CodeHead
from occ_lightning.ops import Options, Total, ranking, scores
from occ_lightning.ops.linear import MIN_FUSED_CLASSES, chunked, cpu

parametrize_class_count = pytest.mark.parametrize(
    "class_count", [MIN_FUSED_CLASSES - 1, MIN_FUSED_CLASSES]
)
parametrize_head_type = pytest.mark.parametrize("head_type", ["one_hot", "learnt"])


def create_head(head_type, class_count):
    if head_type == "learnt":
        return CodeHead.learnt(8, class_count, 4)
    return CodeHead(8, Codebook.one_hot(class_count))


def override_in_subclass(name, head):
    method = getattr(type(head), name)
    overrides = {name: lambda self, input: 3 * method(self, input)}
    head.__class__ = type("ScaledHead", (type(head),), overrides)


def override_on_instance(module):
    forward = module.forward
    module.forward = lambda input: 3 * forward(input)


def subclass_last_layer(head):
    class ScaledLinear(nn.Linear):
        def forward(self, input):
            return 3 * super().forward(input)

    head.last_layer.__class__ = ScaledLinear


def scale_output(module, inputs, output):
    return 3 * output


def scale_first_tensor(module, tensors, *_):
    return (3 * tensors[0],)


HOOKS = {
    "forward_hook": scale_output,
    "forward_pre_hook": scale_first_tensor,
    "full_backward_hook": scale_first_tensor,
    "full_backward_pre_hook": scale_first_tensor,
}


def register_hook(name, scope, head):
    if scope == "global":
        return getattr(module_hooks, f"register_module_{name}")(HOOKS[name])
    return getattr(head if scope == "head" else head.last_layer, f"register_{name}")(HOOKS[name])


MODIFICATIONS = {
    "unmodified": lambda head: None,
    "subclass_call": partial(override_in_subclass, "__call__"),
    "subclass_forward": partial(override_in_subclass, "forward"),
    "subclass_logits": partial(override_in_subclass, "logits"),
    "subclass_last_layer_input": partial(override_in_subclass, "compute_last_layer_input"),
    "subclass_layer": subclass_last_layer,
    "instance_forward": override_on_instance,
    "instance_layer_forward": lambda head: override_on_instance(head.last_layer),
    "pruned_weight": lambda head: prune.l1_unstructured(head.last_layer, "weight", 0.5),
    "pruned_bias": lambda head: prune.l1_unstructured(head.last_layer, "bias", 0.5),
    "weight_norm": lambda head: parametrizations.weight_norm(head.last_layer),
    "parametrized_bias": lambda head: parametrize.register_parametrization(
        head.last_layer, "bias", nn.Tanh()
    ),
} | {
    f"{scope}_{name}": partial(register_hook, name, scope)
    for scope in ("head", "layer", "global")
    for name in HOOKS
}


@pytest.fixture
def modify_head_by_name(request, monkeypatch):
    def apply_modification(name, head):
        if isinstance(handle := MODIFICATIONS[name](head), torch.utils.hooks.RemovableHandle):
            request.addfinalizer(handle.remove)
        return head

    # A global full backward hook sets this flag, and removing the hook does not reset it.
    monkeypatch.setattr(module_hooks, "_global_is_full_backward_hook", None)
    return apply_modification


def run_head(head, features, target):
    return head.loss(features, target), *head.predict(features, 3)


def assert_matches_module_calls(head, device, run=run_head):
    features = torch.randn(2, 3, 8, device=device, requires_grad=True)
    target, head.temperature = torch.randint(100, (2, 3), device=device), 2.0
    leaves = [features, *head.parameters()]
    for _ in range(2):  # a pruned tensor is stale only after an update
        loss, probabilities, classes = run(head, features, target)
        gradients = torch.autograd.grad(loss, leaves)
        logits = head.logits(head(features.flatten(0, 1)))
        expected_loss = F.cross_entropy(logits, target.flatten())
        expected = (logits.detach() / 2).softmax(1).view(2, 3, -1).topk(3)
        assert_close((loss, probabilities, classes), (expected_loss, *expected))
        assert_close(gradients, torch.autograd.grad(expected_loss, leaves), rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            for parameter in head.parameters():
                parameter.mul_(1.5)


@parametrize_class_count
@parametrize_head_type
@pytest.mark.parametrize("name", MODIFICATIONS)
def test_loss_and_predict_match_module_calls(
    device, modify_head_by_name, name, head_type, class_count
):
    assert_matches_module_calls(
        modify_head_by_name(name, create_head(head_type, class_count).to(device)), device
    )


@parametrize_class_count
@pytest.mark.parametrize(
    ("head_type", "name"),
    [
        ("one_hot", "unmodified"),
        ("one_hot", "subclass_forward"),
        ("one_hot", "global_forward_hook"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("one_hot", "instance_forward"),
                ("one_hot", "head_forward_hook"),
                ("learnt", "subclass_forward"),
                ("learnt", "layer_forward_pre_hook"),
                ("learnt", "parametrized_bias"),
            ]
        ),
    ],
)
def test_compiled_loss_and_predict_match_module_calls(
    modify_head_by_name, name, head_type, class_count
):
    torch.compiler.reset()
    compiled = torch.compile(run_head, fullgraph=True, backend="eager")
    assert_matches_module_calls(
        modify_head_by_name(name, create_head(head_type, class_count)), "cpu", compiled
    )


class Problem(NamedTuple):
    class_count: int = MIN_FUSED_CLASSES
    output_count: int | None = None  # None for one-hot
    feature_count: int = 8
    row_count: int = 4
    k: int = 3
    dtype: torch.dtype = torch.float32


# For each threshold: a problem, the field that crosses it, and the last value on the lower side.
THRESHOLDS = {
    "best_class_only": (Problem(20, 7), "k", 1),
    "gpu_k": (Problem(50, 9), "k", ranking._MAX_GPU_K),
    "gpu_outputs": (Problem(50), "output_count", scores.MAX_GPU_OUTPUTS),
    "padding_and_row_layout": (Problem(), "class_count", chunked._MIN_PADDED_CLASSES - 1),
    "log_probs_kernel": (Problem(64), "row_count", ranking._MIN_ONE_HOT_ELEMENTS[0] // 64 - 1),
    "log_probs_autograd": (Problem(64), "row_count", ranking._MIN_ONE_HOT_ELEMENTS[1] // 64 - 1),
    "chunks": (Problem(dtype=torch.float64), "row_count", 128),
    "bfloat16_features": (
        Problem(dtype=torch.bfloat16),
        "feature_count",
        cpu._MAX_BFLOAT16_FEATURES,
    ),
}


def assert_matches_torch(threshold, offset, modify_head, device, monkeypatch, compile=None):
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 128 * MIN_FUSED_CLASSES * 8)
    monkeypatch.setattr(cpu, "_has_bfloat16_matmul", lambda: True)
    problem, field, value = THRESHOLDS[threshold]
    class_count, output_count, feature_count, row_count, k, dtype = problem._replace(
        **{field: value + offset}
    )
    codebook = Codebook.one_hot(class_count)
    codebook = create_random_codebook(class_count, output_count) if output_count else codebook
    head = modify_head(CodeHead(feature_count, codebook).to(device, dtype))
    features = torch.randn(row_count, feature_count).to(device, dtype).requires_grad_()
    target = torch.randint(class_count, (row_count,), device=device)

    def run_step():
        return head.loss(features, target), head.log_probs(features), *head.predict(features, k)

    loss, log_probs, probabilities, classes = (compile(run_step) if compile else run_step)()
    with torch.no_grad():
        inference_log_probs = head.log_probs(features)
    expected = (head(features).double() @ codebook.matrix.to(device).double().T).log_softmax(1)
    expected_loss = F.nll_loss(expected, target)
    tolerance = 0.03 if dtype is torch.bfloat16 else 1e-4
    assert_near = partial(assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert_near([loss, log_probs, inference_log_probs], [expected_loss, expected, expected])
    assert_near([probabilities.log(), expected.gather(1, classes)], [expected.topk(k).values] * 2)
    totals = loss + log_probs[:, 0].mean(), expected_loss + expected[:, 0].mean()
    assert_near(*(torch.autograd.grad(x, [features, *head.parameters()]) for x in totals))


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", THRESHOLDS)
@pytest.mark.parametrize(
    "name",
    [
        "unmodified",
        "subclass_forward",
        "global_forward_hook",
        "layer_full_backward_hook",
        "parametrized_bias",
    ],
)
def test_other_thresholds_do_not_change_results(
    device, modify_head_by_name, monkeypatch, name, threshold, offset
):
    assert_matches_torch(threshold, offset, partial(modify_head_by_name, name), device, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_other_thresholds_do_not_change_compiled_results(device, monkeypatch, threshold, offset):
    torch.compiler.reset()
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_matches_torch(threshold, offset, lambda head: head, device, monkeypatch, compile)


@parametrize_class_count
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_features_in_ignored_row_match_module_calls(device, class_count, value):
    head, features = create_head("one_hot", class_count).to(device), torch.randn(3, 8).to(device)
    features[1, 2], target = value, torch.tensor([0, -100, 5], device=device)
    actual = head.loss(features, target), *head.predict(features, 2)
    expected = F.cross_entropy(head(features), target), *head.rank_classes(head(features), 2)
    assert_close(actual, expected, equal_nan=True)


@parametrize_head_type
def test_fusion_is_disabled_only_while_a_result_could_change(head_type):
    head = create_head(head_type, MIN_FUSED_CLASSES)
    head.__class__ = type("NamedHead", (type(head),), {"extra_repr": lambda self: "named"})
    assert head.is_fused
    assert not create_head(head_type, MIN_FUSED_CLASSES - 1).is_fused
    with head.last_layer.register_forward_hook(scale_output):
        assert not head.is_fused
    assert head.is_fused
    assert copy.deepcopy(head).is_fused
    with head.register_forward_hook(scale_output):
        assert head.is_fused == (head_type == "learnt")  # its fused path calls `forward`


@parametrize_class_count
def test_predict_calls_overridden_rank_classes(class_count):
    class ReversedHead(CodeHead):
        def rank_classes(self, outputs, top_k):
            return super().rank_classes(-outputs, top_k)

    head, features = ReversedHead(8, Codebook.one_hot(class_count)), torch.randn(5, 8)
    assert torch.equal(head.predict(features)[1][:, 0], head(features).argmin(1))


@parametrize_class_count
def test_layer_that_does_not_match_codebook_is_rejected(class_count):
    head = create_head("one_hot", class_count)
    head.linear = nn.Linear(8, 300)
    with pytest.raises(ValueError, match=f"300 outputs, but `codebook` has {class_count}"):
        head.loss(torch.randn(5, 8), torch.arange(5))


@parametrize_class_count
@pytest.mark.parametrize("weight_requires_grad", [False, True])
def test_bfloat16_head_returns_float32(device, class_count, weight_requires_grad):
    head = create_head("one_hot", class_count).to(device, torch.bfloat16)
    features, target = torch.randn(5, 8).to(head.linear.weight), torch.arange(5, device=device)
    weight = torch.ones(class_count, device=device, requires_grad=weight_requires_grad)
    assert head.loss(features, target, weight).dtype is torch.float32
    assert head.predict(features)[0].dtype is torch.float32


@parametrize_class_count
def test_evaluate_counts_top_k_errors(device, class_count):
    head, features = create_head("one_hot", class_count).to(device), torch.randn(6, 8).to(device)
    target = head(features).topk(6).indices.diagonal()
    results = head.evaluate(features, target, None, Options("ce", totals=True, top_k=4))
    assert results.totals[Total.ERRORS] == 2


@parametrize_head_type
def test_to_bits_rejects_head_whose_scores_differ_from_its_layers(modify_head_by_name, head_type):
    features = torch.randn(50, 8)
    assert (
        modify_head_by_name("pruned_bias", create_head(head_type, 10))
        .to_bits(6, features)
        .num_outputs
        == 6
    )
    with pytest.raises(ValueError, match="scores of this ScaledHead differ"):
        modify_head_by_name("subclass_forward", create_head(head_type, 10)).to_bits(6, features)
