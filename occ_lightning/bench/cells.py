"""Benchmark configurations. This module does not import torch, to keep `--help` fast."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

EXCLUDED_COUNT = 50
IGNORED_FRACTION = 0.7
TASKS = {
    "linear": "a Linear layer, cross-entropy and backward",
    "linear_padded": f"linear, with {IGNORED_FRACTION:.0%} of the rows ignored",
    "linear_margin": "linear, with an ArcFace margin",
    "linear_softcap": "linear, with a softcap and a z-loss",
    "linear_top_k": "a Linear layer and the top k classes",
    "linear_rank": f"a Linear layer and the target's rank, with {EXCLUDED_COUNT} classes excluded",
    "train": "loss, decoding and backward",
    "loss": "loss and backward, without decoding",
    "forward": "loss and decoding, with no gradient",
    "decode": "decoding only",
    "log_probs": "every class's log-probability",
    "top_k": "the top k classes and their log-probabilities",
    "weight": "train, with class weights",
    "smoothing": "train, with label smoothing",
    "soft": "train, with a target of probabilities",
    "pixels": "train, on (images, outputs, 64 pixels)",
    "transposed": "train, on a transposed input",
    "metrics": "updating cross-entropy, MSE and error, against stock torchmetrics",
    "metric_call": "calling an accuracy metric, against stock torchmetrics",
}
METRIC_TASKS = ("metrics", "metric_call")
LAYER_STEP_TASKS = ("linear", "linear_padded", "linear_margin", "linear_softcap")
LAYER_TASKS = (*LAYER_STEP_TASKS, "linear_top_k", "linear_rank")
TOP_K_TASKS = ("linear_top_k", "top_k")
RANKING_TASKS = ("log_probs", "top_k")
TASKS_WITHOUT_LOSS = ("decode", "linear_top_k", "linear_rank", *RANKING_TASKS, *METRIC_TASKS)
CODES = ("one_hot", "binary", "constant_weight", "custom", "wide")
CUSTOM_OUTPUT_COUNT = 32
WIDE_OUTPUT_COUNT = 64
PIXEL_COUNT = 64
ALL_THREADS = 0
MAX_SCORE_COUNT = 2**28  # The baselines materialize the rows x classes score matrix.


class Cell(NamedTuple):
    """One benchmark configuration. The field names are also keys of the JSON report."""

    task: str = "train"
    rows: int = 65_536
    classes: int = 10
    code: str = "one_hot"
    loss: str = "ce"
    activation: str = "softmax"
    dtype: str = "float32"
    threads: int = ALL_THREADS
    features: int = 128  # `in_features` of the Linear layer, for `LAYER_TASKS`
    k: int = 5  # for `TOP_K_TASKS`

    @property
    def valid_row_count(self) -> int:
        ignored_fraction = IGNORED_FRACTION if self.task == "linear_padded" else 0
        return max(1, round(self.rows * (1 - ignored_fraction)))

    @property
    def flop_count(self) -> int:
        """The minimum FLOP count of the matrix products in a cell of `LAYER_TASKS`."""
        product_count = 3 if self.task in LAYER_STEP_TASKS else 1
        return product_count * 2 * self.valid_row_count * self.features * self.classes

    @property
    def is_one_hot_cross_entropy(self) -> bool:
        return (self.code, self.loss, self.activation) == ("one_hot", "ce", "softmax")

    def __str__(self) -> str:
        loss = "" if self.task in TASKS_WITHOUT_LOSS else f" {self.activation} {self.loss}"
        features = f"x{self.features}" if self.task in LAYER_TASKS else ""
        code = "" if self.task in LAYER_TASKS else f" {self.code}{loss}"
        k = f" k={self.k}" if self.task in TOP_K_TASKS else ""
        return f"{self.task} {self.rows}{features}x{self.classes}{k}{code} {self.dtype}"


def expand_cells(choices: Mapping[str, Sequence[Any]]) -> list[Cell]:
    """Return the Cartesian product of `choices`, which maps `Cell` fields to their values."""
    cells = [
        Cell(**dict(zip(choices, values, strict=True))) for values in product(*choices.values())
    ]
    for cell in cells:
        _validate_cell(cell)
    return cells


def _validate_cell(cell: Cell) -> None:
    for field, minimum in ("rows", 1), ("features", 1), ("k", 1), ("threads", 0):
        if (value := getattr(cell, field)) < minimum:
            raise ValueError(f"Expected `{field}` to be at least {minimum}, got {value}")
    if cell.task in LAYER_TASKS and not cell.is_one_hot_cross_entropy:
        raise ValueError(
            f"Task {cell.task!r} supports one-hot softmax cross-entropy only, got "
            f"codebook={cell.code!r}, loss={cell.loss!r} and activation={cell.activation!r}"
        )
    max_element_count = MAX_SCORE_COUNT * (16 if cell.task == "linear" else 1)
    element_count = max(cell.rows, cell.features) * cell.classes
    if element_count > max_element_count:
        raise ValueError(
            f"Cell '{cell}' requires a matrix of {element_count:,} elements, above the limit of "
            f"{max_element_count:,}; reduce `rows`, `features` or `classes`"
        )
    if cell.task == "pixels" and cell.rows % PIXEL_COUNT:
        raise ValueError(
            f"Expected `rows` to be a multiple of {PIXEL_COUNT} for task 'pixels', got {cell.rows}"
        )


def _expand_shapes(shapes: Sequence[tuple[int, int]], **choices: Sequence[Any]) -> list[Cell]:
    """Return the cells of `choices` for each (row count, class count) in `shapes`."""
    return [
        cell
        for row_count, class_count in shapes
        for cell in expand_cells({"rows": [row_count], "classes": [class_count], **choices})
    ]


def list_grid_cells() -> list[Cell]:
    shapes = [(4096, 3), (16_384, 10), (1_048_576, 10), (32_768, 101), (4096, 1001), (2048, 32_768)]
    trellis_shapes = [(4096, 1000), (1024, 32_768), (128, 1_000_000)]
    codes = ["one_hot", "constant_weight", "custom"]
    dtypes = ["float32", "bfloat16"]
    thread_counts = [1, ALL_THREADS]
    losses: dict[str, Any] = {"loss": ["ce", "mse"], "activation": ["softmax", "sigmoid"]}
    option_tasks = ["weight", "smoothing", "soft", "pixels", "transposed"]
    inference_tasks = ["forward", "decode", *RANKING_TASKS]
    return [
        *_list_output_layer_cells(),
        *list_recommender_cells(),
        *_expand_shapes(shapes, code=codes, **losses, dtype=dtypes, threads=thread_counts),
        *_expand_shapes(shapes, task=["loss"], dtype=dtypes, threads=thread_counts),
        *_expand_shapes(shapes, task=["forward", "decode"], code=codes),
        *_expand_shapes(shapes, task=RANKING_TASKS, code=codes[::2]),
        *_expand_shapes([(65_536, 10), (4096, 1001)], task=option_tasks, code=codes[:2]),
        *_expand_shapes(trellis_shapes, code=["binary", "constant_weight"], loss=["ce", "mse"]),
        *_expand_shapes([(32, 10), (256, 10), (128, 100)], task=["train", "loss"], code=codes[:2]),
        *_expand_shapes([(1, 1623), (32, 10)], task=inference_tasks, code=codes[::2]),
        *_expand_shapes([(128, 10), (8192, 10), (1_048_576, 10), (8192, 1001)], task=["metrics"]),
        Cell("metric_call", 128, 10),
    ]


def _list_output_layer_cells() -> list[Cell]:
    training_cells = [
        Cell("linear", row_count, class_count, threads=thread_count, features=feature_count)
        for row_count, feature_count, class_count, thread_count in [
            (128, 16, 1000, ALL_THREADS),
            (8192, 16, 1000, 1),
            (2048, 32, 33_216, ALL_THREADS),
            (4096, 64, 1056, ALL_THREADS),
            (333, 47, 100_003, 1),
            (128, 16, 250_000, ALL_THREADS),
            (777, 100, 10_007, ALL_THREADS),
            (1024, 128, 20_902, ALL_THREADS),
            (128, 1024, 1000, 1),
            (8192, 257, 1001, ALL_THREADS),
            (256, 512, 20_928, 1),
            (512, 768, 50_257, ALL_THREADS),
            (256, 256, 250_000, ALL_THREADS),
            (256, 32, 1_000_000, ALL_THREADS),
            (512, 64, 300_007, ALL_THREADS),
            (256, 128, 1_000_000, ALL_THREADS),
            (512, 512, 100_000, ALL_THREADS),
        ]
    ]
    bfloat16_cells = [cell._replace(dtype="bfloat16") for cell in training_cells]
    top_k_cells = [
        Cell("linear_top_k", row_count, class_count, features=feature_count)
        for row_count, feature_count, class_count in [
            (32, 16, 1000),
            (32, 768, 50_257),
            (256, 64, 20_902),
            (1024, 512, 1001),
            (129, 128, 250_000),
            (256, 32, 1_000_000),
            (1024, 64, 100_003),
            (256, 512, 100_000),
        ]
    ]
    return [*training_cells, *bfloat16_cells, *top_k_cells]


def list_recommender_cells() -> list[Cell]:
    """Return the cells of padded steps, ranks, top-k, margins and softcaps with many classes."""
    retrieval_shapes = [
        (1024, 128, 10_007),
        (512, 64, 100_003),
        (64, 256, 250_000),
        (64, 32, 1_000_000),
    ]
    shapes_by_task = {
        "linear": [(5120, 64, 12_101)],
        "linear_padded": [(5120, 64, 12_101), (512, 256, 100_003), (214, 32, 1_000_000)],
        "linear_rank": retrieval_shapes,
        "linear_top_k": retrieval_shapes,
        "linear_margin": [(1024, 128, 10_007), (256, 128, 100_003)],
        "linear_softcap": [(2048, 64, 10_007), (256, 256, 50_257)],
    }
    return [
        Cell(task, row_count, class_count, features=feature_count, k=k)
        for task, shapes in shapes_by_task.items()
        for k in ((10, 100) if task == "linear_top_k" else (Cell().k,))
        for row_count, feature_count, class_count in shapes
    ]


def list_cpu_sample_cells() -> list[Cell]:
    """Return 27 cells that cover the grid's main shapes, codes, losses, dtypes and tasks."""
    return [
        Cell("linear", 2048, 33_216, features=32),
        Cell("linear", 1024, 20_902, features=128),
        Cell("linear_top_k", 256, 20_902, features=64),
        Cell("train", 16_384, 10),
        Cell("train", 16_384, 10, "constant_weight", "mse", "sigmoid", "bfloat16", 1),
        Cell("train", 16_384, 10, "custom", "mse", threads=1),
        Cell("train", 4096, 3, "one_hot", "mse", "sigmoid", threads=1),
        Cell("train", 4096, 3, "constant_weight", dtype="bfloat16"),
        Cell("train", 4096, 3, "custom", "ce", "sigmoid"),
        Cell("train", 1_048_576, 10, "one_hot", "mse", dtype="bfloat16"),
        Cell("train", 1_048_576, 10, "constant_weight", threads=1),
        Cell("train", 1_048_576, 10, "custom", "mse", "sigmoid", "bfloat16"),
        Cell("train", 32_768, 101, "one_hot", "ce", "sigmoid", "bfloat16", 1),
        Cell("train", 32_768, 101, "constant_weight", "mse"),
        Cell("train", 32_768, 101, "custom", dtype="bfloat16", threads=1),
        Cell("train", 4096, 1001, threads=1),
        Cell("train", 4096, 1001, "constant_weight", "ce", "sigmoid"),
        Cell("train", 4096, 1001, "custom", "mse", dtype="bfloat16"),
        Cell("train", 2048, 32_768, "one_hot", "mse", "sigmoid", "bfloat16"),
        Cell("train", 2048, 32_768, "custom"),
        Cell("loss", 4096, 3),
        Cell("loss", 4096, 1001),
        Cell("forward", 32_768, 101),
        Cell("decode", 1_048_576, 10, "constant_weight"),
        Cell("metrics", 8192, 10),
        Cell("soft", 4096, 1001),
        Cell("train", 256, 10),
    ]


def list_gpu_sample_cells() -> list[Cell]:
    """Return cells in priority order, because a GPU run may reach its timeout."""
    return [
        Cell("train", 4_194_304, 10),
        Cell("train", 8192, 32_768, dtype="bfloat16"),
        Cell("linear", 8192, 50_257, dtype="bfloat16", features=768),
        Cell("train", 4_194_304, 10, "constant_weight"),
        Cell("train", 65_536, 1623, "wide"),
        *_expand_shapes([(1_048_576, 101)], dtype=["float32", "bfloat16"]),
        Cell("train", 8192, 32_768),
        Cell("train", 128, 10),
        Cell("linear", 4096, 20_902, features=64),
        Cell("top_k", 16_384, 1623, "wide"),
        *_expand_shapes([(65_536, 10)], code=["one_hot", "constant_weight"]),
        *_expand_shapes([(32_768, 4097)], code=["one_hot", "custom"]),
        Cell("train", 65_536, 1623, "wide", dtype="bfloat16"),
        Cell("train", 1_048_576, 101, "custom", "mse"),
        Cell("train", 1_048_576, 10, "one_hot", "ce", "sigmoid"),
        Cell("train", 1024, 32_768, "constant_weight"),
        *(
            Cell("linear", 4096, class_count, dtype="bfloat16", features=feature_count)
            for feature_count, class_count in [
                (32, 1_000_000),
                (64, 100_003),
                (128, 1_000_000),
                (512, 100_000),
            ]
        ),
    ]
