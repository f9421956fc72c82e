"""Reading of a table as labeled rows or as prediction inputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occ_lightning import names
from occ_lightning.data.config import Column
from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.arrays import ArrayInputs
from occ_lightning.data.preprocessing.tabular import TableInputs
from occ_lightning.data.raw import Inputs, RawDataset, RawSplit, ReadOptions, UnlabeledInputs
from occ_lightning.data.readers.table_columns import (
    DEFAULT_LABEL_NAMES,
    ColumnRoles,
    assign_roles,
    find_column,
)
from occ_lightning.data.spec import (
    ArrayPreprocessor,
    DataSpec,
    ImagePreprocessor,
    TablePreprocessor,
)
from occ_lightning.tables import Table, TableFile, TextColumn, open_table, screening
from occ_lightning.tables.categories import get_identifier_key, read_categories

_DIGIT_SHAPE = (1, 28, 28)  # the image shape of Kaggle's Digit Recognizer tables


def read_table(path: Path, options: ReadOptions) -> RawDataset:
    file = _open_table_file(path, options)
    note = " ".join(
        filter(None, [_format_title_note(file), "" if file.has_header else "No header."])
    )
    return RawDataset(read_labeled_table(file, options), note=note, is_undivided=True)


def read_table_inputs(path: Path, options: ReadOptions) -> UnlabeledInputs:
    return read_unlabeled_table(_open_table_file(path, options), options)


def read_labeled_table(
    file: TableFile, options: ReadOptions, labels: Labels | None = None
) -> RawSplit:
    """Read inputs and labels. If `labels` is None, read the label column of `file`."""
    config, spec = options.config, options.spec
    if labels is not None:
        options = replace(options, config=replace(config, label=None))
    roles = assign_roles(file, options, require_label=labels is None)
    text_columns = set() if spec else _find_columns(file, roles, config.text_columns, "text")
    string_columns = {column for column in (roles.label, roles.group) if column is not None}
    table = file.read_table(string_columns | text_columns | _get_trained_text_columns(roles, spec))
    if not options.is_legacy:
        screening.validate_no_total_row(table)
    if labels is None:
        assert roles.label is not None
        labels = Labels.from_texts(
            table.read_required_texts(roles.label, "label"),
            file.origin,
            roles.label in text_columns,
        )
        labels = labels.apply_order(table.get_category_order(roles.label))
    groups = None if roles.group is None else table.read_required_texts(roles.group, "group")
    if groups is not None and options.normalizes_groups:
        # Replace each value with its key, so that the groups of two files can be compared.
        groups = TextColumn.from_spellings(
            list(map(get_identifier_key, groups.values)), groups.codes
        )
    if spec:
        return RawSplit(_read_with_spec(table, roles, spec), labels, groups)
    number_columns = _find_columns(file, roles, config.number_columns, "number")
    return RawSplit(
        _read_training_inputs(table, roles, labels, text_columns, number_columns, options),
        labels,
        groups,
    )


def read_unlabeled_table(file: TableFile, options: ReadOptions) -> UnlabeledInputs:
    spec = options.spec
    assert spec is not None
    roles = assign_roles(file, options, require_label=False)
    string_columns = _get_trained_text_columns(roles, spec) | (
        {roles.id} if roles.id is not None else set()
    )
    # Without an id column the ids are row numbers, which dropping an empty row would shift.
    table = file.read_table(string_columns, keep_empty_rows=roles.id is None)
    if not spec.is_legacy:
        screening.validate_no_total_row(table)
    ids = range(1, len(table) + 1) if roles.id is None else table.read_raw_strings(roles.id)
    inputs, notes = _read_with_spec(table, roles, spec), [_format_title_note(file)]
    if isinstance(inputs, TableInputs) and spec.columns:
        if not (file.has_header and spec.columns.has_header):
            notes.append("The columns were matched by position.")
        if spec.columns.id and roles.id is None:
            notes.append(f"There is no column {spec.columns.id}, so the ids are row numbers.")
    id_name = roles.names[roles.id] if roles.id is not None and file.has_header else None
    return UnlabeledInputs(inputs, ids, " ".join(filter(None, notes)), id_name)


def _open_table_file(path: Path, options: ReadOptions) -> TableFile:
    trained_columns, label = options.spec.columns if options.spec else None, options.config.label
    expected_names = trained_columns.names if trained_columns and trained_columns.has_header else []
    if not expected_names and isinstance(label, str) and not names.are_numbers([label]):
        expected_names = [label]
    return open_table(path, options.config.header, expected_names or DEFAULT_LABEL_NAMES)


def _find_columns(
    file: TableFile, roles: ColumnRoles, keys: Sequence[Column] | None, role: str
) -> set[int]:
    return {find_column(file, roles.names, key, role) for key in keys or ()}


def _get_trained_text_columns(roles: ColumnRoles, spec: DataSpec | None) -> set[int]:
    preprocessor = spec.preprocessor if spec else None
    known_names = preprocessor.categories if isinstance(preprocessor, TablePreprocessor) else {}
    return {column for column, name in enumerate(roles.names) if name in known_names}


def _read_trained_numbers(table: Table, column: int, name: str, spec: DataSpec) -> NDArray[Any]:
    preprocessor = spec.preprocessor
    if spec.is_legacy or not isinstance(preprocessor, TablePreprocessor):
        return table.read_numbers(column, is_legacy=spec.is_legacy)
    # Numeric arrays store durations as seconds. In other sources, a number's unit is unknown.
    is_numeric_array = (
        not table.has_header and table.line_numbers is None and table.is_numeric(column)
    )
    if name in preprocessor.durations and not is_numeric_array:
        return table.read_seconds(column)
    center, scale, _ = preprocessor.numbers[name]
    return table.read_numbers(column, magnitude=abs(center) + (scale if scale < math.inf else 1))


def _read_with_spec(table: Table, roles: ColumnRoles, spec: DataSpec) -> Inputs:
    preprocessor = spec.preprocessor
    if isinstance(preprocessor, ImagePreprocessor):
        return _read_pixels(table, roles, spec.input_shape)
    if isinstance(preprocessor, ArrayPreprocessor):
        numeric_names = preprocessor.feature_names if table.has_header else []
        numeric_names, categories = numeric_names or list(roles.features), {}
    else:
        numeric_names, categories = list(preprocessor.numbers), preprocessor.categories
    # The id column may also be a feature.
    columns = {name: column for column, name in enumerate(roles.names) if column != roles.label}
    if missing_names := [name for name in (*numeric_names, *categories) if name not in columns]:
        raise ValueError(
            f"{table.origin} is missing the columns {names.format_list(missing_names)}, which the "
            "model was trained on"
        )
    numbers = {
        name: _read_trained_numbers(table, columns[name], name, spec) for name in numeric_names
    }
    texts = {
        name: table.read_texts(columns[name])
        if spec.is_legacy
        else read_categories(table, columns[name], trained_categories)
        for name, trained_categories in categories.items()
    }
    return TableInputs(
        numbers, texts, len(table), table.origin, roles.to_table_columns(), is_legacy=spec.is_legacy
    )


def _read_training_inputs(
    table: Table,
    roles: ColumnRoles,
    labels: Labels,
    text_columns: set[int],
    number_columns: set[int],
    options: ReadOptions,
) -> Inputs:
    """Read the features, inferring types except for `text_columns` and `number_columns`."""
    if (
        roles.id is None
        and 0 not in text_columns | number_columns
        and _is_first_column_id(table, roles)
    ):
        roles = replace(roles, id=0)
    features, is_legacy = roles.features, options.is_legacy
    duration_names = [
        name
        for name, column in features.items()
        if not is_legacy and column not in text_columns and table.contains_durations(column)
    ]
    numeric_columns = {
        name: column
        for name, column in features.items()
        if column in number_columns
        or name in duration_names
        or (column not in text_columns and table.contains_numbers(column))
    }
    if len(numeric_columns) == len(features) and _contains_digit_images(table, roles):
        return _read_pixels(table, roles, _DIGIT_SHAPE)
    hint = ". If the column is text, add it to `text_columns`"
    numbers = {
        name: table.read_seconds(column)
        if name in duration_names
        else table.read_numbers(column, hint, is_legacy=is_legacy)
        for name, column in numeric_columns.items()
    }
    dropped = {roles.names[column]: reason for column, reason in roles.dropped.items()}
    for name, column in features.items():
        if (
            column in text_columns
            or column in number_columns
            or name in duration_names
            or not options.validate_inputs
        ):
            continue
        if name not in numbers:
            if reason := screening.get_unusable_text_reason(table, column):
                dropped[name] = reason
        elif screening.is_row_index(
            name, numbers[name], labels.codes, len(features) == 1, is_legacy
        ):
            if not is_legacy:
                screening.validate_row_index(table.origin, name, numbers[name], labels.codes)
            dropped[name] = "a running number"
    read_text = Table.read_texts if is_legacy else read_categories
    return TableInputs(
        {name: column for name, column in numbers.items() if name not in dropped},
        {
            name: read_text(table, column)
            for name, column in features.items()
            if name not in numbers and name not in dropped
        },
        len(table),
        table.origin,
        roles.to_table_columns(),
        dropped,
        duration_names,
        is_legacy,
    )


def _is_first_column_id(table: Table, roles: ColumnRoles) -> bool:
    """Return whether column 0 has unique values and a name such as `PassengerId`."""
    has_id_name = roles.label != 0 and re.search(r"([a-z]I[dD]|[ _][iI][dD])$", roles.names[0])
    return bool(has_id_name) and table.is_unique(0)


def _contains_digit_images(table: Table, roles: ColumnRoles) -> bool:
    columns = roles.get_pixel_columns()
    if not len(columns) == len(roles.features) == math.prod(_DIGIT_SHAPE):
        return False
    # Pixel column names are sufficient. Without a header, every value must also fit in uint8.
    return roles.has_header or not any(
        _find_invalid_pixels(table.read_numbers(column)).any() for column in columns
    )


def _find_invalid_pixels(values: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return values.astype(np.uint8) != values


def _read_pixels(table: Table, roles: ColumnRoles, shape: tuple[int, ...]) -> ArrayInputs:
    columns = roles.get_pixel_columns()
    if len(columns) != math.prod(shape):
        raise ValueError(
            f"the model was trained on images, so {table.origin} must have {math.prod(shape)} "
            f"pixel columns named pixel0, pixel1 and so on, got {len(columns)}"
        )
    pixels = np.empty((len(columns), len(table)), np.uint8)
    for index, column in enumerate(columns):
        values = table.read_numbers(column)
        if (is_invalid := _find_invalid_pixels(values)).any():
            row = int(is_invalid.argmax())
            problem = f"expected an integer pixel value from 0 to 255, got {values[row]:g}"
            table.raise_cell_error(column, row, problem)
        pixels[index] = values
    images = torch.from_numpy(pixels).T.contiguous().view(-1, *shape)
    return ArrayInputs(images, table.origin, ImagePreprocessor(columns=roles.to_table_columns()))


def _format_title_note(file: TableFile) -> str:
    line_count = file.title_line_count
    return f"Skipped {names.pluralize(line_count, 'title line')}." if line_count else ""
