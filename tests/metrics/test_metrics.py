"""Values, precision and torchmetrics integration of the metrics."""

import math
import pickle

import pytest
import sklearn.metrics
import torch
from torchmetrics import MetricCollection, MetricTracker

from occ_lightning import Codebook, CodeLoss, metrics
from occ_lightning.metrics import base
from occ_lightning.ops import options

CODEBOOK = Codebook.constant_weight(10)
METRIC_CLASSES = [
    metric_class
    for name in metrics.__all__
    if issubclass(metric_class := getattr(metrics, name), metrics.base.TotalsMetric)
]


def create_batch(row_count=200):
    target = torch.randint(10, (row_count,))
    return torch.randn(row_count, 5) + CODEBOOK.matrix[target], target


def compute_value(metric, preds, target, device="cpu"):
    preds, target = torch.as_tensor(preds).to(device), torch.as_tensor(target).to(device)
    metric.to(device).update(preds, target)
    return float(metric.compute())


@pytest.mark.parametrize("input_type", ["probs", "logits"])
def test_metrics_match_worked_example(device, worked_example, input_type):
    probs, target, (error, ce, mse) = worked_example
    for metric, expected in [
        (metrics.ClassificationError, error),
        (metrics.CodewordAccuracy, 1 - error),
        (metrics.CrossEntropy, ce),
        (metrics.SoftmaxMSE, mse),
    ]:
        preds = probs if input_type == "probs" else probs.log()
        actual = compute_value(metric(input_type=input_type), preds, target, device)
        assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("metric", "preds", "target", "expected"),
    [
        (metrics.SoftmaxMSE(input_type="probs"), [[0.3, 0.3, 0.4]], [2], 0.54),
        (metrics.CrossEntropy(input_type="probs"), [[0.3, 0.3, 0.4]], [2], 0.916291),
        (metrics.TargetMSE(input_type="probs"), [[0.3, 0.3, 0.4]], [2], 0.36),
        (metrics.SoftmaxMSE(input_type="probs"), [[0.9, 0.1]], [0], 0.02),
        (metrics.CrossEntropy(input_type="probs"), [[1.0, 0.0]], [1], math.inf),
        (metrics.CrossEntropy(), [[0.9, 0.1]], [0], math.log1p(math.exp(-0.8))),
        (metrics.ClassificationError(), [[math.nan, 0.0], [1, 0]], [0, 0], 0.5),
        (metrics.ClassificationError(top_k=2), [[math.nan, 0.0]], [0], 1),
        (metrics.CrossEntropy(), [[math.nan, 0.0], [1, 0]], [0, 0], math.nan),
        (metrics.CodewordAccuracy(), [[1.0, 0.0]] * 4, [0, 0, 0, 1], 0.75),
        (metrics.CodewordAccuracy(ignore_index=1), [[1.0, 0.0]] * 4, [0, 0, 0, 1], 1),
        (metrics.CodewordAccuracy(top_k=2), [[0.0] * 4] * 4, [0, 1, 2, 3], 0.5),
        (metrics.BitErrorRate(Codebook.binary(4)), [[1.0, 1], [0, math.nan]], [2, 0], 0.5),
    ],
)
def test_metrics_match_known_values(device, metric, preds, target, expected):
    actual = compute_value(metric.clone(), preds, target, device)
    assert actual == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_metrics_match_scikit_learn(device):
    outputs, target = create_batch()
    probs = (outputs @ CODEBOOK.matrix.T).double().softmax(1)
    for metric, expected in [
        (metrics.CrossEntropy(CODEBOOK), sklearn.metrics.log_loss(target, probs)),
        (metrics.SoftmaxMSE(CODEBOOK), sklearn.metrics.brier_score_loss(target, probs)),
        (
            metrics.CodewordAccuracy(CODEBOOK),
            sklearn.metrics.accuracy_score(target, probs.argmax(1)),
        ),
        (
            metrics.CodewordAccuracy(CODEBOOK, top_k=3),
            sklearn.metrics.top_k_accuracy_score(target, probs, k=3),
        ),
        (
            metrics.BitErrorRate(CODEBOOK),
            sklearn.metrics.hamming_loss(CODEBOOK.matrix[target], outputs > 0),
        ),
    ]:
        assert compute_value(metric, outputs, target, device) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("row", [[-0.1, 1.1], [1.5, 1.5]])
def test_logits_passed_as_probabilities_are_rejected(row, monkeypatch):
    metric = metrics.CrossEntropy(input_type="probs")
    assert compute_value(metric, [[0.501, 0.501], row], [0, -100]) == pytest.approx(math.log(2))
    with pytest.raises(ValueError, match="pass input_type='logits'"):
        metric.update(torch.tensor([row]), torch.tensor([0]))
    assert float(metric.compute()) == pytest.approx(math.log(2))

    monkeypatch.setattr(base, "is_eager_cpu_tensor", lambda tensor: False)  # as on a GPU
    metric.update(torch.tensor([row]), torch.tensor([0]))
    with pytest.raises(ValueError, match="pass input_type='logits'"):
        metric.compute()


@pytest.mark.parametrize("metric", METRIC_CLASSES)
def test_value_is_independent_of_batch_size_and_row_order(metric):
    outputs, target = create_batch(1000)
    batched_metric = metric(CODEBOOK)
    for indices in torch.randperm(1000).split(37):
        batched_metric.update(outputs[indices], target[indices])
    assert float(batched_metric.compute()) == pytest.approx(
        compute_value(metric(CODEBOOK), outputs, target), rel=1e-14
    )


@pytest.fixture(params=["with_float64", "without_float64"])
def accumulator_precision(request, monkeypatch):
    """Run with float64, and on the reference without float64, which simulates MPS."""
    if request.param == "without_float64":
        for module_name in "occ_lightning.ops.options", "occ_lightning.ops.reference":
            monkeypatch.setattr(f"{module_name}.get_widest_dtype", lambda device: torch.float32)
        monkeypatch.setattr("occ_lightning.ops.native.cpu", None)
        monkeypatch.setattr("occ_lightning.ops.rowwise._warned_devices", {"cpu"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_cast_does_not_round_sums(accumulator_precision, dtype):
    metric = torch.nn.ModuleList([metrics.CrossEntropy()]).to(dtype).half()[0]
    for _ in range(938):
        metric.update(torch.zeros(64, 10, dtype=dtype), torch.zeros(64, dtype=torch.long))
    metric.to(dtype)
    assert metric.compute().dtype == options.get_widest_dtype(metric.device)
    assert float(metric.compute()) == pytest.approx(math.log(10), abs=5e-7)


def test_counts_are_exact_above_2_to_the_24(accumulator_precision):
    metric, outputs = metrics.ClassificationError(), torch.tensor([[1.0, 0.0]])
    metric.update(outputs.expand(2**20, 2), torch.ones(2**20, dtype=torch.long))
    for _ in range(5):
        metric.merge_state(metric.clone())
    for _ in range(101):
        metric.update(outputs, torch.zeros(1, dtype=torch.long))
    (state,) = metric.metric_state.values()
    assert state.double().reshape(-1, len(options.Total)).sum(0)[0] == 2**25 + 101
    assert float(metric.compute()) == pytest.approx(2**25 / (2**25 + 101), abs=2e-7)


def test_single_update_counts_more_than_2_to_the_24_rows():
    row_count, metric = 2**24 + 3, metrics.ClassificationError()
    target = torch.zeros(row_count, dtype=torch.long)
    target[0] = 1
    assert (
        compute_value(metric, torch.tensor([[1.0, 0.0]]).expand(row_count, 2), target)
        == 1 / row_count
    )


def test_collection_update_makes_one_kernel_call(monkeypatch):
    metric_classes = metrics.CrossEntropy, metrics.SoftmaxMSE, metrics.ClassificationError
    collection = MetricCollection([metric_class(CODEBOOK) for metric_class in metric_classes])
    outputs, target = create_batch(300)
    collection.update(outputs[:100], target[:100])
    collection(outputs[100:200], target[100:200])
    kernel_calls, evaluate = [], base.evaluate
    monkeypatch.setattr(
        base, "evaluate", lambda *call: kernel_calls.append(call) or evaluate(*call)
    )
    collection.update(outputs[200:], target[200:])
    assert len(kernel_calls) == 1
    for metric_class in metric_classes:
        assert collection.compute()[metric_class.__name__] == pytest.approx(
            compute_value(metric_class(CODEBOOK), outputs, target)
        )


@pytest.mark.parametrize(
    "overrides",
    [
        {"codebook": Codebook([[1, 0, 0], [0, 0, 1], [0, 1, 0]])},
        {"decoder": "hamming"},
        {"top_k": 2},
        {"ignore_index": 2},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_metrics_with_different_options_do_not_share_compute_group(overrides):
    collection = MetricCollection(
        {"default": metrics.CodewordAccuracy(), "overridden": metrics.CodewordAccuracy(**overrides)}
    )
    collection.update(torch.tensor([[3.0, -1, -1]]), torch.tensor([0]))
    collection.update(torch.tensor([[1.0, 3, 2], [1, 2, 3]]), torch.tensor([2, 2]))
    collection.update(torch.tensor([[1.0, 2, 3]]), torch.tensor([2]))
    assert collection.compute()["default"] == 0.75
    assert collection.compute()["overridden"] != 0.75


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_metric_implements_torchmetrics_protocol(metric_class):
    import matplotlib.pyplot

    first_batch, second_batch = create_batch(), create_batch()
    metric = metric_class(CODEBOOK)
    assert metric(*first_batch) == compute_value(metric_class(CODEBOOK), *first_batch)
    assert metric(*second_batch) == compute_value(metric_class(CODEBOOK), *second_batch)
    combined_value = compute_value(
        metric_class(CODEBOOK), *map(torch.cat, zip(first_batch, second_batch, strict=True))
    )
    copies = metric.clone(), pickle.loads(pickle.dumps(metric))
    figure, axes = metric.plot()
    matplotlib.pyplot.close(figure)
    assert axes.get_ylabel() == metric_class.__name__
    metric.reset()
    assert compute_value(metric, *first_batch) == compute_value(
        metric_class(CODEBOOK), *first_batch
    )
    assert [float(copy.compute()) for copy in copies] == pytest.approx(
        [combined_value, combined_value]
    )

    tracker = MetricTracker(metric_class(CODEBOOK))
    for outputs, target in (
        first_batch,
        (20 * CODEBOOK.matrix[first_batch[1]] - 10, first_batch[1]),
        second_batch,
    ):
        tracker.increment()
        tracker.update(outputs, target)
    assert tracker.best_metric(return_step=True)[1] == 1


def test_metric_accepts_totals_from_loss():
    outputs, target = create_batch()
    criterion = CodeLoss(CODEBOOK, activation="sigmoid", label_smoothing=0.1)
    loss, totals = criterion.with_totals(outputs.requires_grad_(), target, "hamming")
    measures = metrics.Measures(CODEBOOK, decoder="hamming")
    measures.add(totals)
    assert loss == criterion(outputs, target)
    assert measures.compute() == metrics.Measures(CODEBOOK, decoder="hamming")(outputs, target)


@pytest.mark.parametrize(
    ("call_metric", "message"),
    [
        (lambda: metrics.CrossEntropy(input_type="auto"), "logits, probs"),
        (lambda: metrics.BitErrorRate(input_type="probs"), "raw outputs"),
        (lambda: metrics.ClassificationError(top_k=0), "`top_k` must be at least 1"),
        (lambda: metrics.CrossEntropy(10), "must be a Codebook"),
        (lambda: compute_value(metrics.CodewordAccuracy(), [[0.5]], [0]), "Codebook.binary"),
        (lambda: metrics.BitErrorRate().add(torch.zeros(6)), "use update"),
        (
            lambda: compute_value(metrics.SoftmaxMSE(CODEBOOK, "probs"), *create_batch()),
            "each of the 10 classes",
        ),
        (
            lambda: compute_value(metrics.SoftmaxMSE(), [[0.0, 1.0]], [[0.0, 1.0]]),
            "integer class indices",
        ),
    ],
)
def test_invalid_metric_argument_raises_descriptive_error(call_metric, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call_metric()


def test_forward_calls_overridden_update():
    class NegatedAccuracy(metrics.CodewordAccuracy):
        def update(self, preds, target):
            super().update(-preds, target)

    assert NegatedAccuracy()(torch.tensor([[0.0, 1.0]]), torch.tensor([0])) == 1


@pytest.mark.parametrize("method", ["update", "forward"])
def test_compiled_step_does_not_recompile_for_each_batch(method):
    metric, eager_metric, graphs = metrics.CrossEntropy(), metrics.CrossEntropy(), []
    torch.compiler.reset()
    compiled_step = torch.compile(
        lambda outputs, target: getattr(metric, method)(outputs, target),
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    for _ in range(6):
        outputs, target = torch.randn(8, 3), torch.randint(3, (8,))
        compiled_step(outputs, target)
        eager_metric.update(outputs, target)
    assert len(graphs) <= 2
    assert metric.compute() == eager_metric.compute()
