"""Batch prediction from a file or directory to a CSV file, as run by `occ predict`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from occ_lightning.data import (
    Batch,
    DataConfig,
    EncodedDataset,
    RoundRobinBatchSampler,
    read_inputs,
)
from occ_lightning.data.preprocessing.empty_inputs import describe_empty_inputs, find_empty_rows
from occ_lightning.data.raw import ReadOptions
from occ_lightning.models import CodeClassifier
from occ_lightning.names import pluralize
from occ_lightning.outputs import record_output, validate_output_path
from occ_lightning.tables.text_file import COMPRESSED_SUFFIXES
from occ_lightning.tables.writing import open_csv_writer
from occ_lightning.training.prediction_formats import (
    FORMATTERS,
    TABLE_HEADER_PATTERN,
    Predictions,
    TableFormatter,
)
from occ_lightning.training.trainer import build_trainer, suppress_lightning_messages
from occ_lightning.validation import validate_choice, validate_integer

_MAX_BATCH_SIZE, _MAX_BATCH_CELLS = 128, 1 << 21


def predict(
    model: CodeClassifier,
    input: str | os.PathLike[str],
    output: str | os.PathLike[str] = "predictions.csv",
    *,
    top_k: int = 1,
    format: Literal["table", "kaggle", "probabilities"] = "table",
    overwrite: bool = False,
    handwriting: bool | None = None,
    id: str | int | None = None,
    header: bool | None = None,
    trainer: Trainer | None = None,
    **trainer_options: Any,
) -> str:
    """Write `id,label,probability` for each row of `input`, in input order.

    Args:
        model: A trained model.
        input: An image, a directory of images, an IDX, .npy or .npz file, or a table.
        output: The CSV file to write. It is written atomically.
        top_k: The number of labels per row, in descending order of probability.
        format: table; kaggle, for a submission of ids and labels; or probabilities, for one column
            per class.
        overwrite: Whether to replace a file that is not an earlier output. An input is never
            replaced.
        handwriting: Whether to crop and center image files like MNIST. By default, as in training.
        id: A table's id column, by name or index. By default, as in training.
        header: Whether a table has a header, if that cannot be detected.
        trainer: The Trainer that runs the prediction loop. By default, a new one.
        trainer_options: Arguments for the new Trainer, if `trainer` is None.

    Returns:
        A summary with the row count and the output path, and any notes on the input.

    Example:
        >>> from occ_lightning import ClassificationDataModule, CodeClassifier, training
        >>> model, data = CodeClassifier("binary"), ClassificationDataModule(val_size=100)
        >>> run = training.fit(model, data, max_steps=1, test=False, enable_progress_bar=False)
        >>> import numpy as np
        >>> np.save("digits.npy", data.val_rows.inputs)
        >>> training.predict(model, "digits.npy")
        'Wrote 100 predictions to predictions.csv.'
    """
    model.require_trained()
    input, output = Path(input).expanduser(), Path(output).expanduser()
    spec = model.spec.with_handwriting(handwriting)
    top_k = validate_integer("top_k", top_k, 1, len(spec.class_names))
    if validate_choice("format", format, FORMATTERS) != "table" and top_k > 1:
        raise ValueError(f"`top_k` must be 1 when `format` is {format!r}, got {top_k}")
    if output.suffix.lower() in (*COMPRESSED_SUFFIXES, ".parquet", ".xlsx", ".npy", ".npz"):
        raise ValueError(
            f"`output` is written as plain CSV and cannot end in {output.suffix}, got {output}"
        )
    sources = model.data_record.config.sources if model.data_record else ()
    validate_output_path(
        "output",
        output,
        "predict",
        overwrite=overwrite,
        inputs=(input, *sources),
        header_pattern=TABLE_HEADER_PATTERN,
    )
    unlabeled = read_inputs(input, ReadOptions(DataConfig(id=id, header=header), spec))
    # Use the row indices as targets, so that each batch can look up its ids.
    dataset = EncodedDataset.from_encoder(
        unlabeled.inputs.create_encoder(spec), torch.arange(len(unlabeled.ids)), spec
    )
    predictor = _Predictor(model, dataset, FORMATTERS[format](spec, unlabeled, top_k), output)
    with suppress_lightning_messages(), predictor.open_files:
        (trainer or build_trainer(trainer_options)).predict(predictor, return_predictions=False)
    summary = f"Wrote {pluralize(len(dataset), 'prediction')} to {output}."
    notes = [
        summary,
        unlabeled.note,
        *describe_empty_inputs(dataset.encoder, int(predictor.empty_row_count)),
    ]
    return " ".join(filter(None, notes))


class _Predictor(LightningModule):
    """Streams each batch to `output`, so that memory use is independent of the row count."""

    def __init__(
        self,
        model: CodeClassifier,
        dataset: EncodedDataset,
        formatter: TableFormatter,
        output: Path,
    ) -> None:
        super().__init__()
        self.model, self.open_files = model, ExitStack()
        self._dataset, self._formatter, self._output = dataset, formatter, output
        # A buffer, since a spawned process returns only its `state_dict` to the parent.
        self.empty_row_count: Tensor = torch.nn.Buffer(torch.tensor(0))

    def predict_dataloader(self) -> DataLoader[Batch]:
        batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_CELLS // len(self._formatter.header)))
        return DataLoader(
            self._dataset, None, sampler=RoundRobinBatchSampler(self._dataset, batch_size)
        )

    def on_predict_start(self) -> None:
        if self.trainer.is_global_zero:
            self._writer = self.open_files.enter_context(open_csv_writer(self._output))
            self._writer.writerow(self._formatter.header)

    def predict_step(self, batch: Batch) -> int:
        gathered = [self._predict_batch(*batch) if len(batch[1]) else None]
        if self.trainer.world_size > 1:
            gathered *= self.trainer.world_size
            dist.all_gather_object(gathered, gathered[0])
        for predictions in filter(None, gathered):
            for index in predictions.row_indices[predictions.probabilities[:, 0].isnan()].tolist():
                raise ValueError(
                    f"the model's output is NaN for the row with id {self._formatter.ids[index]} "
                    "in `input`"
                )
            self.empty_row_count += int(predictions.is_empty.sum())
            if self.trainer.is_global_zero:
                self._writer.writerows(self._formatter.format_rows(predictions))
        return len(batch[1])  # Lightning warns if `predict_step` returns None.

    def on_predict_end(self) -> None:
        self.open_files.close()
        if self.trainer.is_global_zero:
            record_output(self._output, "predict")

    def _predict_batch(self, inputs: Tensor, row_indices: Tensor) -> Predictions:
        if self._formatter.needs_all_classes:
            probabilities, classes = self.model.log_probs(inputs).exp(), torch.empty(0)
        else:
            probabilities, classes = self.model.predict(inputs, self._formatter.top_k)
        is_empty = find_empty_rows(
            self._dataset.encoder, self._dataset.spec, inputs, row_indices.cpu()
        )
        return Predictions(row_indices.cpu(), probabilities.cpu(), classes.cpu(), is_empty)
