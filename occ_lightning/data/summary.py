"""Formats the summary of a dataset that `describe` returns and `occ fit` prints."""

from collections.abc import Iterator

import numpy as np

from occ_lightning.data.dataset import EncodedDataset
from occ_lightning.data.duplicates import isin
from occ_lightning.data.readers.torch_dataset import DatasetInputs
from occ_lightning.data.spec import ArrayPreprocessor, ImagePreprocessor, TablePreprocessor
from occ_lightning.data.splitting.near_duplicates import Features
from occ_lightning.data.splitting.splits import Splits
from occ_lightning.names import format_list, pluralize

_MAX_LISTED_COLUMNS, _MAX_LISTED_CLASSES = 40, 5


def summarize_splits(splits: Splits) -> str:
    sizes = (
        f"{splits.config.source}: {len(splits.train):,} training, {len(splits.val):,} validation "
        f"and {len(splits.test or ()):,} test rows."
    )
    lines = [
        " ".join([sizes, *_iter_reader_notes(splits)]),
        _format_class_sizes(splits.train),
        _format_missing_test_classes(splits.test),
        _format_overlap(splits),
        *_iter_input_descriptions(splits),
    ]
    return "\n".join(filter(None, lines))


def summarize_test_source(splits: Splits) -> str:
    """Summarize `test_source` without reading the training source, which may no longer exist."""
    dataset = splits.test
    assert dataset is not None
    size = f"{splits.config.test_source}: {pluralize(len(dataset), 'test row')}."
    lines = [f"{size} {splits.notes['test']}".rstrip(), _format_missing_test_classes(dataset)]
    if (overlap := splits.overlaps.get("test")) and overlap.compared_count:
        count = pluralize(int(overlap.is_seen.sum()), "test row")
        is_sample = overlap.compared_count < len(dataset)
        sample = f" in a sample of {overlap.compared_count:,}" if is_sample else ""
        lines.append(f"Overlap with training: {count}{sample} with the input of a training row.")
    return "\n".join(filter(None, lines))


def _iter_reader_notes(splits: Splits) -> Iterator[str]:
    for name, note in splits.notes.items():
        if note and (name == "train" or note != splits.notes.get("train")):
            yield note if name == "train" else f"In `{name}_source`: {note}"


def _format_absent_classes(dataset: EncodedDataset) -> str:
    """Count and list the classes without rows in `dataset`; return "" if no class is absent."""
    class_names = dataset.spec.class_names
    class_sizes = np.bincount(dataset.targets.numpy(), minlength=len(class_names))
    absent = [class_names[index] for index in np.flatnonzero(class_sizes == 0)]
    return f"{len(absent):,} ({format_list(absent, _MAX_LISTED_CLASSES)})" if absent else ""


def _format_class_sizes(dataset: EncodedDataset) -> str:
    class_sizes = np.bincount(dataset.targets.numpy())
    extremes = np.where(class_sizes > 0, class_sizes, len(dataset)).argmin(), class_sizes.argmax()
    smallest, largest = (
        f"{class_sizes[index]:,} ({dataset.spec.class_names[index]})" for index in extremes
    )
    text = f"{dataset.spec}. Training rows per class: from {smallest} to {largest}."
    absent = _format_absent_classes(dataset)
    return f"{text} Classes with no training rows: {absent}." if absent else text


def _format_missing_test_classes(dataset: EncodedDataset | None) -> str:
    if dataset is None:
        return ""
    return f"Classes missing from the test rows: {_format_absent_classes(dataset) or 'none'}."


def _format_overlap(splits: Splits) -> str:
    train_hashes, overlaps = splits.train.hashes, []
    for name, label in ("val", "validation"), ("test", "test"):
        dataset: EncodedDataset | None = getattr(splits, name)
        if dataset is not None:
            hashes = dataset.hashes
            # `isin` builds a hash table of its second argument, so keep that argument small.
            is_seen = isin(hashes, train_hashes[isin(train_hashes, hashes)])
            if name in splits.overlaps:
                is_seen |= splits.overlaps[name].is_seen
            if count := int(is_seen.sum()):
                overlaps.append(f"{pluralize(count, f'{label} row')} ({count / len(dataset):.1%})")
    has_numbers = Features(splits.raw_train.inputs).column_count > 0
    compares_rounded = has_numbers and splits.rules.matches_approximately
    text = (
        f"Overlap with training: {' and '.join(overlaps) or 'no held-out row'} with the input of a "
        f"training row, {'exactly or after rounding' if compares_rounded else 'exactly'}; "
        "other similarity is not checked."
    )
    if splits.test is not None and (
        count := int(isin(splits.test.hashes, splits.val.hashes).sum())
    ):
        text += f" Overlap with validation: {pluralize(count, 'test row')}."
    return text


def _iter_input_descriptions(splits: Splits) -> Iterator[str]:
    spec, split = splits.spec, splits.raw_train
    preprocessor, roles, dropped = spec.preprocessor, {}, {}
    if isinstance(split.inputs, DatasetInputs) and split.inputs.unaugmented.is_random:
        yield (
            "The Dataset's transforms are random, so each held-out row is one fixed sample of "
            "them, and an overlap may go undetected. To hold out untransformed rows, pass "
            "`unaugmented`."
        )
    if spec.columns:
        roles = {"Label": [spec.columns.label], "Id": [spec.columns.id]}
    if split.groups:
        roles["Group"] = [f"{splits.config.group} ({pluralize(len(split.groups.values), 'group')})"]
    match preprocessor:
        case ArrayPreprocessor():
            roles["Features whose outliers are clipped"] = list(map(str, preprocessor.clip))
        case ImagePreprocessor(pixel_range=(minimum, maximum)):
            yield f"Pixel values from {minimum:g} to {maximum:g} are scaled to 8 bits."
        case TablePreprocessor():
            dropped = _get_drop_reasons(preprocessor)
            roles["Numbers"] = [name for name in preprocessor.numbers if name not in dropped]
            roles["Text"] = [name for name in preprocessor.categories if name not in dropped]
    yield " ".join(
        f"{role}: {format_list(column_names, _MAX_LISTED_COLUMNS)}."
        for role, columns in roles.items()
        if (column_names := [name for name in columns if name])
    )
    if dropped:
        reasons = [f"{name} ({reason})" for name, reason in dropped.items()]
        yield f"Dropped: {format_list(reasons, _MAX_LISTED_COLUMNS)}."


def _get_drop_reasons(preprocessor: TablePreprocessor) -> dict[str, str]:
    constant_columns = {
        name: "constant in training"
        for name, (_, scale, has_flag) in preprocessor.numbers.items()
        if scale == np.inf and not has_flag
    }
    unique_columns = {
        name: "no value recurs" for name, values in preprocessor.categories.items() if not values
    }
    return preprocessor.dropped | constant_columns | unique_columns
