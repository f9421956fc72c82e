"""Measure the tables of docs/codes.md.

    python scripts/code_tables.py hangul|hanzi|omniglot DIRECTORY [SEED_COUNT]

DIRECTORY contains the output of make_glyphs.py, or Omniglot's images as
ALPHABET/CHARACTER/NUMBER_DRAWER.png at any depth. Results are cached in DIRECTORY/results, so an
interrupted run resumes. All cached results are plotted in DIRECTORY/codes.png.
"""

import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning import seed_everything
from matplotlib.figure import Figure

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.bench.timing import time_interleaved
from occ_lightning.cli.allocator import configure_allocator
from occ_lightning.data.preprocessing.augmentation import apply_random_warp
from occ_lightning.models.rounding import round_codewords

SPLIT_BY_DRAWER = ["train"] * 14 + ["val"] * 2 + ["test"] * 4
BIT_COUNTS = (256, 128, 64)
Result = dict[str, Any]
ResultsByCode = dict[str, list[Result]]  # The result of each seed, by the code's label.


def load_omniglot(directory: Path) -> ClassificationDataModule:
    """Load Omniglot, copying its images into a SPLIT/CLASS layout on first use."""
    root_directory = directory / "omniglot"
    if not root_directory.exists():
        for path in list(directory.rglob("*_[0-9][0-9].png")):
            split = SPLIT_BY_DRAWER[int(path.stem[-2:]) - 1]
            class_directory = root_directory / split / f"{path.parents[1].name}-{path.parent.name}"
            class_directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, class_directory)
    return ClassificationDataModule(root_directory, handwriting=True, image_size=28)


def load_glyphs(path: Path, hold_out_classes: bool) -> ClassificationDataModule:
    """Load a file of make_glyphs.py. `hold_out_classes` keeps 20% of the classes for test only."""
    arrays = np.load(path)
    splits = [(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "val", "test")]
    if hold_out_classes:
        classes = np.unique(arrays["y_train"])
        unseen_classes = np.random.RandomState(0).permutation(classes)[: len(classes) // 5]
        # Filter the validation split too, so that these classes do not affect model selection.
        for index, (images, labels) in enumerate(splits[:2]):
            is_seen = ~np.isin(labels, unseen_classes)
            splits[index] = images[is_seen], labels[is_seen]
    return ClassificationDataModule.from_datasets(*splits)


def create_result(model: CodeClassifier, metrics: dict[str, float], seconds: float) -> Result:
    byte_count = sum(tensor.nbytes for tensor in model.head.state_dict().values())
    return metrics | {"outputs": model.head.num_outputs, "bytes": byte_count, "seconds": seconds}


def evaluate_codebook(
    label: str, codebook: Any, datamodule: ClassificationDataModule, seed: int
) -> Iterator[tuple[str, Result]]:
    """Yield the labeled result of one fit and, for learned codewords, of each of `BIT_COUNTS`."""
    seed_everything(seed, verbose=False)
    with tempfile.TemporaryDirectory() as directory:
        model = CodeClassifier(codebook)
        run = training.fit(model, datamodule, default_root_dir=directory, enable_progress_bar=False)
        yield label, create_result(model, run.measures, run.seconds)
        if codebook != "learnt":
            return
        for bit_count in BIT_COUNTS:
            model = CodeClassifier.load_from_checkpoint(run.folder / "best.ckpt", bits=bit_count)
            round_codewords(model, datamodule)
            metrics = training.evaluate(model, datamodule)
            metrics |= training.evaluate(model, datamodule, "validate")
            result = create_result(model, metrics, run.seconds)
            yield f"{label}, rounded to {bit_count} bits", result


def print_speedup(name: str, baseline: Callable[[], object], fused: Callable[[], object]) -> None:
    calls = {"baseline": baseline, "fused": fused}
    timings = time_interleaved(calls, torch.device("cpu"), min_seconds=3)
    baseline_ms, fused_ms = timings["baseline"].seconds * 1e3, timings["fused"].seconds * 1e3
    print(f"{name}: {fused_ms:.2f} ms against {baseline_ms:.2f} ms, {baseline_ms / fused_ms:.1f}x")


def time_against_plain_pytorch(datamodule: ClassificationDataModule) -> None:
    """Time a training step and a prediction against a one-hot network with torch's loss."""
    baseline_model = CodeClassifier()
    learned_model = CodeClassifier("learnt")
    rounded_model = CodeClassifier("learnt", bits=256)
    for model in baseline_model, learned_model, rounded_model:
        model.prepare_fit(datamodule)
    round_codewords(rounded_model, datamodule)
    indices = torch.randperm(len(datamodule.train_rows))[: datamodule.batch_size]
    images, targets = datamodule.train_rows[indices]

    def run_step(model: CodeClassifier, optimizer: torch.optim.Optimizer) -> None:
        augmented = apply_random_warp(images, datamodule.distortion, torch.default_generator)
        features = model.extract_features(augmented)
        if model is baseline_model:
            F.cross_entropy(model.head(features), targets, label_smoothing=0.1).backward()
        else:
            model.head.loss(features, targets, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()

    def bind_step(model: CodeClassifier) -> Callable[[], None]:
        return partial(run_step, model, torch.optim.AdamW(model.parameters(), fused=True))

    def predict_with_baseline(batch: torch.Tensor) -> object:
        return baseline_model(batch).softmax(1).max(1)

    print_speedup(
        "a training step with 64 learnt outputs",
        bind_step(baseline_model),
        bind_step(learned_model),
    )
    baseline_model.eval()
    rounded_model.eval()
    with torch.no_grad():
        for batch in images[:1], images[:256]:
            print_speedup(
                f"predicting {len(batch)} with 256 bits",
                partial(predict_with_baseline, batch),
                partial(rounded_model.predict, batch),
            )


def read_results(directory: Path) -> dict[str, ResultsByCode]:
    """Return the cached results by dataset name."""
    results_by_dataset: dict[str, ResultsByCode] = {}
    for path in sorted(directory.glob("results/*.json")):
        results_by_code = results_by_dataset.setdefault(path.stem.split("-")[0], {})
        for label, result in json.loads(path.read_text()).items():
            results_by_code.setdefault(label, []).append(result)
    return results_by_dataset


def compute_mean(results: list[Result], key: str) -> float:
    return statistics.fmean(result[key] for result in results)


def print_table(results_by_code: ResultsByCode) -> None:
    print("| code | outputs | test accuracy | seeds | output layer, MB | training, s |")
    print("|---|---|---|---|---|---|")
    for label, results in results_by_code.items():
        accuracy_key = "test_accuracy_unseen" if "unseen" in label else "test_accuracy"
        accuracy = compute_mean(results, accuracy_key)
        megabytes = compute_mean(results, "bytes") / 1e6
        seconds = compute_mean(results, "seconds")
        print(
            f"| {label} | {results[0]['outputs']:,} | {accuracy:.2%} | {len(results)} "
            f"| {megabytes:.2f} | {seconds:.0f} |"
        )


def save_chart(results_by_dataset: dict[str, ResultsByCode], path: Path) -> None:
    dataset_names = sorted(results_by_dataset)
    figure = Figure(figsize=(3.8 * len(dataset_names), 3.4), layout="constrained")
    (subplots,) = figure.subplots(1, len(dataset_names), squeeze=False)
    for axes, name in zip(subplots, dataset_names, strict=True):
        for label, results in results_by_dataset[name].items():
            if "unseen" in label:
                continue
            megabytes = compute_mean(results, "bytes") / 1e6
            accuracy_percent = 100 * compute_mean(results, "test_accuracy")
            marker = "s" if label == "one-hot" else "o"
            axes.plot(megabytes, accuracy_percent, marker, label=label.split(", ")[-1])
        axes.legend(fontsize="small")
        axes.set(title=name, xscale="log", xlabel="output layer, MB", ylabel="test accuracy, %")
        axes.margins(0.25)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def get_codebooks(dataset_name: str, directory: Path) -> dict[str, Any]:
    """Return the codebooks to compare on `dataset_name`, by label."""
    if dataset_name == "hangul":
        attributes_path = directory / "hangul_attributes.csv"
        return {
            "one-hot": "one_hot",
            "attributes": attributes_path,
            "attributes, a fifth unseen": attributes_path,
        }
    if dataset_name == "omniglot":
        return {"one-hot": "one_hot", "learnt": "learnt", "binary": "binary"}
    return {"one-hot": "one_hot", "learnt": "learnt"}


def main(dataset_name: str, directory: Path, seed_count: int = 3) -> None:
    configure_allocator()
    (directory / "results").mkdir(exist_ok=True)
    for index, (label, codebook) in enumerate(get_codebooks(dataset_name, directory).items()):
        if dataset_name == "omniglot":
            datamodule = load_omniglot(directory)
        else:
            datamodule = load_glyphs(directory / f"{dataset_name}.npz", "unseen" in label)
        for seed in range(seed_count):
            path = directory / "results" / f"{dataset_name}-{index}-{seed}.json"
            if not path.exists():
                results = dict(evaluate_codebook(label, codebook, datamodule, seed))
                path.write_text(json.dumps(results))
    results_by_dataset = read_results(directory)
    print_table(results_by_dataset.get(dataset_name, {}))
    save_chart(results_by_dataset, directory / "codes.png")
    if dataset_name == "hanzi":
        time_against_plain_pytorch(datamodule)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
