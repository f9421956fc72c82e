"""Time the package's interfaces, interleaved with their plain PyTorch equivalents.

    python scripts/time_interfaces.py

Requires the onnx and timm extras. Weights are random, which does not affect times or file sizes.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, CodeHead, training
from occ_lightning.bench.timing import time_interleaved

HEAD_SHAPES = [(24, 96, 700), (600, 200, 30_011)]  # (row count, feature count, class count)


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    baseline: Callable[[], object]


class Top1Network(nn.Sequential):
    def forward(self, images: Tensor) -> Any:
        return super().forward(images).softmax(1).topk(1)


def run_backward(module: nn.Module, compute_loss: Callable[[], Tensor]) -> None:
    module.zero_grad()
    compute_loss().backward()


def generate_head_cases(row_count: int, feature_count: int, class_count: int) -> Iterator[Case]:
    features = torch.randn(row_count, feature_count, requires_grad=True)
    target = torch.randint(class_count, (row_count,))
    wide_codebook = Codebook(torch.randint(2, (class_count, 72)))
    matrix = wide_codebook.matrix

    def generate_cases(
        name: str, head: CodeHead, scorer: Callable[[Any], Tensor]
    ) -> Iterator[Case]:
        yield Case(
            f"`CodeHead.loss` and backward, {name}",
            partial(run_backward, head, lambda: head.loss(features, target)),
            partial(run_backward, head, lambda: F.cross_entropy(scorer(head), target)),
        )
        yield Case(
            f"`CodeHead.predict`, top 5, {name}",
            partial(head.predict, features, 5),
            torch.no_grad()(lambda: scorer(head).softmax(1).topk(5)),
        )

    one_hot_head = CodeHead(feature_count, Codebook.one_hot(class_count))
    learned_head = CodeHead.learnt(feature_count, class_count, 48)
    wide_head = CodeHead(feature_count, wide_codebook)
    yield from generate_cases("one-hot", one_hot_head, lambda head: head.linear(features))
    yield from generate_cases(
        "learnt", learned_head, lambda head: head.classes(head.linear(features))
    )
    yield from generate_cases("72 bits", wide_head, lambda head: head.linear(features) @ matrix.T)


def generate_table_cases(row_count: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30_000, 23))).add_prefix("x")
    datamodule = ClassificationDataModule.from_datasets((frame, rng.integers(9, size=len(frame))))
    model = CodeClassifier(decoder="median")
    model.prepare_fit(datamodule)
    inputs = datamodule.train_rows[torch.arange(row_count)][0]
    model.eval()

    @torch.no_grad()
    def predict_median() -> Any:
        scores = model.head.linear(model.neck(model.backbone(inputs)))
        return (scores.softmax(1).cumsum(1) < 0.5).sum(1)

    name = "`model.predict` of a table's tensor, median"
    yield Case(name, partial(model.predict, inputs), predict_median)


def generate_backbone_cases(row_count: int) -> Iterator[Case]:
    model_name = "mobilenetv3_small_100.lamb_in1k"
    input_shape = (3, 224, 224)
    model = CodeClassifier(backbone=f"timm/{model_name}", num_classes=37, input_shape=input_shape)
    baseline = timm.create_model(model_name, num_classes=37)
    images = torch.rand(row_count, *input_shape)
    target = torch.randint(37, (row_count,))

    def compute_loss() -> Tensor:
        return model.head.loss(model.extract_features(images), target)

    def compute_baseline_loss() -> Tensor:
        return F.cross_entropy(baseline((images - 0.45) / 0.22), target)

    yield Case(
        "a timm backbone's forward and backward",
        partial(run_backward, model, compute_loss),
        partial(run_backward, baseline, compute_baseline_loss),
    )


def bind_onnx_session(path: Path, images: Tensor) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    # Otherwise the threads of an idle session busy-wait and slow down the session being timed.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {session.get_inputs()[0].name: images.numpy()})


def generate_export_cases(row_count: int, directory: Path) -> Iterator[Case]:
    """Yield cases for the hanzi network, with its plain one-hot layers as the baseline."""
    size_options: dict[str, Any] = {"num_classes": 20_902, "input_shape": (1, 32, 32)}
    models = {
        "one_hot": CodeClassifier(**size_options),
        "bits": CodeClassifier(Codebook(torch.randint(2, (20_902, 256))), **size_options),
    }
    for stem, model in models.items():
        model.eval().load_state_dict(model.state_dict())  # Loading marks the model as trained.
        for path in directory / f"{stem}.onnx", directory / f"{stem}.pt2":
            if not path.exists():
                training.export(model, path)
                print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB")

    model = models["one_hot"]
    images = torch.rand(row_count, 1, 32, 32)
    baseline = Top1Network(model.backbone, model.neck, model.head.linear).eval()
    torch.onnx.export(baseline, (images,), directory / "baseline.onnx", verbose=False)

    labels = {"one_hot": "one-hot", "bits": "256 bits"}
    for stem, label in labels.items():
        yield Case(
            f"ONNX file, {label}",
            bind_onnx_session(directory / f"{stem}.onnx", images),
            bind_onnx_session(directory / "baseline.onnx", images),
        )
    for stem, label in labels.items():
        module = torch.export.load(directory / f"{stem}.pt2").module()
        yield Case(
            f"`.pt2` file, {label}",
            torch.no_grad()(partial(module, images)),
            torch.no_grad()(partial(baseline, images)),
        )


def print_timings(size_label: str, cases: Iterator[Case]) -> None:
    for case in cases:
        calls = {"ours": case.ours, "baseline": case.baseline}
        timings = time_interleaved(calls, torch.device("cpu"), min_seconds=1)
        our_ms, baseline_ms = timings["ours"].seconds * 1e3, timings["baseline"].seconds * 1e3
        timing_columns = f"{our_ms:.3g} | {baseline_ms:.3g} | {baseline_ms / our_ms:.2f}"
        print(f"| {case.name} | {size_label} | {timing_columns} |", flush=True)


def main() -> None:
    for shape in HEAD_SHAPES:
        print_timings(" x ".join(f"{size:,}" for size in shape), generate_head_cases(*shape))
    for row_count in 3, 5000:
        print_timings(f"batch of {row_count:,}", generate_table_cases(row_count))
    for row_count in 3, 40:
        print_timings(f"batch of {row_count}", generate_backbone_cases(row_count))
    with tempfile.TemporaryDirectory() as directory:
        for row_count in 1, 200:
            cases = generate_export_cases(row_count, Path(directory))
            print_timings(f"batch of {row_count}", cases)


if __name__ == "__main__":
    main()
