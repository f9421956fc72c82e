"""The output formats of `training.predict`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from occ_lightning.data import DataSpec, TablePreprocessor
from occ_lightning.data.raw import UnlabeledInputs
from occ_lightning.tables.writing import escape_formula, validate_no_formula

TABLE_HEADER_PATTERN = (
    rb"id,label,probability(,label_\d+,probability_\d+)*\r?\n(.*,[-+.e\d]*\r?\n)*.*\Z"
)


class Predictions(NamedTuple):
    row_indices: Tensor  # (rows,): indices into the input.
    probabilities: Tensor  # (rows, top_k) or (rows, classes).
    classes: Tensor  # (rows, top_k); empty if `probabilities` covers all classes.
    is_empty: Tensor  # (rows,): an empty row is written with its id and no label.


class TableFormatter:
    """Formats each row as its id, then the `top_k` labels with their probabilities."""

    needs_all_classes = False
    _format_id = staticmethod(escape_formula)

    def __init__(self, spec: DataSpec, inputs: UnlabeledInputs, top_k: int) -> None:
        self.spec, self.ids, self.id_name, self.top_k = spec, inputs.ids, inputs.id_name, top_k
        self._labels = [escape_formula(name) for name in spec.class_names]
        self.header = self._create_header()

    def format_rows(self, batch: Predictions) -> Iterator[Sequence[str]]:
        rows = zip(batch.row_indices.tolist(), batch.is_empty.tolist(), strict=True)
        for (index, is_empty), cells in zip(rows, self._format_cells(batch), strict=True):
            yield [self._format_id(self.ids[index]), *([""] * len(cells) if is_empty else cells)]

    def _create_header(self) -> list[str]:
        ranks = range(2, self.top_k + 1)
        ranked_columns = (f"{name}_{rank}" for rank in ranks for name in ("label", "probability"))
        return ["id", "label", "probability", *ranked_columns]

    def _format_cells(self, batch: Predictions) -> Iterator[list[str]]:
        for classes, probabilities in zip(
            batch.classes.tolist(), batch.probabilities.tolist(), strict=True
        ):
            pairs = zip(classes, probabilities, strict=True)
            yield [cell for index, p in pairs for cell in (self._labels[index], f"{p:.6g}")]


class KaggleFormatter(TableFormatter):
    """Formats ids and labels without escaping, since a scoring program matches them exactly."""

    _format_id = staticmethod(validate_no_formula)

    def _create_header(self) -> list[str]:
        if not isinstance(self.spec.preprocessor, TablePreprocessor):
            return ["ImageId", "Label"]
        columns = self.spec.preprocessor.columns
        if columns.has_header and columns.id and not self.id_name:
            raise ValueError(f"`input` has no column {columns.id}; set `id` to its id column")
        label = columns.label if columns.has_header else None
        return [validate_no_formula(self.id_name or "Id"), validate_no_formula(label or "Label")]

    def _format_cells(self, batch: Predictions) -> Iterator[list[str]]:
        return (
            [validate_no_formula(self.spec.class_names[index])]
            for index in batch.classes[:, 0].tolist()
        )


class ProbabilityFormatter(TableFormatter):
    """Formats each row as its id, then one probability per class, in class order."""

    needs_all_classes = True

    def _create_header(self) -> list[str]:
        return ["id", *self._labels]

    def _format_cells(self, batch: Predictions) -> Iterator[list[str]]:
        return ([f"{p:.6g}" for p in row.tolist()] for row in batch.probabilities)


FORMATTERS = {
    "table": TableFormatter,
    "kaggle": KaggleFormatter,
    "probabilities": ProbabilityFormatter,
}
