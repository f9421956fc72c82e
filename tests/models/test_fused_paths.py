"""Module hooks and `forward` overrides apply on both sides of the fused path's class threshold."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from occ_lightning import CodeClassifier, CodeLoss


class ScaledClassifier(CodeClassifier):
    def forward(self, inputs):
        return 3 * super().forward(inputs)


class ScaledLoss(CodeLoss):
    def forward(self, input, target):
        return 3 * super().forward(input, target)


def scale_output(module, arguments, output):
    return 3 * output


def scale_input(module, arguments):
    return 3 * arguments[0], *arguments[1:]


def scale_gradient(module, gradients):
    return (3 * gradients[0],)


def register_global_hook(model):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: 3 * output if module is model else None
    )


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda *arguments: 3 * forward(*arguments)


MODIFICATIONS = {
    "forward hook": lambda model: model.register_forward_hook(scale_output),
    "pre-hook": lambda model: model.register_forward_pre_hook(scale_input),
    "backward hook": lambda model: model.register_full_backward_pre_hook(scale_gradient),
    "global hook": register_global_hook,
    "subclass": lambda model: setattr(model, "__class__", ScaledClassifier),
    "assigned forward": wrap_forward,
    "loss hook": lambda model: model.criterion.register_forward_hook(scale_output),
    "loss pre-hook": lambda model: model.criterion.register_forward_pre_hook(scale_input),
    "loss subclass": lambda model: setattr(model, "criterion", ScaledLoss(model.codebook)),
    "assigned loss forward": lambda model: wrap_forward(model.criterion),
}


@pytest.mark.parametrize("codebook", ["one_hot", "learnt"])
@pytest.mark.parametrize("class_count", [191, 192])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_hooks_and_overrides_affect_loss_and_prediction(
    codebook, class_count, modification, request
):
    model = CodeClassifier(codebook, num_classes=class_count, input_shape=6, hidden=[8]).eval()
    assert model.uses_fused_head == (class_count == 192)
    if handle := MODIFICATIONS[modification](model):
        request.addfinalizer(handle.remove)
    inputs = torch.randn(32, 6, requires_grad=True)
    targets = torch.randint(class_count, (32,))
    logits = model.head.logits(model(inputs))
    losses = model.training_step((inputs, targets)), model.criterion(logits, targets)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, model.head.linear.weight) for loss in losses))
    assert_close(model.predict(inputs)[0][:, 0], F.softmax(logits, 1).amax(1))


def test_compiled_forward_uses_fused_path():
    model = CodeClassifier(num_classes=192, input_shape=6)
    model.forward = torch.compile(model.forward, backend="eager")
    assert model.uses_fused_head
