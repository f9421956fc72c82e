"""The output layer as an ``nn.Module``."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occ_lightning import functional
from occ_lightning.codes import LEARNT, MAX_OUTPUTS, Codebook, validate_code_length
from occ_lightning.codes.learning import fit_linear_map, round_to_bits
from occ_lightning.ops import Options, Results, checks, evaluate, linear
from occ_lightning.ops.linear.placement import is_class_sharded
from occ_lightning.ops.options import (
    LOSSES,
    Activation,
    Decoder,
    Layer,
    Loss,
    Reduction,
    ScoreLayer,
    upcast_to_fp32,
)
from occ_lightning.ops.scores import create_score_operands
from occ_lightning.ops.sharded import is_sharded
from occ_lightning.tracing import disable_autocast, get_methods, has_overrides, is_customized
from occ_lightning.validation import validate_choice, validate_integer, validate_seed

HeadDecoder = Literal[Decoder, "median"]
HEAD_DECODERS = get_args(HeadDecoder)
_AFFINE_CHECK_ROW_COUNT = 16


class CodeHead(nn.Module):
    """A Linear layer whose outputs are a codeword's bits, with its codebook and a temperature.

    ``state_dict`` holds the layer's parameters, ``codewords`` and ``temperature``. Loading a state
    whose ``codewords`` differ from ``codebook`` raises an error.

    Args:
        in_features: The size of the last dimension of the features.
        codebook: The codeword of each class.
        decoder: How :meth:`predict` selects the first class, as in ``functional.decode``; or
            ``"median"``, the median of the calibrated probabilities of ordered classes.

    Attributes:
        linear: The Linear layer.
        temperature: Divides the outputs in :meth:`log_probs` and :meth:`predict`.

    Example:
        >>> head = CodeHead(32, Codebook.binary(10))
        >>> features, target = torch.randn(8, 32), torch.randint(10, (8,))
        >>> head.loss(features, target).backward()
        >>> head(features).shape, head.log_probs(features).shape
        (torch.Size([8, 4]), torch.Size([8, 10]))
    """

    def __init__(
        self, in_features: int, codebook: Codebook, *, decoder: HeadDecoder = "likelihood"
    ) -> None:
        super().__init__()
        checks.check_codebook(codebook)
        self.linear = nn.Linear(
            validate_integer("in_features", in_features, 1), codebook.num_outputs
        )
        self.codebook = codebook
        self.decoder = cast(HeadDecoder, validate_choice("decoder", decoder, HEAD_DECODERS))
        self.temperature = 1.0
        # Use hooks instead of buffers, which dtype casts and weight averaging would modify.
        self.register_state_dict_post_hook(_save_code_state)
        self.register_load_state_dict_pre_hook(_load_code_state)

    @staticmethod
    def learnt(in_features: int, num_classes: int, num_outputs: int) -> LearntHead:
        """Create a head with trainable, real-valued codewords: a low-rank softmax.

        Args:
            in_features: The size of the last dimension of the features.
            num_classes: The number of classes.
            num_outputs: The length of each codeword.

        Returns:
            A CodeHead, whose ``classes`` layer holds the codewords.

        Example:
            >>> CodeHead.learnt(32, 1000, 16).log_probs(torch.randn(4, 32)).shape
            torch.Size([4, 1000])
        """
        return LearntHead(in_features, num_classes, num_outputs)

    @property
    def num_outputs(self) -> int:
        return self.linear.out_features

    @property
    def codewords(self) -> Tensor:
        """The ``state_dict`` entry: ``codebook`` as uint8, with eight outputs per byte."""
        return self.codebook.packed_bits.clone()

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers and, with ``recurse=False``, copies of the codewords and temperature.

        ``torch.distributed.checkpoint`` lists each module's state with ``recurse=False``, and loads
        only the listed keys through DDP and compiled wrappers, or by a broadcast from rank 0.
        """
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            device = next((parameter.device for parameter in self.parameters()), None)
            for key, value in _get_code_state(self, f"{prefix}." if prefix else "").items():
                yield key, value.to(device) if value.ndim else value

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield only registered buffers, because FSDP and Fabric move or initialize each one."""
        return (buffer for _, buffer in super().named_buffers(recurse=recurse))

    @property
    def is_fused(self) -> bool:
        """Whether ``last_layer`` is fused into the kernel, which bypasses the module calls.

        False if a hook, an override, a parametrization or a wrapper could change the scores.
        A layer whose weight is a DTensor sharded by class is fused for any class count.
        """
        if not self.codebook.is_one_hot:
            return False
        class_count, layer = self.codebook.num_classes, self.last_layer
        return (
            type(layer) is nn.Linear
            and (
                class_count >= linear.MIN_FUSED_CLASSES
                if type(layer.weight) is nn.Parameter
                else is_class_sharded(layer.weight)
            )
            and layer.out_features == class_count
            and not is_customized(layer, _LINEAR_METHODS)
            and self._allows_fusion()
        )

    def _allows_fusion(self) -> bool:
        return not is_customized(self, _CODE_HEAD_METHODS)

    def _is_class_sharded(self) -> bool:
        return self.is_fused and is_class_sharded(self.last_layer.weight)

    def _check_dense_scores(self, operation: str, features: Tensor) -> None:
        """Raise if `last_layer` is sharded by class and `features` is not a DTensor."""
        if self._is_class_sharded() and not is_sharded(features):
            raise ValueError(
                f"{operation} requires the scores of all classes, so a head that is sharded by "
                f"class requires `features` to be a DTensor, got {type(features).__name__}"
            )

    @property
    def last_layer(self) -> nn.Linear:
        """The Linear layer whose outputs are :meth:`logits`."""
        return self.linear

    def compute_last_layer_input(self, features: Tensor) -> Tensor:
        return features

    def logits(self, outputs: Tensor) -> Tensor:
        """Convert raw ``outputs`` to the input of the losses and decoders, in at least float32."""
        return upcast_to_fp32(outputs)

    def forward(self, features: Tensor) -> Tensor:
        """Return the raw outputs, (..., outputs), for ``features`` of shape (..., in_features)."""
        return self.linear(features)

    def loss(
        self,
        features: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        *,
        loss: Loss = "ce",
        activation: Activation = "softmax",
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss_weight: float = 0.0,
    ) -> Tensor:
        """Compute the loss, fused with the last layer for 192 or more one-hot or learnt classes.

        Args:
            features: The layer's input, (..., in_features).
            target: The class indices, (...).
            weight: A weight for each class, (classes,).
            loss: ``"ce"``, ``"mse"`` or ``"target_mse"``.
            activation: ``"softmax"`` over the class scores, or ``"sigmoid"`` on each output.
            ignore_index: Rows whose target equals this value are ignored.
            reduction: ``"mean"``, ``"sum"`` or ``"none"``.
            label_smoothing: The fraction of the target's probability that is distributed
                uniformly over all classes.
            softcap: If set, each class score becomes ``softcap * tanh(score / softcap)``.
            z_loss_weight: Adds ``z_loss_weight * logsumexp(scores) ** 2`` to each row's loss.

        Returns:
            A scalar, or shape (...) with ``reduction="none"``.

        Example:
            >>> head = CodeHead(8, Codebook.binary(10))
            >>> head.loss(torch.randn(2, 8), torch.tensor([3, 7])).backward()
        """
        options = Options(
            validate_choice("loss", loss, LOSSES),
            activation,
            reduction,
            ignore_index,
            label_smoothing,
            softcap=checks.validate_softcap(softcap),
            z_loss_weight=float(z_loss_weight),
        )
        if target.shape != features.shape[:-1]:
            raise ValueError(
                f"`target` must have shape {tuple(features.shape[:-1])}, got {tuple(target.shape)}"
            )
        if is_sharded(features) and self.is_fused:  # flattening would gather uneven shards
            return self.evaluate(features, target, weight, options).loss
        losses = self.evaluate(_flatten_rows(features), target.flatten(), weight, options).loss
        return losses.reshape(target.shape) if reduction == "none" else losses

    def evaluate(
        self, features: Tensor, target: Tensor, weight: Tensor | None, options: Options
    ) -> Results:
        """Compute the results that ``options`` request for ``features`` of shape (rows, width)."""
        if self.is_fused or options.softcap or options.z_loss_weight:
            return self._call_with_layer(linear.evaluate, features, target, weight, options, True)
        return evaluate(self.logits(self(features)), target, weight, self.codebook, options)

    def _call_with_layer[Result](
        self,
        function: Callable[..., Result],
        features: Tensor,
        *arguments: Any,
        uses_temperature: bool = False,
    ) -> Result:
        """Call `function(layer, *arguments)` with a `Layer` whose outputs are the class scores."""

        def scale_scores(tensor: Tensor) -> Tensor:
            return self._apply_temperature(tensor) if uses_temperature else tensor

        if self.is_fused:
            input, last_layer = self.compute_last_layer_input(features), self.last_layer
            bias = None if last_layer.bias is None else scale_scores(last_layer.bias)
            return function(Layer(scale_scores(input), last_layer.weight, bias), *arguments)
        logits = scale_scores(self.logits(self(_flatten_rows(features))))
        return self.call_with_scores(function, _unflatten_rows(logits, features), *arguments)

    def call_with_scores[Result](
        self, function: Callable[..., Result], logits: Tensor, *arguments: Any
    ) -> Result:
        """Call `function(layer, *arguments)` with a `Layer` that scores the classes of `logits`."""
        with disable_autocast(logits.device):  # sums over a codeword need float32
            if self.codebook.is_one_hot:
                return function(ScoreLayer(logits, None, None), *arguments)  # type: ignore[arg-type]
            return function(Layer(*create_score_operands(logits, self.codebook), None), *arguments)

    def logsumexp(
        self,
        features: Tensor,
        *,
        softcap: float | None = None,
        excluded_classes: Tensor | None = None,
    ) -> Tensor:
        """Compute the differentiable log-sum-exp of the class scores, without the temperature.

        Args:
            features: The layer's input, (..., in_features).
            softcap: If set, each class score becomes ``softcap * tanh(score / softcap)``.
            excluded_classes: Each row's classes to leave out, (..., count), padded with -1.

        Returns:
            A tensor of shape (...).

        Example:
            >>> CodeHead(8, Codebook.binary(10)).logsumexp(torch.randn(2, 8)).shape
            torch.Size([2])
        """
        return self._call_with_layer(linear.compute_logsumexp, features, softcap, excluded_classes)

    @torch.no_grad()
    def get_target_rank(
        self,
        features: Tensor,
        target: Tensor,
        *,
        excluded_classes: Tensor | None = None,
        ignore_index: int = -100,
    ) -> Tensor:
        """Return the rank of each target by probability, as ``functional.linear_target_rank`` does.

        Args:
            features: The layer's input, (..., in_features).
            target: The class indices, (...).
            excluded_classes: Each row's classes to leave out, (..., count), padded with -1.
            ignore_index: Rows whose target equals this value get the rank 0.

        Returns:
            The int64 ranks, of shape (...). The most probable class has the rank 1.

        Example:
            >>> head, features = CodeHead(8, Codebook.binary(10)), torch.randn(2, 8)
            >>> head.get_target_rank(features, head.predict(features)[1][:, 0])
            tensor([1, 1])
        """
        arguments = target, excluded_classes, ignore_index
        return self._call_with_layer(linear.compute_target_ranks, features, *arguments)

    def log_probs(self, features: Tensor) -> Tensor:
        """Return the log-probability of every class, after temperature scaling.

        Args:
            features: The layer's input, (..., in_features).

        Returns:
            A tensor of shape (..., classes).

        Example:
            >>> head = CodeHead(8, Codebook.binary(10))
            >>> head.log_probs(torch.randn(2, 8)).shape
            torch.Size([2, 10])
        """
        self._check_dense_scores("`log_probs`", features)
        scaled_logits = self._apply_temperature(self.logits(self(_flatten_rows(features))))
        return _unflatten_rows(
            functional.log_probs(scaled_logits, codebook=self.codebook), features
        )

    @torch.no_grad()
    def predict(
        self, features: Tensor, top_k: int = 1, *, excluded_classes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the ``top_k`` classes and their calibrated probabilities, decoded class first.

        Args:
            features: The layer's input, (..., in_features).
            top_k: The number of classes to return for each row.
            excluded_classes: Each row's classes to leave out of the softmax, (..., count), padded
                with -1. If fewer than ``top_k`` classes remain, the last classes are -1.

        Returns:
            The probabilities and the classes, each of shape (..., top_k). A row that contains
            NaN returns NaN and class -1.

        Example:
            >>> head = CodeHead(8, Codebook.binary(10))
            >>> probabilities, classes = head.predict(torch.randn(2, 8), top_k=3)
            >>> classes.shape
            torch.Size([2, 3])
        """
        if excluded_classes is not None and self.decoder != "likelihood":
            raise ValueError(
                f"`excluded_classes` requires the decoder 'likelihood', got {self.decoder!r}"
            )
        if excluded_classes is not None or (self.is_fused and self.decoder == "likelihood"):
            top_k = validate_integer("top_k", top_k, 1, self.codebook.num_classes)
            log_probs, classes = self._call_with_layer(
                linear.compute_top_k, features, top_k, excluded_classes, True, uses_temperature=True
            )
            return log_probs.exp(), classes.masked_fill(log_probs.isnan(), -1)
        self._check_dense_scores(f"The decoder {self.decoder!r}", features)
        probabilities, classes = self.rank_classes(self(_flatten_rows(features)), top_k)
        return _unflatten_rows(probabilities, features), _unflatten_rows(classes, features)

    def decode(self, logits: Tensor, decoder: HeadDecoder | None = None) -> Tensor:
        """Return the class of each row of ``logits``, (rows, outputs), or -1 for a NaN row."""
        if (decoder := decoder or self.decoder) != "median":
            return functional.decode(logits, codebook=self.codebook, decoder=decoder)
        return _find_median_class(
            functional.log_probs(self._apply_temperature(logits), codebook=self.codebook)
        )

    def _apply_temperature(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature

    def rank_classes(self, outputs: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """Return the result of :meth:`predict` for raw ``outputs`` of shape (rows, outputs)."""
        top_k = validate_integer("top_k", top_k, 1, self.codebook.num_classes)
        logits = self.logits(outputs)
        scaled_logits = self._apply_temperature(logits)
        if self.decoder == "likelihood":
            log_probs, classes = functional.top_k(scaled_logits, top_k, codebook=self.codebook)
        else:
            log_probs, classes = self._decode_with_log_probs(logits, scaled_logits)
        if self.decoder != "likelihood" and top_k > 1:
            ranking = functional.top_k(scaled_logits, top_k, codebook=self.codebook)
            # Append the most probable classes in order, skipping the decoded class.
            precedes_decoded = (ranking[1] == classes).cumsum(1)[:, :-1] == 0
            log_probs, classes = (
                torch.cat([first, torch.where(precedes_decoded, top[:, :-1], top[:, 1:])], 1)
                for first, top in zip((log_probs, classes), ranking, strict=True)
            )
        is_nan = log_probs.isnan() | (classes < 0)
        return log_probs.exp().masked_fill(is_nan, math.nan), classes.masked_fill(is_nan, -1)

    def _decode_with_log_probs(
        self, logits: Tensor, scaled_logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probability and index of the decoded class, each of shape (rows, 1)."""
        if self.decoder == "median":
            log_probs = functional.log_probs(scaled_logits, codebook=self.codebook)
            classes = _find_median_class(log_probs)[:, None]
            return log_probs.gather(1, classes.clamp(min=0)), classes
        classes = self.decode(logits)
        loss = functional.cross_entropy(
            scaled_logits, classes.clamp(min=0), codebook=self.codebook, reduction="none"
        )
        return -loss[:, None], classes[:, None]

    @torch.no_grad()
    def to_bits(self, num_bits: int, features: Tensor, *, seed: int = 0) -> CodeHead:
        """Round a learnt or one-hot head to distinct binary codewords, with nearly the same scores.

        Args:
            num_bits: The length of each codeword, up to 1,024.
            features: A few thousand training rows, (..., in_features). Their second moments weight
                the rounding errors.
            seed: The random seed that initializes the search.

        Returns:
            A new CodeHead with a binary Codebook.

        Example:
            >>> CodeHead.learnt(8, 100, 4).to_bits(16, torch.randn(500, 8)).codebook
            Codebook(learnt, 100 classes, 16 outputs)
        """
        if not self.codebook.is_one_hot:
            raise ValueError(
                f"`to_bits` requires a learnt or one-hot head, got one with {self.codebook}, "
                "whose codewords are already binary"
            )
        if self._is_class_sharded():
            raise ValueError(
                "`to_bits` requires the weights of all classes, got a head that is sharded by "
                "class. Load its checkpoint into an unsharded head first"
            )
        num_bits = validate_code_length(num_bits, self.codebook.num_classes, maximum=MAX_OUTPUTS)
        self._validate_affine(_flatten_rows(features)[:_AFFINE_CHECK_ROW_COUNT])
        # Append a constant input for the bias. Centering over classes preserves the softmax.
        inputs = F.pad(
            self.compute_last_layer_input(_flatten_rows(features)).cpu().double(), (0, 1), value=1
        )
        weight = (
            torch.cat([self.last_layer.weight, self.last_layer.bias[:, None]], 1).cpu().double()
        )
        weight = weight - weight.mean(0)
        if not (len(inputs) and inputs.isfinite().all() and weight.isfinite().all()):
            raise ValueError(
                "`to_bits` requires at least one row of finite `features` and finite weights, got "
                f"shape {tuple(features.shape)}, {int((~inputs.isfinite()).sum())} non-finite "
                f"inputs and {int((~weight.isfinite()).sum())} non-finite weights"
            )
        # Whiten the inputs, so that a weight error in any direction changes the scores equally.
        variances, directions = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
        whitening = directions * variances.clamp(min=1e-6 * variances[-1]).sqrt()
        points = (weight @ whitening).float()
        bits = round_to_bits(points, num_bits, validate_seed(seed))
        signs = torch.from_numpy(bits) * 2.0 - 1
        mapping = 2 * fit_linear_map(signs - signs.mean(0), points).double() @ whitening.inverse()
        head = CodeHead(self.linear.in_features, Codebook(bits, self.codebook.class_names))
        head.codebook, head.temperature = head.codebook.with_name(LEARNT), self.temperature
        new_weight, new_bias = mapping[:, :-1], mapping[:, -1]
        if self.last_layer is not self.linear:
            new_bias = new_bias + new_weight @ self.linear.bias.cpu().double()
            new_weight = new_weight @ self.linear.weight.cpu().double()
        head.linear.weight.copy_(new_weight)
        head.linear.bias.copy_(new_bias)
        return head.to(self.linear.weight).train(self.training)

    def _validate_affine(self, features: Tensor) -> None:
        """Raise unless the Linear parameters, which `to_bits` reads, reproduce the scores."""
        actual, expected = self.logits(self(features)), features
        for layer in dict.fromkeys((self.linear, self.last_layer)):
            expected = F.linear(expected, layer.weight, layer.bias)
        if actual.shape != expected.shape or not torch.allclose(
            actual, upcast_to_fp32(expected), atol=1e-5, equal_nan=True
        ):
            raise ValueError(
                "`to_bits` converts the weight and bias of the Linear layers, but the scores of "
                f"this {type(self).__name__} differ from theirs: a hook, an override or a wrapper "
                "changes them"
            )

    def extra_repr(self) -> str:
        return f"{self.codebook}, temperature={self.temperature:.4g}"


class LearntHead(CodeHead):
    """The head that :meth:`CodeHead.learnt` returns. Its ``codebook`` is one-hot.

    Attributes:
        classes: A Linear layer whose weight is the codewords, with a bias for each class.
    """

    def __init__(self, in_features: int, num_classes: int, num_outputs: int) -> None:
        codebook = Codebook.one_hot(num_classes).with_name(LEARNT)
        super().__init__(in_features, Codebook.one_hot(2))  # placeholder layer and codebook
        self.linear = nn.Linear(in_features, validate_integer("num_outputs", num_outputs, 1))
        self.codebook, self.classes = codebook, nn.Linear(num_outputs, num_classes)

    @property
    def last_layer(self) -> nn.Linear:
        return self.classes

    def compute_last_layer_input(self, features: Tensor) -> Tensor:
        return self(features)

    def logits(self, outputs: Tensor) -> Tensor:
        # FSDP2 reshards `classes` when `forward` returns, and unshards it for registered methods.
        if _is_fsdp_module(self) and "_score_classes" not in vars(self):
            from torch.distributed.fsdp import register_fsdp_forward_method

            register_fsdp_forward_method(self, "_score_classes")
        return upcast_to_fp32(self._score_classes(outputs))

    def _score_classes(self, outputs: Tensor) -> Tensor:
        return self.classes(outputs)

    def _allows_fusion(self) -> bool:
        """Ignore hooks and `forward` overrides, because the fused path calls this module too."""
        return not (_is_fsdp_module(self) or has_overrides(self, _LEARNT_HEAD_METHODS))


# Methods that either the fused or the unfused path bypasses, so an override disables fusion.
_LINEAR_METHODS = get_methods(nn.Linear, "forward")
_CODE_HEAD_METHODS = get_methods(
    CodeHead, "__call__", "forward", "compute_last_layer_input", "logits", "rank_classes"
)
_LEARNT_HEAD_METHODS = get_methods(LearntHead, "compute_last_layer_input", "logits", "rank_classes")


def _is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(type(module), "unshard")  # avoids importing FSDPModule, which takes about 1 s


def _find_median_class(log_probs: Tensor) -> Tensor:
    cumulative = log_probs.exp().cumsum(1)
    return (cumulative < 0.5).sum(1).masked_fill(cumulative[:, -1].isnan(), -1)


def _flatten_rows(features: Tensor) -> Tensor:
    return features if features.ndim == 2 else features.reshape(-1, features.shape[-1])


def _unflatten_rows(result: Tensor, features: Tensor) -> Tensor:
    return result.reshape(*features.shape[:-1], result.shape[1])


def _get_code_state(head: CodeHead, prefix: str) -> dict[str, Tensor]:
    temperature = torch.tensor(head.temperature, dtype=torch.float64, device="cpu")
    return {f"{prefix}codewords": head.codewords, f"{prefix}temperature": temperature}


def _save_code_state(head: CodeHead, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state.update(_get_code_state(head, prefix))


def _load_code_state(head: CodeHead, state: dict[str, Any], prefix: str, *context: Any) -> None:
    _, _, missing_keys, _, errors = context
    keys = f"{prefix}codewords", f"{prefix}temperature"
    missing_keys.extend(key for key in keys if key not in state)
    codewords, temperature = (state.pop(key, None) for key in keys)
    if codewords is not None and not torch.equal(codewords.cpu(), head.codebook.packed_bits):
        errors.append(f"The stored {keys[0]} are not those of {head.codebook}")
    elif temperature is not None:
        head.temperature = float(temperature)
