"""Compare the default model's test log-loss on tables with scikit-learn baselines.

    python scripts/compare_tables.py --label label --splits 5 a.csv b.csv

The baselines get the same encoded inputs, and train on the validation rows as well.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning import seed_everything
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from occ_lightning import ClassificationDataModule, CodeClassifier, training


def compute_log_losses(table_path: Path, label: str, seed: int) -> list[float]:
    """Return the test log-loss of the default model, logistic regression and gradient boosting."""
    seed_everything(seed, verbose=False)
    datamodule = ClassificationDataModule(table_path, label=label, test_size=0.2, split_seed=seed)
    with tempfile.TemporaryDirectory() as root_directory:
        run = training.fit(
            CodeClassifier(), datamodule, default_root_dir=root_directory, enable_progress_bar=False
        )
    train_set, val_set = datamodule.train_rows, datamodule.val_rows
    test_set = datamodule.require_test_rows()
    inputs = torch.cat([train_set.inputs, val_set.inputs]).numpy()
    targets = torch.cat([train_set.targets, val_set.targets]).numpy()
    losses = [run.measures["test_ce"]]
    for baseline in (
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        HistGradientBoostingClassifier(random_state=seed),
    ):
        probabilities = baseline.fit(inputs, targets).predict_proba(test_set.inputs.numpy())
        target_probabilities = probabilities[np.arange(len(test_set)), test_set.targets.numpy()]
        losses.append(-np.log(target_probabilities.clip(1e-15)).mean())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--label", required=True)
    parser.add_argument("--splits", type=int, default=5)
    options = parser.parse_args()

    print("| table | ours | logistic regression | gradient boosting | ratio |")
    print("|---|---|---|---|---|")
    ratios = []
    for path in options.tables:
        losses = [compute_log_losses(path, options.label, seed) for seed in range(options.splits)]
        mean_losses = np.mean(losses, axis=0)
        ratios.append(mean_losses[0] / mean_losses[1:].min())
        loss_columns = " | ".join(f"{loss:.3f}" for loss in mean_losses)
        print(f"| {path.stem} | {loss_columns} | {ratios[-1]:.2f} |", flush=True)
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}")


if __name__ == "__main__":
    main()
