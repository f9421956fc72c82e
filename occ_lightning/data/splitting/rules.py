"""The splitting algorithms that depend on the stored format. See `migrations/` for old formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from occ_lightning import names
from occ_lightning.data.dataset import EncodedDataset
from occ_lightning.data.duplicates import Indices, merge_groups
from occ_lightning.data.labels import Labels, list_unseen_classes, sort_by_order
from occ_lightning.data.raw import Inputs, RawSplit
from occ_lightning.data.spec import DATA_VERSION, Preprocessor
from occ_lightning.data.splitting.holdout import select_held_out_rows
from occ_lightning.data.splitting.near_duplicates import Features, find_rounded_copies


@dataclass(frozen=True)
class SplitRules:
    """The splitting algorithms of the current format. Instances of the same class compare equal."""

    data_version: ClassVar[int] = DATA_VERSION
    validates_inputs: ClassVar[bool] = True  # rejects misleading labels, drops misleading columns
    matches_approximately: ClassVar[bool] = True  # also match rounded rows and respelled groups

    def group_rows(self, split: RawSplit) -> Indices:
        """Return a group index per row, shared by equal rows, rounded copies and `split.groups`.

        A group is never divided between splits.
        """
        pairs = find_rounded_copies([Features(split.inputs)], split.inputs.hashes)
        return merge_groups(split.compute_row_groups(), *pairs)

    def list_classes(
        self,
        labels: Labels,
        classes: Sequence[str] | None,
        codebook_classes: Sequence[str],
        trained_order: Sequence[str],
    ) -> tuple[str, ...]:
        """Return the data's classes and `codebook_classes`, merged into one order.

        `trained_order` is a trained model's class order. It is returned if it has the same
        classes, unless it contradicts `classes`.
        """
        class_names = labels.resolve_class_names(classes)
        unseen_classes = list_unseen_classes(class_names, codebook_classes)
        all_classes = (*class_names, *unseen_classes)
        order = classes or labels.declared_order
        if set(trained_order) == set(all_classes) and (
            not classes or all_classes == tuple(trained_order)
        ):
            return tuple(trained_order)
        if not unseen_classes:
            return class_names
        if not order or (
            names.are_numbers(all_classes) and list(order) == names.sort_labels(order)
        ):
            return tuple(names.sort_labels(all_classes))
        indices = names.find_label_indices(unseen_classes, order)
        if missing := [
            name for name, index in zip(unseen_classes, indices, strict=True) if index is None
        ]:
            raise ValueError(
                f"the codebook lists {names.format_list(missing)}, whose position in the class "
                f"order {names.format_list(order)} is unknown; list every class in `classes`"
            )
        return tuple(sort_by_order(all_classes, order))

    def are_classes_ordered(self, labels: Labels, class_names: Sequence[str]) -> bool:
        """Return whether `labels` make the order of `class_names` ordinal."""
        if labels.declared_order:
            indices = names.find_label_indices(class_names, labels.declared_order)
            if None not in indices:
                return list(class_names) == sort_by_order(class_names, labels.declared_order)
        return labels.is_ordered and (
            tuple(class_names) == tuple(labels.values) or names.are_numbers(class_names)
        )

    def hold_out_rows(
        self,
        targets: Tensor,
        groups: Indices,
        row_counts: dict[str, int],
        seed: int,
        exposures: NDArray[np.int8] | None,
    ) -> dict[str, Tensor]:
        return select_held_out_rows(targets, groups, row_counts, seed, exposures)

    def fit_preprocessor(
        self, inputs: Inputs, indices: Tensor
    ) -> tuple[tuple[int, ...], Preprocessor]:
        return inputs.fit_preprocessor(indices)

    def compute_fingerprint(self, dataset: EncodedDataset) -> str:
        return dataset.fingerprint
