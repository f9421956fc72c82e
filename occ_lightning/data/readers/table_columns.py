"""Assignment of a table's columns to the label, id, group and feature roles."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from occ_lightning import names
from occ_lightning.data.config import Column
from occ_lightning.data.raw import ReadOptions
from occ_lightning.data.spec import ArrayPreprocessor, DataSpec, TableColumns, TablePreprocessor
from occ_lightning.tables import TableFile

DEFAULT_LABEL_NAMES = ("label", "class", "target")
DEFAULT_ID_NAMES = ("id", "imageid", "unnamed: 0")
_PIXEL_NAME = re.compile(r"pixel[ _]?\d+|\d+x\d+")


@dataclass(frozen=True)
class ColumnRoles:
    names: list[str]  # all column names, spelled as in the training table
    has_header: bool
    label: int | None
    id: int | None
    group: int | None = None
    dropped: dict[int, str] = field(default_factory=dict)  # the reason, by column index

    @property
    def features(self) -> dict[str, int]:
        excluded_columns = {self.label, self.id, self.group, *self.dropped}
        return {
            name: column
            for column, name in enumerate(self.names)
            if name and column not in excluded_columns
        }

    def to_table_columns(self) -> TableColumns:
        label_column, id_column = (
            None if column is None else self.names[column] for column in (self.label, self.id)
        )
        return TableColumns(self.names, self.has_header, label_column, id_column)

    def get_pixel_columns(self) -> list[int]:
        """Return the pixel columns in numeric name order, or `features` if there is no header."""
        features = self.features
        if not self.has_header:
            return list(features.values())
        pixel_names = [
            name for name in features if _PIXEL_NAME.fullmatch(names.normalize_case(name))
        ]
        return [
            features[name]
            for name in sorted(
                pixel_names, key=lambda name: names.get_natural_sort_key(name.lower())
            )
        ]


def assign_roles(file: TableFile, options: ReadOptions, require_label: bool) -> ColumnRoles:
    config, spec = options.config, options.spec
    trained_columns = spec.columns if spec else None
    columns = _resolve_column_names(file, spec)
    label_column = _find_label(file, columns, options) if require_label or spec else None
    if require_label and label_column is None:
        description = (
            f"column {trained_columns.label!r}"
            if trained_columns and trained_columns.label
            else "column with a default label name"
        )
        raise ValueError(
            f"{file.origin} has no {description}; set `label` to a column name or a zero-based "
            f"index. Its columns are {names.format_list(columns)}"
        )

    # Outside the training table, match the id, group and ignored columns by name, not by index.
    id_column = (
        _find_name(columns, [trained_columns.id])
        if trained_columns and trained_columns.id
        else None
    )
    if config.id is not None and not (require_label and trained_columns):
        id_column = find_column(file, columns, config.id, "id")
    if id_column is None:
        features = _get_trained_features(spec)
        id_column = _find_name(
            columns, [name for name in DEFAULT_ID_NAMES if _find_name(features, [name]) is None]
        )
        id_column = None if id_column == label_column else id_column
    if label_column is not None and label_column == id_column:
        raise ValueError(
            f"column {columns[label_column]!r} cannot be both the label and the id; change `label` "
            "or `id`"
        )

    def find_role_column(key: Column, role: str) -> int | None:
        # A refit may name a column that the training table did not have.
        if trained_columns is None or (key in columns and key not in trained_columns.names):
            index: int | None = find_column(file, columns, key, role)
        else:
            index = _find_name(
                columns,
                [trained_columns.names[find_column(file, trained_columns.names, key, role)]],
            )
        if index is not None and index == label_column:
            raise ValueError(
                f"column {columns[index]!r} cannot be both the label and the {role} column"
            )
        return index

    group_column = None if config.group is None else find_role_column(config.group, "group")
    dropped = {_find_name(columns, ["unnamed: 0"]): "a saved DataFrame's index"}
    dropped |= {find_role_column(key, "ignored"): "ignored" for key in config.ignore or ()}
    drop_reasons = {
        column: reason
        for column, reason in dropped.items()
        if column is not None and column not in (label_column, id_column)
    }
    return ColumnRoles(
        columns, file.has_header, label_column, id_column, group_column, drop_reasons
    )


def find_column(file: TableFile, columns: list[str], key: Column, role: str) -> int:
    """Return the index of `key`: a column name, or an index that may be negative."""
    if isinstance(key, str) and (index := _find_name(columns, [key])) is not None:
        return index
    if re.fullmatch(r"-?\d{1,9}", str(key)) and -len(columns) <= int(key) < len(columns):
        return int(key) % len(columns)
    raise ValueError(
        f"{file.origin} has no {role} column {key!r}; its columns are {names.format_list(columns)}"
    )


def _find_name(
    columns: Sequence[str], candidates: Sequence[str], require_unique: bool = False
) -> int | None:
    """Return the index in `columns` of the first of `candidates` that occurs, ignoring case.

    With `require_unique`, return None if several candidates occur.
    """
    keys = [names.normalize_case(name) for name in columns]
    indices = [keys.index(key) for key in map(names.normalize_case, candidates) if key in keys]
    return indices[0] if indices and not (require_unique and len(indices) > 1) else None


def _find_label(file: TableFile, columns: list[str], options: ReadOptions) -> int | None:
    key, trained_columns = options.config.label, options.spec.columns if options.spec else None
    if isinstance(key, str) and (index := _find_name(columns, [key])) is not None:
        return index
    if trained_columns and trained_columns.label:
        index = _find_name(columns, [trained_columns.label])
        if index is not None or trained_columns.has_header or key is None:
            return index
    if key is not None:
        return find_column(file, columns, key, "label")
    features = _get_trained_features(options.spec)
    return _find_name(
        columns,
        [name for name in DEFAULT_LABEL_NAMES if _find_name(features, [name]) is None],
        require_unique=True,
    )


def _get_trained_features(spec: DataSpec | None) -> list[str]:
    preprocessor = spec.preprocessor if spec else None
    if isinstance(preprocessor, ArrayPreprocessor):
        return preprocessor.feature_names
    return preprocessor.features if isinstance(preprocessor, TablePreprocessor) else []


def _resolve_column_names(file: TableFile, spec: DataSpec | None) -> list[str]:
    """Return the column names, spelled as in the training table.

    If either table has no header, match the columns by position.
    """
    trained_columns = spec.columns if spec else None
    trained_names = trained_columns.names if trained_columns else []
    if trained_columns and not (file.has_header and trained_columns.has_header):
        # Omitting only one of the label and id columns is ambiguous, so such a file is rejected.
        input_names = [
            name
            for name in trained_names
            if name and name not in (trained_columns.label, trained_columns.id)
        ]
        used_names = set(_get_trained_features(spec) or input_names)
        features = [name for name in input_names if name in used_names]
        for columns in trained_names, input_names, features:
            if len(columns) == len(file.names):
                return columns
        raise ValueError(
            f"{file.origin} has {len(file.names)} columns and cannot be matched by name; expected "
            f"all the training table's {len(trained_names)} columns, or only its {len(features)} "
            "features"
        )
    # "Unnamed: 0" is the name that pandas gives to a column with an empty header cell.
    name_template = "Unnamed: {}" if file.has_header else "column {}"
    columns = [name or name_template.format(column) for column, name in enumerate(file.names)]
    normalized_names = [names.normalize_case(name) for name in columns]
    name, occurrence_count = Counter(normalized_names).most_common(1)[0]
    if occurrence_count > 1:
        raise ValueError(
            f"{file.origin} has {occurrence_count} columns named {name!r}; make the names unique"
        )
    spellings = {names.normalize_case(name): name for name in trained_names}
    return [spellings.get(key, name) for key, name in zip(normalized_names, columns, strict=True)]
