"""Accumulates the metrics that a classifier logs for each split and dataloader."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional import mean_absolute_error
from torchmetrics.functional.classification import multiclass_cohen_kappa
from torchmetrics.utilities import dim_zero_cat

from occ_lightning.data import DataSpec
from occ_lightning.metrics import HitRate, MeanReciprocalRank
from occ_lightning.metrics.sums import RunningSums
from occ_lightning.models.calibration import TemperatureFit
from occ_lightning.ops import Results, Total

MAX_LOGGED_RECALLS = 100


class EpochMetrics(RunningSums):
    """The loss and the kernel's metrics over one dataloader, summed across processes."""

    def __init__(self) -> None:
        super().__init__(len(Total) + 2)

    def add_batch(self, results: Results, targets: Tensor, class_weight: Tensor | None) -> None:
        """Add a batch, weighting its mean loss by the denominator of that mean."""
        totals = results.totals
        divisor = totals[Total.ROWS]
        if class_weight is not None:
            divisor = (class_weight[targets.clamp(min=0)] * (targets >= 0)).sum().to(totals)
        loss = torch.where(divisor > 0, results.loss.detach() * divisor, 0)
        self.update(torch.cat([totals, torch.stack([loss, divisor])]))

    def compute_means(self) -> dict[str, float]:
        sums = self.compute()
        means = (sums / sums[Total.ROWS]).tolist()
        return {
            "loss": float(sums[-2] / sums[-1]),
            "ce": means[Total.CE],
            "mse": means[Total.MSE],
            "error": means[Total.ERRORS],
            "accuracy": 1 - means[Total.ERRORS],
        }


class ClassMetrics(Metric):
    """The test metrics that need each row's predicted class.

    Attributes:
        recall: The recall of each class that has test rows, by label, after `compute`.
    """

    full_state_update = False
    rows: list[Tensor]

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.spec = spec
        self.recall: dict[str, float] = {}
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, classes: Tensor, targets: Tensor, ranks: Tensor) -> None:
        """Add a batch. The targets' `ranks` are read only if `spec.has_many_classes`."""
        self.rows.append(torch.stack([classes, targets, ranks], 1))

    def compute(self) -> dict[str, float]:
        rows, class_names = dim_zero_cat(self.rows).cpu(), self.spec.class_names
        classes, targets, ranks = rows[rows[:, 1] >= 0].T
        if not len(targets):
            return {}
        # torchmetrics would build a confusion matrix, whose memory is quadratic in the classes.
        present_classes, indices = torch.stack([classes, targets]).unique(return_inverse=True)
        predicted_counts, target_counts, correct_counts = (
            x.bincount(minlength=len(present_classes))
            for x in (*indices, indices[0, classes == targets])
        )
        recall, is_target = correct_counts / target_counts, target_counts > 0
        f1 = 2 * correct_counts / (predicted_counts + target_counts)
        labels = (class_names[index] for index in present_classes[is_target].tolist())
        self.recall = dict(zip(labels, recall[is_target].tolist(), strict=True))
        values = {
            "balanced_accuracy": recall[is_target].mean(),
            "macro_f1": f1[present_classes >= 0].mean(),
        }
        if self.spec.has_many_classes:
            values["top5_accuracy"] = HitRate(5)(ranks)
            values["mean_reciprocal_rank"] = MeanReciprocalRank()(ranks)
        if self.spec.unseen:
            is_unseen = torch.isin(targets, torch.tensor(self.spec.unseen))
            for name, mask in ("accuracy_seen", ~is_unseen), ("accuracy_unseen", is_unseen):
                if mask.any():
                    values[name] = (classes == targets)[mask].double().mean()
        if self.spec.has_ordinal_metrics and classes.min() >= 0:
            values["mae"] = mean_absolute_error(classes, targets)
            values["kappa"] = multiclass_cohen_kappa(
                classes, targets, len(class_names), "quadratic"
            )
        recalls = self.recall if len(class_names) <= MAX_LOGGED_RECALLS else {}
        return {name: float(value) for name, value in values.items()} | {
            f"recall/{label}": value for label, value in recalls.items()
        }


class MetricStore:
    """Holds a model's metrics outside its submodules, where no dtype cast can round their sums."""

    def __init__(self) -> None:
        self.temperature_fit: TemperatureFit | None = None
        self.class_metrics: ClassMetrics | None = None
        self._by_split: dict[str, dict[int, EpochMetrics]] = {}

    def reset_split(self, split: str) -> None:
        self._by_split[split] = {}

    def get_metrics(self, split: str, dataloader_index: int, device: torch.device) -> EpochMetrics:
        by_dataloader = self._by_split.setdefault(split, {})
        if dataloader_index not in by_dataloader:
            by_dataloader[dataloader_index] = EpochMetrics().to(device)
        return by_dataloader[dataloader_index]

    def compute_logged_values(self, split: str) -> dict[str, float]:
        """Return the metrics by logged name. Dataloader 0's metrics also appear unsuffixed."""
        by_dataloader = self._by_split.get(split, {})
        values: dict[str, float] = {}
        for index, metrics in by_dataloader.items():
            suffixes = [""] if index == 0 else []
            suffixes += [f"/dataloader_idx_{index}"] if len(by_dataloader) > 1 else []
            means = metrics.compute_means()
            values |= {name + suffix: means[name] for suffix in suffixes for name in means}
        if split == "test" and self.class_metrics is not None:
            values |= self.class_metrics.compute()
        return {f"{split}_{name}": value for name, value in values.items()}
