"""Detects whether torch is running eagerly, tracing or applying a function transform.

torch has no public API for this, so every private torch name that the package uses is confined to
this module. If any of these names is missing, `is_transformed` returns True, and every call runs
on the plain-PyTorch reference.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

try:
    from torch._C import (
        _are_functorch_transforms_active,
        _DisableFuncTorch,
        _has_storage,
        _is_tracing,
        _len_torch_dispatch_stack,
    )
    from torch._subclasses import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.nn.modules.module import (
        _global_backward_hooks,
        _global_backward_pre_hooks,
        _global_forward_hooks,
        _global_forward_pre_hooks,
    )
    from torch.utils._python_dispatch import _disable_current_modes

    _TRACED_TYPES = (*_PLAIN_TYPES, FakeTensor, FunctionalTensor)
    HAS_PRIVATE_API = hasattr(forward_ad, "_current_level") and hasattr(Tensor, "_is_zerotensor")
except ImportError:
    HAS_PRIVATE_API = False


def is_transformed() -> bool:
    """Return whether `torch.func` or forward-mode AD is active. Both require built-in operators."""
    return (
        not HAS_PRIVATE_API or _are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def is_compiling_or_dispatching() -> bool:
    """Return whether Dynamo or a dispatch mode is active. Both support custom operators."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


def is_traceable(tensor: Tensor | None) -> bool:
    """Return False for tensor subclasses, such as DTensor, that our operators do not support."""
    return tensor is None or type(tensor) in _TRACED_TYPES


def has_plain_storage(tensor: Tensor | None) -> bool:
    """Return whether a kernel can read the values of `tensor` directly from its storage."""
    return tensor is None or (
        type(tensor) in _PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def is_plain_eager() -> bool:
    """Return whether no compiler, tracer, transform or dispatch mode is active."""
    return not (
        is_dynamo_compiling()
        or is_transformed()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


def is_eager_cpu_tensor(tensor: Tensor) -> bool:
    """Return whether Python can read `tensor` without a device sync or a graph break."""
    return is_plain_eager() and tensor.is_cpu and has_plain_storage(tensor)


type Methods = tuple[tuple[str, Any], ...]


def get_methods(cls: type, *names: str) -> Methods:
    """Return the `(name, function)` pairs of `cls` that `has_overrides` compares against."""
    return tuple((name, getattr(cls, name)) for name in names)


def has_overrides(module: torch.nn.Module, methods: Methods) -> bool:
    """Return whether a subclass or an instance attribute replaces any of `methods`."""
    cls, attributes = type(module), module.__dict__
    for name, method in methods:
        if name in attributes:
            # A Trainer replaces the `forward` of a compiled model with a Dynamo wrapper.
            actual = getattr(attributes[name], "_torchdynamo_orig_callable", attributes[name])
            if getattr(actual, "__func__", None) is not method or actual.__self__ is not module:
                return True
        elif getattr(cls, name) is not method:
            return True
    return False


def is_customized(module: torch.nn.Module, methods: Methods) -> bool:
    """Return whether calling `module` runs a module or global hook, or an override of `methods`."""
    return not HAS_PRIVATE_API or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or has_overrides(module, methods)
    )


def compute_log_softmax_gradient(upstream: Tensor, log_probs: Tensor) -> Tensor:
    """Backpropagate `upstream` through the `log_softmax(1)` that returned `log_probs`."""
    if hasattr(torch, "_log_softmax_backward_data"):
        return torch._log_softmax_backward_data(upstream, log_probs, 1, log_probs.dtype)
    return upstream - log_probs.exp() * upstream.sum(1, keepdim=True)


def assume_constant_result(function: Callable[..., bool]) -> Callable[..., bool]:
    """Apply `torch.compiler.assume_constant_result` without importing Dynamo (about 1 s)."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@assume_constant_result
def is_exporting() -> bool:
    """Return whether `torch.export` is active.

    The call must not be traced: in torch 2.11, Dynamo folds it to True under `torch.compile` too.
    """
    return torch.compiler.is_exporting()


@contextmanager
def disable_tracing() -> Iterator[None]:
    """Disable inference mode, transforms and dispatch modes, so that new tensors can be cached."""
    with torch.inference_mode(False), ExitStack() as stack:
        if HAS_PRIVATE_API:
            stack.enter_context(_DisableFuncTorch())
            stack.enter_context(_disable_current_modes())
        yield


def is_capturing_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless `condition` is True, without a host synchronization or a graph break."""
    torch._assert_async(condition, message)
