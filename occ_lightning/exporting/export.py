"""Tracing, verification and writing of a model together with its preprocessing."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from occ_lightning.data import TablePreprocessor
from occ_lightning.data.preprocessing.empty_inputs import find_empty_rows
from occ_lightning.exporting.formats import FORMATS, ExportFormat, Runner
from occ_lightning.exporting.inputs import OUTPUT_NAMES, ColumnInputs, Inputs, TensorInput
from occ_lightning.files import write_atomically
from occ_lightning.models import CodeClassifier
from occ_lightning.outputs import record_output, validate_output_path
from occ_lightning.validation import require_packages, validate_integer

_MAX_CODEBOOK_BITS = 2**29  # Each bit is expanded to a float32 at inference time.
_MAX_VERIFIED_ROWS, _MAX_VERIFIED_SCORES = 16, 2**23
# The maximum error of a probability. Random inputs cause larger activations than real data.
_TOLERANCE = 1e-3


class _InferenceModule(nn.Module):
    def __init__(self, model: CodeClassifier, top_k: int, format: ExportFormat) -> None:
        super().__init__()
        self.takes_separate_columns = not format.stacks_columns
        self.input_module = (
            ColumnInputs(model.spec.preprocessor, model.spec.is_legacy)
            if isinstance(model.spec.preprocessor, TablePreprocessor)
            else TensorInput(model)
        )
        self.model, self.top_k = model, top_k

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        encoded, is_empty = self.input_module(
            self.input_module.stack_columns(inputs) if self.takes_separate_columns else inputs
        )
        probabilities, classes = self.model.predict_encoded(encoded, self.top_k, is_empty)
        return dict(zip(OUTPUT_NAMES, (classes, probabilities), strict=True))


def export(
    model: CodeClassifier,
    output: str | os.PathLike[str] = "model.onnx",
    *,
    top_k: int = 1,
    overwrite: bool = False,
) -> str:
    """Write a trained model, with its preprocessing and class names, as one ONNX or .pt2 file.

    The file is run on random inputs and compared with the model before it is written.

    Args:
        model: A trained model. It is not modified.
        output: The file to write, whose name ends in .onnx or .pt2.
        top_k: The number of classes and probabilities that the file outputs per row.
        overwrite: Whether to replace a file that is not an earlier export.

    Returns:
        A summary with the output path, the file size and the maximum probability error.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> training.export(model, "model.pt2", top_k=2)  # doctest: +ELLIPSIS
        "Wrote model.pt2 ..."
    """
    model.require_trained()
    output, class_names = Path(output).expanduser(), model.spec.class_names
    if (format := FORMATS.get(output.suffix.lower())) is None:
        raise ValueError(f"`output` must end in {' or '.join(FORMATS)}, got {output.name!r}")
    top_k = validate_integer("top_k", top_k, 1, len(class_names))
    require_packages("ONNX export", *format.packages)
    _validate_size(model, format)
    validate_output_path("output", output, "export", overwrite=overwrite)
    module = _InferenceModule(copy.deepcopy(model).cpu().float(), top_k, format)
    module.eval().requires_grad_(False)
    metadata = {
        "class_names": json.dumps(class_names),
        "preprocessing": json.dumps(module.input_module.get_metadata()),
    }
    batch_size = max(3, min(_MAX_VERIFIED_ROWS, _MAX_VERIFIED_SCORES // len(class_names)))
    with torch.random.fork_rng(devices=[]), _suppress_exporter_messages():
        torch.default_generator.manual_seed(0)
        try:
            content = format.serialize(_trace_module(module), module.input_module.groups, metadata)
            runner = format.load(content)
            max_error = max(_compute_max_error(module, runner, size) for size in (1, batch_size))
        except Exception as error:  # Exporters and custom backbones can raise any type.
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise ValueError(f"cannot export the model to {output}: {cause}") from error
    if max_error > _TOLERANCE:
        raise ValueError(
            f"{output} was not written, since its probabilities differ from the model's by up to "
            f"{max_error:.2g}, above the tolerance of {_TOLERANCE}"
        )
    with write_atomically(output) as file:
        file.write(content)
    record_output(output, "export")
    return (
        f"Wrote {output} ({len(content) / 1e6:.1f} MB). On {batch_size + 1} random inputs, its "
        f"probabilities are within {max(max_error, 1e-7):.1g} of the model's."
    )


def _validate_size(model: CodeClassifier, format: ExportFormat) -> None:
    codebook = model.codebook
    if not codebook.is_one_hot and codebook.num_classes * codebook.num_outputs > _MAX_CODEBOOK_BITS:
        raise ValueError(
            f"cannot export {codebook}: it has more than the limit of {_MAX_CODEBOOK_BITS:,} bits, "
            "and an exported model scores every class"
        )
    byte_count = 4 * sum(parameter.numel() for parameter in model.parameters())
    if byte_count > format.max_bytes:
        raise ValueError(
            f"the weights occupy {byte_count / 1e9:.1f} GB, above the ONNX limit of 2 GB; "
            "set `output` to a .pt2 file"
        )


def _trace_module(module: _InferenceModule) -> torch.export.ExportedProgram:
    example: Inputs = module.input_module.sample_inputs(2)[0]
    if not module.takes_separate_columns:
        example = module.input_module.stack_columns(example)
    batch = {0: torch.export.Dim("batch")}
    shapes = dict.fromkeys(example, batch) if isinstance(example, dict) else batch
    return torch.export.export(module, (example,), dynamic_shapes=(shapes,))


@torch.no_grad()
def _compute_max_error(module: _InferenceModule, runner: Runner, row_count: int) -> float:
    """Return the maximum error of `runner`'s probabilities, matched by rank and by class."""
    model, (inputs, encoder) = module.model, module.input_module.sample_inputs(row_count)
    encoded = encoder(row_indices := torch.arange(row_count))
    is_empty = find_empty_rows(encoder, model.spec, encoded, row_indices)
    expected, expected_classes = model.predict_encoded(encoded, module.top_k, is_empty)
    classes, probabilities = runner(inputs)
    has_prediction = expected_classes >= 0
    if classes.shape != expected.shape or not torch.equal(classes >= 0, has_prediction):
        return math.inf
    expected_by_class = model.log_probs(encoded).exp().gather(1, classes.clamp(min=0))
    errors = torch.stack([probabilities - expected, probabilities - expected_by_class]).abs()
    return float(errors.where(has_prediction, 0).nan_to_num(math.inf).max())


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """Suppress the exporters' logs and warnings. The exported file is verified regardless."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
