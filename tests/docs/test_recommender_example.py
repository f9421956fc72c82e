"""examples/recommender.py, and the claims of docs/recommenders.md."""

import gzip
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers.dense_layers import compute_dense_ranks, compute_dense_top_k
from helpers.doc_pages import ROOT, run_python_blocks
from helpers.trainers import ignore_lightning_warnings

from occ_lightning import functional

pytestmark = ignore_lightning_warnings


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(ROOT / "examples/recommender.py"))


def test_training_batch_omits_validation_and_test_items(example):
    batch = example.create_batch([[1, 2, 3, 4, 5], [6, 7, 8, 9]], "train")
    assert batch.items.tolist() == [[1, 2], [6, -100]]
    assert batch.target.tolist() == [[2, 3], [7, -100]]


@pytest.mark.parametrize("length", [52, 53, 54])
def test_truncated_training_targets_are_next_items(example, length):
    batch = example.create_batch([list(range(length))], "train")
    assert batch.items.shape == (1, min(length - 3, 50))
    assert torch.equal(batch.target, batch.items + 1)


@pytest.mark.parametrize(("split", "target"), [("val", 58), ("test", 59)])
def test_evaluation_batch_truncates_input_but_not_seen_items(example, split, target):
    batch = example.create_batch([list(range(60))], split)
    assert batch.target.tolist() == [target]
    assert batch.items.tolist() == [list(range(target - 50, target))]
    assert batch.seen_items.tolist() == [list(range(target))]


def test_loader_yields_each_user_once(example):
    sequences = example.generate_sequences()
    targets = torch.cat([batch.target for batch in example.create_loader(sequences, "test")])
    assert sorted(targets.tolist()) == sorted(sequence[-1] for sequence in sequences)


def test_padding_does_not_change_user_features(example):
    model = example.Recommender(10).eval()
    padded = model.encode_users(torch.tensor([[3, 4, -100, -100]]))
    torch.testing.assert_close(padded, model.encode_users(torch.tensor([[3, 4]])))


@pytest.mark.parametrize(("name", "encode"), [("a.txt", bytes), ("a.txt.gz", gzip.compress)])
def test_reader_indexes_items_and_skips_short_lines(example, tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(b"u1 a b c a\n\nu2 x y z\nu3 d c b e\n"))
    assert example.read_sequences(tmp_path / name) == [[0, 1, 2, 0], [3, 2, 1, 4]]


def test_file_without_sequences_raises(example, tmp_path):
    (tmp_path / "a.csv").write_text("u1,a,b,c,d\n")
    with pytest.raises(ValueError, match="at least 4 items, separated by spaces"):
        example.read_sequences(tmp_path / "a.csv")


def test_command_trains_on_file_and_prints_recommendations(example, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("u1 a b c d e\nu2 e f g h\n")
    monkeypatch.setattr(sys, "argv", ["recommender.py", "a.txt", "--epochs=10"])
    example.main()
    assert "After the items [0, 1, 2, 3], recommend [" in capsys.readouterr().out


@pytest.mark.slow
def test_trained_model_learns_and_matches_dense_evaluation(example):
    sequences = example.generate_sequences()
    model, test_metrics = example.train_and_test(sequences, epoch_count=12)
    batch = example.create_batch(sequences, "test")
    model.cpu().eval().requires_grad_(False)
    scores = model.encode_users(batch.items).double() @ model.item_embedding.weight.double().T
    ranks = compute_dense_ranks(scores, batch.target, batch.seen_items)
    expected_ndcg = ((ranks <= 10) / (ranks + 1).log2()).mean().item()
    assert expected_ndcg > 0.3  # Random scores give 0.01, and the generating process 0.59.
    assert test_metrics["test_ndcg"] == pytest.approx(expected_ndcg, abs=1e-3)
    expected_items = compute_dense_top_k(scores, 10, batch.seen_items)[1]
    torch.testing.assert_close(
        scores.gather(1, model.predict_step(batch)),
        scores.gather(1, expected_items),
        rtol=0,
        atol=1e-4,
    )


def test_page_ranks_agree_with_its_recommendations():
    page = SimpleNamespace(**run_python_blocks("docs/recommenders.md"))
    layer = page.user_features, page.item_embedding.weight
    ranks = functional.linear_target_rank(*layer, page.items[:, 6], excluded_classes=page.sequences)
    assert ranks.tolist() == [7, 7]


def test_infinite_bias_withdraws_items():
    bias = torch.zeros(300).index_fill(0, torch.arange(0, 300, 2), -torch.inf)
    _, items = functional.linear_top_k(torch.randn(4, 8), torch.randn(300, 8), 10, linear_bias=bias)
    assert (items % 2 == 1).all()
