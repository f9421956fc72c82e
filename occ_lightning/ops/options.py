"""The argument and result types of `evaluate`, and the dtypes that it computes in."""

from enum import IntEnum
from typing import Any, Literal, NamedTuple, get_args

import torch

Loss = Literal["ce", "mse", "target_mse"]
Activation = Literal["softmax", "sigmoid"]
Decoder = Literal["likelihood", "euclidean", "hamming"]
Reduction = Literal["mean", "sum", "none"]
LOSSES, ACTIVATIONS, DECODERS, REDUCTIONS = map(get_args, (Loss, Activation, Decoder, Reduction))
FLOAT_DTYPES = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.float16})
SUM_TOLERANCE = 0.02  # maximum of |sum - 1| for a row of probabilities; allows bfloat16 rounding


class Options(NamedTuple):
    """The options of one `evaluate` call. The compiled kernels read these fields by name."""

    loss: str | None = None
    activation: str = "softmax"
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    decoder: str = "likelihood"
    decode: bool = False  # compute `Results.classes`
    totals: bool = False  # compute `Results.totals`
    top_k: int = 1  # `Total.ERRORS` counts the targets outside the `top_k` best classes
    count_bits: bool = False  # compute only `Total.ROWS` and `Total.BIT_ERROR_RATE`
    probabilities: bool = False  # the input is probabilities; an invalid row sets `ROWS` to NaN
    # Only `linear.evaluate` accepts `softcap` and `z_loss_weight`.
    softcap: float = 0.0  # the scores become `softcap * tanh(scores / softcap)`; 0 disables it
    z_loss_weight: float = 0.0  # adds `z_loss_weight * logsumexp(scores) ** 2` to each row's loss


class Total(IntEnum):
    """Indices into `Results.totals`, which holds unweighted sums over the non-ignored rows."""

    ROWS = 0
    CE = 1
    MSE = 2
    TARGET_MSE = 3
    ERRORS = 4
    BIT_ERROR_RATE = 5


class Results(NamedTuple):
    """The results of `evaluate`. A field is None unless the `Options` request it."""

    loss: Any = None
    classes: Any = None
    totals: Any = None


class Layer(NamedTuple):
    """The arguments of `F.linear`."""

    input: torch.Tensor  # (rows, features)
    weight: torch.Tensor  # (classes, features)
    bias: torch.Tensor | None  # (classes,)


class ScoreLayer(Layer):
    """A `Layer` whose `input` holds precomputed scores, and whose `weight` and `bias` are None."""


class NeedsGrad(NamedTuple):
    """Whether each tensor of a `Layer` requires a gradient."""

    input: bool = False
    weight: bool = False
    bias: bool = False


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of arithmetic on values that are stored as `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def upcast_to_fp32(outputs: torch.Tensor) -> torch.Tensor:
    """Cast 16-bit `outputs` to float32, so that losses and temperature scaling keep precision."""
    return outputs.to(get_compute_dtype(outputs.dtype))


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of the totals: float64 if `device` supports it, otherwise float32."""
    return torch.float32 if device.type == "mps" else torch.float64
