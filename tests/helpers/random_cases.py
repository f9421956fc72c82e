"""Seeded random inputs for `evaluate`, and comparisons with the float64 reference."""

import math
import random
from dataclasses import dataclass

import torch

from occ_lightning import Codebook
from occ_lightning.ops import Options, evaluate, native, reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
CODES = ["one_hot", "one_hot", "binary", "constant_weight", "custom"]
LAYOUTS = ["plain", "plain", "transposed", "stepped", "unaligned", "sliced", "expanded"]
# Both sides of each kernel boundary: 4 values, a SIMD vector, a 32-bit word, the flush interval of
# partial sums, and the switch from one lane per row to vectorization along the row.
CLASS_COUNTS = [2, 3, 4, 5, 7, 8, 9, 10, 16, 17, 31, 32, 33, 64, 65, 100, 128, 255, 256, 257]
CLASS_COUNTS += [1031, 2100]
# Zero rows, one row, both sides of the SIMD width, and enough rows for several blocks.
ROW_SHAPES = [(0,), (1,), (7,), (16,), (33,), (150,), (3, 5), (2, 37), (2, 4, 5), (5, 1)]


def create_random_codebook(num_classes, num_outputs, seed=0):
    generator = random.Random(seed)
    packed_words = {}
    while len(packed_words) < num_classes:
        packed_words[generator.getrandbits(num_outputs)] = None
    return Codebook([[word >> bit & 1 for bit in range(num_outputs)] for word in packed_words])


def copy_with_layout(tensor, layout):
    """Return `tensor` with the memory layout `layout`. "expanded" repeats the first row."""
    if layout == "transposed":
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "stepped":
        return torch.stack([tensor, tensor], -1)[..., 1]
    if layout == "unaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "sliced":
        return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]
    if layout == "expanded" and len(tensor):
        return tensor[:1].expand(tensor.shape)
    return tensor


def create_extreme_outputs(row_count, output_count):
    """Sample outputs that include ties, saturating values, infinities and NaN."""
    values = torch.tensor([0.0, 1, -1, 20, 25, -30, 200, 300, -900, math.inf, -math.inf, math.nan])
    frequencies = torch.tensor([1.0] * 9 + [0.6, 3.0, 0.3])
    frequencies[9:] /= output_count
    return values[frequencies.multinomial(row_count * output_count, True)].view(row_count, -1)


@dataclass
class Case:
    input: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    codebook: Codebook | None
    options: Options
    upstream: torch.Tensor


def shuffle_codewords(codebook):
    return Codebook(codebook.matrix[torch.randperm(codebook.num_classes)])


def create_random_case(
    seed,
    device,
    class_counts=CLASS_COUNTS,
    codes=CODES,
    shuffle_probability=0,
    row_shapes=ROW_SHAPES,
):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    class_count = rng.choice(class_counts)
    row_shape = rng.choice(row_shapes)
    dtype = rng.choice(DTYPES)
    code = rng.choice(codes)
    if code == "custom":
        codebook = create_random_codebook(
            class_count, max(class_count.bit_length(), rng.choice([9, 20, 32, 33, 70])), seed
        )
    else:
        codebook = Codebook.named(code, class_count)
    if shuffle_probability and rng.random() < shuffle_probability:
        codebook = shuffle_codewords(codebook)
    loss, activation = rng.choice(
        [(loss, activation) for loss in ("ce", "mse") for activation in ("softmax", "sigmoid")]
        + [("target_mse", "softmax")]
    )
    allows_soft_target = loss != "target_mse"
    is_soft_target = allows_soft_target and rng.random() < 0.25
    options = Options(
        loss,
        activation,
        reduction=rng.choice(["mean", "sum", "none"]),
        ignore_index=-100 if is_soft_target else rng.choice([-100, 1]),
        label_smoothing=rng.choice([0.0, 0.0, 0.1]) if allows_soft_target else 0.0,
        decoder=rng.choice(["likelihood", "euclidean", "hamming"]),
        decode=rng.random() < 0.7,
        totals=not is_soft_target and rng.random() < 0.5,
        top_k=rng.choice([1, 1, 3]),
        count_bits=rng.random() < 0.3,
    )

    # Sums of multiples of 1/8 are exact in any order, so the decoders must also agree on ties.
    shape = (row_shape[0], codebook.num_outputs, *row_shape[1:])
    input = (torch.randn(shape) * rng.choice([1, 8, 30])).round().div(8).to(dtype)
    if is_soft_target:
        target = torch.randn(row_shape[0], class_count, *row_shape[1:]).mul(3).softmax(1).to(dtype)
    else:
        target = torch.randint(class_count, row_shape).masked_fill(
            torch.rand(row_shape) < 0.1, options.ignore_index
        )
    has_weight = rng.random() < 0.4 and (
        not is_soft_target or (loss, activation) == ("ce", "softmax")
    )
    upstream = (
        torch.randn(row_shape) if options.reduction == "none" else rng.choice([1.0, 1.0, -2.5])
    )
    return Case(
        copy_with_layout(input.to(device), rng.choice(LAYOUTS)).detach().requires_grad_(),
        copy_with_layout(target.to(device), rng.choice(LAYOUTS)),
        torch.rand(class_count).add(0.5).to(device, dtype) if has_weight else None,
        codebook,
        options,
        torch.as_tensor(upstream).to(device, dtype),
    )


def assert_within_rounding(actual, expected, scale=None):
    """Assert that `actual` equals float64 `expected` within one rounding plus 16 compute ULPs."""
    compute_eps = torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32).eps
    storage_info = torch.finfo(actual.dtype)
    if scale is None:
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    expected = torch.where(expected.to(actual.dtype).isinf(), expected * torch.inf, expected)
    torch.testing.assert_close(
        actual.cpu().double(),
        expected,
        rtol=storage_info.eps / 2 + 16 * compute_eps,
        atol=16 * compute_eps * scale + storage_info.smallest_normal * storage_info.eps + 1e-37,
        equal_nan=True,
    )


def assert_matches_reference(case):
    options, dtype = case.options, case.input.dtype
    loss, classes, totals = evaluate(case.input, case.target, case.weight, case.codebook, options)
    uses_matmul = case.codebook.num_outputs > 32 and not native.uses_cpu_kernel(case.input)
    assert "FusedLoss" in type(loss.grad_fn).__name__ or case.input.dim() > 3 or uses_matmul
    (gradient,) = torch.autograd.grad(loss, case.input, case.upstream)

    input = case.input.detach().cpu().double().requires_grad_()
    weight = None if case.weight is None else case.weight.cpu().double()
    expected = reference.evaluate(
        input, case.target.cpu(), weight, case.codebook.packed, options, torch.float64
    )
    upstream = case.upstream.cpu().double()
    (expected_gradient,) = torch.autograd.grad(expected.loss, input, upstream)

    assert loss.dtype == gradient.dtype == dtype
    assert_within_rounding(loss.detach(), expected.loss.detach(), scale=1.0)
    # A gradient is a difference of probabilities, each with an absolute error of about one epsilon.
    row_count = input.numel() // input.shape[1] if options.reduction == "mean" else 1
    # In float64, the rounding error of the reference's sums over classes is larger than that.
    scale = 10 if dtype == torch.float64 else 2.5
    assert_within_rounding(gradient, expected_gradient, scale=scale / max(row_count, 1))
    if options.decode:
        assert torch.equal(classes.cpu(), expected.classes)
    if options.totals:
        rtol = 1e-12 if dtype == torch.float64 else 2e-6
        torch.testing.assert_close(totals.cpu(), expected.totals, rtol=rtol, atol=rtol)
