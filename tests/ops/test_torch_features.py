"""The kernel under torch's compilers and transforms."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from occ_lightning import Codebook, CodeLoss, functional, tracing
from occ_lightning.codes import codebook as codebook_module
from occ_lightning.ops import Options, Results, custom_ops, native

CODEBOOK = Codebook.constant_weight(10)


def compute_kernel_loss(outputs, target):
    return functional.cross_entropy(outputs, target, codebook=CODEBOOK)


def compute_torch_loss(outputs, target):
    return F.cross_entropy(outputs @ CODEBOOK.matrix.T.to(outputs), target)


def create_batch(device, row_count=6):
    outputs = torch.randn(row_count, 5, device=device, requires_grad=True)
    return outputs, torch.randint(10, (row_count,), device=device)


def test_compiled_graph_calls_the_kernel():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        compute_kernel_loss, backend=lambda graph, _: graphs.append(graph) or graph
    )
    compiled(*create_batch("cpu"))
    assert "occ_lightning.forward" in graphs[0].code


def test_compiled_graph_supports_dynamic_batch_size(device, request):
    criterion = CodeLoss(CODEBOOK, loss="mse", weight=torch.rand(10), label_smoothing=0.1).to(
        device
    )

    def run_step(outputs, target):
        loss, classes = functional.loss_and_decode(
            outputs.tanh(), target, codebook=CODEBOOK, reduction="none"
        )
        top_classes = functional.top_k(outputs, 2, codebook=CODEBOOK)[1]
        return (
            loss.sum() + criterion(outputs, target),
            classes,
            functional.decode(outputs),
            top_classes,
        )

    torch.compiler.reset()
    backend = "inductor" if request.node.callspec.id in ("cpu", "cuda") else "aot_eager"
    compiled = torch.compile(run_step, fullgraph=True, dynamic=True, backend=backend)
    for row_count, stance in (7, "default"), (33, "fail_on_recompile"):
        outputs, target = create_batch(device, row_count)
        with torch.compiler.set_stance(stance):
            actual, expected = compiled(outputs, target), run_step(outputs, target)
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(actual[0], outputs), torch.autograd.grad(expected[0], outputs)
        )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("code", [None, CODEBOOK.packed], ids=["one_hot", "coded"])
def test_custom_operators_pass_opcheck(device, reduction, code):
    if not native.supports_tensor(torch.empty(0, device=device)):
        pytest.skip("the custom operators require the compiled kernel")
    outputs = torch.randn(5, 6, device=device).T.requires_grad_()
    options = Options("mse", reduction=reduction, decode=True, totals=True)
    code = custom_ops.ONE_HOT_CODE if code is None else code.to(device)
    arguments = (torch.randint(5, (6,), device=device), None, *code, *options)
    torch.library.opcheck(custom_ops.forward, (torch.float32, outputs, *arguments))
    upstream = torch.randn((6,) if reduction == "none" else (), device=device)
    divisor = torch.ones((), dtype=torch.float64, device=device)
    torch.library.opcheck(custom_ops.backward, (upstream, divisor, outputs.detach(), *arguments))


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss, outputs, target: torch.func.grad(loss)(outputs, target),
        lambda loss, outputs, target: torch.vmap(torch.func.grad(loss))(outputs, target),
        lambda loss, outputs, target: torch.vmap(loss, in_dims=(None, 0))(
            outputs, torch.stack([target, target.flip(0)])
        ),
        lambda loss, outputs, target: torch.func.hessian(loss)(outputs, target),
        lambda loss, outputs, target: torch.autograd.functional.jacobian(
            lambda outputs: loss(outputs, target), outputs, vectorize=True
        ),
        lambda loss, outputs, target: torch.autograd.grad(
            checkpoint(loss, outputs, target, use_reentrant=False) * 2, outputs
        ),
    ],
    ids=["grad", "per_row_grad", "batched_targets", "hessian", "jacobian", "checkpoint"],
)
def test_function_transforms_match_torch(device, transform):
    outputs, target = create_batch(device)
    assert_close(
        transform(compute_kernel_loss, outputs, target),
        transform(compute_torch_loss, outputs, target),
    )


def test_forward_mode_derivative_matches_torch(device):
    outputs, target = create_batch(device)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(outputs.detach(), torch.randn_like(outputs))
        assert_close(
            *(
                forward_ad.unpack_dual(loss(dual, target)).tangent
                for loss in (compute_kernel_loss, compute_torch_loss)
            )
        )


@pytest.mark.parametrize("uses_log_probs", [False, True], ids=["loss", "log_probs"])
def test_backward_pass_supports_tracing_and_forward_mode(device, uses_log_probs):
    outputs, target = create_batch(device)
    result = (
        functional.log_probs(outputs, codebook=CODEBOOK)
        if uses_log_probs
        else compute_kernel_loss(outputs, target)
    )

    def run_backward(upstream):
        return torch.autograd.grad(result, outputs, upstream, retain_graph=True)[0]

    unit_upstream, random_upstream = torch.ones_like(result), torch.randn_like(result)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(
            run_backward(forward_ad.make_dual(unit_upstream, random_upstream))
        ).tangent
    graph = torch.fx.experimental.proxy_tensor.make_fx(run_backward)(unit_upstream)
    assert_close([tangent, graph(random_upstream)], [run_backward(random_upstream)] * 2)


def test_compiled_autograd_supports_eager_forward_pass():
    outputs, target = create_batch("cpu")
    torch.compiler.reset()
    loss = compute_kernel_loss(outputs, target) * 3
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close(
        outputs.grad, torch.autograd.grad(compute_torch_loss(outputs, target) * 3, outputs)[0]
    )


def test_exported_log_probs_supports_dynamic_batch_size():
    class Head(torch.nn.Module):
        def forward(self, outputs):
            return functional.log_probs(outputs)

    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(Head(), (torch.randn(8, 5),), dynamic_shapes=shapes).module()
    outputs = torch.randn(1000, 5)
    assert_close([exported(outputs), functional.log_probs(outputs)], [outputs.log_softmax(1)] * 2)


def test_gradient_penalty_runs_each_hook_once(device):
    def compute_penalty_gradient(loss):
        leaf = outputs.detach().requires_grad_()
        leaf.register_hook(lambda gradient: gradient * 2)
        (gradient,) = torch.autograd.grad(loss(leaf, target), leaf, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), leaf)

    outputs, target = create_batch(device)
    assert_close(
        compute_penalty_gradient(compute_kernel_loss), compute_penalty_gradient(compute_torch_loss)
    )


def test_make_fx_records_computation(device):
    graph = torch.fx.experimental.proxy_tensor.make_fx(compute_kernel_loss)(*create_batch(device))
    outputs, target = create_batch(device)
    assert_close(graph(outputs, target), compute_torch_loss(outputs, target))


def test_codebook_created_in_inference_mode_supports_autograd(device):
    outputs, target = create_batch(device)
    with torch.inference_mode():
        codebook = Codebook.constant_weight(10)
        functional.decode(outputs, codebook=codebook)
    loss = functional.cross_entropy(outputs, target, codebook=codebook)
    assert_close(
        torch.autograd.grad(loss, outputs),
        torch.autograd.grad(compute_torch_loss(outputs, target), outputs),
    )


def test_binding_rejects_incompatible_tensor():
    outputs, target = (tensor.detach() for tensor in create_batch("cpu"))
    for arguments, message in [
        ({"target": target[:5]}, "`target` to have shape"),
        ({"weight": torch.ones(5)}, "`weight` to be contiguous with shape"),
        ({"gradient": torch.empty(1, 5).expand(6, 5)}, "`gradient` to be dense"),
        ({"gradient": torch.empty(6, 5, device="meta")}, "`gradient` to be a strided tensor"),
        ({"results": Results(classes=torch.empty(6))}, "`classes` to be contiguous int64"),
    ]:
        call = {"target": target, "weight": None, "code": CODEBOOK.packed, "options": Options("ce")}
        with pytest.raises(ValueError, match=message):
            native.run_kernel(native.Call(outputs, **(call | arguments)))


@pytest.mark.parametrize("first_use", ["compiled", "transformed"])
def test_codebook_is_copied_to_device_once_outside_trace(monkeypatch, first_use):
    """Simulate a GPU by making the CPU differ from the device that stores the codebook."""
    monkeypatch.setattr(codebook_module, "_CPU", torch.device("meta"))
    monkeypatch.setattr(
        codebook_module.PackedCode, "to", lambda code, _: code._replace(words=code.words + 0)
    )
    codebook, (outputs, target), graphs = Codebook.constant_weight(10), create_batch("cpu"), []

    def compute_loss(outputs):
        return functional.cross_entropy(outputs, target, codebook=codebook)

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend=record_graph)
    (compiled if first_use == "compiled" else torch.func.grad(compute_loss))(outputs)
    assert_close(
        [compute_loss(outputs), compiled(outputs)], [compute_torch_loss(outputs, target)] * 2
    )
    assert tracing.has_plain_storage(codebook.get_packed(outputs.device).words)
    assert len(graphs) == 1
    assert "+ 0" not in graphs[0]


def test_meta_tensors_and_zero_tensors_are_supported():
    outputs, target = create_batch("cpu")
    assert compute_kernel_loss(outputs.to("meta"), target.to("meta")).shape == ()
    functional.cross_entropy(
        outputs, target, codebook=CODEBOOK, reduction="none"
    ).sgn().sum().backward()
    assert not outputs.grad.any()


def test_autocast_does_not_affect_differentiable_gradient():
    outputs, target = create_batch("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        actual = torch.autograd.grad(
            compute_kernel_loss(outputs, target), outputs, create_graph=True
        )
    assert_close(actual, torch.autograd.grad(compute_torch_loss(outputs, target), outputs))


def test_activation_checkpointing_frees_precomputed_gradient(device, monkeypatch):
    gradient_references, run_kernel = [], native.run_kernel
    monkeypatch.setattr(
        native,
        "run_kernel",
        lambda call, **kwargs: (
            gradient_references.append(weakref.ref(call.gradient)),
            run_kernel(call, **kwargs),
        ),
    )
    outputs = torch.randn(8, 6, device=device, requires_grad=True)
    target = torch.arange(8, device=device) % 6
    loss = checkpoint(functional.cross_entropy, outputs, target, use_reentrant=False)
    assert [weak_reference() for weak_reference in gradient_references] == [
        None
    ] * native.supports_tensor(outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, outputs) for x in (loss, F.cross_entropy(outputs, target)))
    )
