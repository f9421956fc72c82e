"""`HitRate`, `NDCG` and `MeanReciprocalRank`."""

import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torchmetrics import MetricCollection, MetricTracker, retrieval

from occ_lightning import functional, metrics
from occ_lightning.ops import options

METRIC_CLASSES = metrics.HitRate, metrics.NDCG, metrics.MeanReciprocalRank


def create_collection(**kwargs):
    return MetricCollection(
        {
            "hit_rate_10": metrics.HitRate(10, **kwargs),
            "ndcg_10": metrics.NDCG(10, **kwargs),
            "mrr_10": metrics.MeanReciprocalRank(10, **kwargs),
            "ndcg_20": metrics.NDCG(20, **kwargs),
            "mrr": metrics.MeanReciprocalRank(**kwargs),
        }
    )


def assert_values_match(values, ranks, tolerance=1e-13):
    ranks = [rank for rank in ranks.flatten().tolist() if rank]
    gains = {
        "hit_rate_10": [1 for rank in ranks if rank <= 10],
        "ndcg_10": [1 / math.log2(1 + rank) for rank in ranks if rank <= 10],
        "mrr_10": [1 / rank for rank in ranks if rank <= 10],
        "ndcg_20": [1 / math.log2(1 + rank) for rank in ranks if rank <= 20],
        "mrr": [1 / rank for rank in ranks],
    }
    expected = {name: math.fsum(terms) / len(ranks) for name, terms in gains.items()}
    actual = {name: value.item() for name, value in values.items()}
    assert actual == pytest.approx(expected, rel=tolerance, abs=0)


@pytest.mark.parametrize("batch_size", [1, 7, 100])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_values_do_not_depend_on_batch_size_or_dtype(device, batch_size, dtype):
    ranks = torch.cat([torch.randint(30, (99,)), torch.tensor([255])]).to(device, dtype)
    collection = create_collection().to(device)
    for batch in ranks.split(batch_size):
        collection.update(batch)
    assert_values_match(collection.compute(), ranks)


def test_values_match_torchmetrics_retrieval_on_dense_scores():
    features, weight, target = torch.randn(50, 8), torch.randn(30, 8), torch.randint(30, (50,))
    ranks = functional.linear_target_rank(features, weight, target)
    probabilities = (features @ weight.T).softmax(1)
    is_relevant = torch.nn.functional.one_hot(target, 30)
    stock_classes = (
        retrieval.RetrievalHitRate,
        retrieval.RetrievalNormalizedDCG,
        retrieval.RetrievalMRR,
    )
    for metric_class, stock_class in zip(METRIC_CLASSES, stock_classes, strict=True):
        indexes = torch.arange(50)[:, None].expand(50, 30)
        expected = stock_class(top_k=10)(probabilities, is_relevant, indexes)
        assert metric_class(10)(ranks).item() == pytest.approx(expected.item())


def test_call_returns_batch_value_and_accumulates():
    collection, ranks = create_collection(), torch.randint(30, (3, 4, 5))
    for batch in ranks:
        assert_values_match(collection(batch), batch)
    assert_values_match(collection.compute(), ranks)


def test_compute_groups_follow_top_k_even_if_first_sums_are_equal():
    collection, ranks = create_collection(), torch.tensor([1, 2, 10, 11, 20, 21])
    for _ in range(2):
        collection.reset()
        for batch in ranks.split(2):
            collection.update(batch)
        assert_values_match(collection.compute(), ranks)
    groups = sorted(map(sorted, collection.compute_groups.values()))
    assert groups == [["hit_rate_10", "mrr_10", "ndcg_10"], ["mrr"], ["ndcg_20"]]


@pytest.mark.parametrize("row_count", [0, 3])
def test_value_is_nan_without_ranked_rows(row_count):
    assert metrics.NDCG(10)(torch.zeros(row_count, dtype=torch.int64)).isnan()


def test_pickled_collection_continues_accumulating():
    collection, ranks = create_collection(), torch.randint(30, (2, 50))
    collection.update(ranks[0])
    collection = pickle.loads(pickle.dumps(collection))
    collection.update(ranks[1])
    assert_values_match(collection.compute(), ranks)


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_tracker_selects_highest_value(metric_class):
    tracker = MetricTracker(metric_class(10))
    for rank in 30, 1, 20:
        tracker.increment()
        tracker.update(torch.tensor([rank]))
    assert tracker.best_metric(return_step=True) == (1.0, 1)


def test_dtype_cast_does_not_round_sums():
    collection, ranks = create_collection().to(torch.bfloat16), torch.randint(30, (1000,))
    collection.update(ranks)
    assert_values_match(collection.half().compute(), ranks)


def test_device_without_float64_uses_float32(monkeypatch):
    monkeypatch.setattr(options, "get_widest_dtype", lambda device: torch.float32)
    collection, ranks = create_collection(), torch.randint(30, (20, 50))
    for batch in ranks:
        collection.update(batch)
    assert collection.compute()["mrr"].dtype is torch.float32
    assert_values_match(collection.compute(), ranks, tolerance=1e-6)


@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_metric_does_not_read_device_values(metric_class):
    """Reading a value of a meta tensor raises, where a GPU would synchronize with the host."""
    metric = metric_class(10).to("meta")
    metric.update(torch.empty(8, dtype=torch.int64, device="meta"))
    assert metric.compute().is_meta


def test_compiled_update_checks_ranks_without_graph_break():
    torch.compiler.reset()
    metric = metrics.HitRate(10)
    update = torch.compile(lambda ranks: metric.update(ranks), fullgraph=True, backend="eager")
    update(torch.tensor([1, 30]))
    assert metric.compute() == 0.5
    # The graph disables gradients, and does not restore them if it raises. `enable_grad` does.
    with torch.enable_grad(), pytest.raises(RuntimeError, match="`ranks` must be at least 1"):
        update(torch.tensor([1, -1]))


@pytest.mark.parametrize(
    ("ranks", "error", "message"),
    [
        (torch.tensor([3, -100]), ValueError, "got -100"),
        (torch.tensor([1.0]), TypeError, "got torch.float32"),
        (torch.tensor([True]), TypeError, "got torch.bool"),
        ([1, 2], TypeError, "got list"),
    ],
)
def test_invalid_ranks_raise_and_preserve_state(ranks, error, message):
    metric = metrics.MeanReciprocalRank()
    metric.update(torch.tensor(4))
    with pytest.raises(error, match=f"`ranks` .*{message}"):
        metric.update(ranks)
    assert metric.compute() == 0.25


@pytest.mark.parametrize(
    ("metric_class", "top_k"),
    [(metrics.HitRate, None), (metrics.NDCG, 2.5), (metrics.MeanReciprocalRank, 0)],
)
def test_invalid_top_k_raises(metric_class, top_k):
    with pytest.raises((TypeError, ValueError), match=f"top_k.*{top_k}"):
        metric_class(top_k)


def check_distributed_values(process_index, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", rank=process_index, world_size=2)
    ranks = torch.randint(30, (103,), generator=torch.Generator().manual_seed(0))
    ranks[:7] = 1  # The first batch of process 0 gives every metric the same sums.
    collection = create_collection()
    for split_index in 90, 103:  # With 103, process 1 has only an empty batch.
        collection.reset()
        for batch in ranks.tensor_split([split_index])[process_index].split(7 + process_index):
            collection.update(batch)
        assert_values_match(collection.compute(), ranks)
    dist.destroy_process_group()


@pytest.mark.slow
def test_values_are_exact_across_processes_with_uneven_batches(tmp_path):
    torch.multiprocessing.spawn(check_distributed_values, (tmp_path / "store",), nprocs=2)
