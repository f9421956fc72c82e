"""Train a next-item recommender in the style of SASRec, and rank all items for every user.

    python examples/recommender.py                   # synthetic sequences, in seconds
    python examples/recommender.py sequences.txt.gz  # each line: a user, then their items in order

A user's last item is the test target, and the one before it is the validation target. The output
layer is the item embedding, and no step allocates a rows x items tensor.
"""

import argparse
import gzip
import random
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from occ_lightning import functional, metrics

PADDING = -100  # The default `ignore_index`. It is negative, so it also pads `excluded_classes`.
MIN_SEQUENCE_LENGTH = 4  # One input item, then a training, a validation and a test target.
MAX_INPUT_LENGTH = 50
ITEMS_PER_BATCH = 1024
TOP_K = 10

Split = Literal["train", "val", "test"]


class Batch(NamedTuple):
    items: Tensor  # (users, length): the most recent items, padded on the right
    target: Tensor  # each position's next item for training; otherwise each user's, (users,)
    seen_items: Tensor  # (users, count): the whole history, which may be longer than `items`


def generate_sequences(user_count: int = 1000, item_count: int = 500) -> list[list[int]]:
    """Return random walks in which each item is followed by one of the next five."""
    rng = random.Random(0)
    sequences = []
    for _ in range(user_count):
        sequence = [rng.randrange(item_count)]
        for _ in range(rng.randint(MIN_SEQUENCE_LENGTH, 12)):
            sequence.append((sequence[-1] + rng.randint(1, 5)) % item_count)
        sequences.append(sequence)
    return sequences


def read_sequences(path: Path) -> list[list[int]]:
    """Return the sequences of `MIN_SEQUENCE_LENGTH` or more items, with items indexed from 0."""
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        rows = [line.split()[1:] for line in file]
    index_by_item: dict[str, int] = {}
    sequences = [
        [index_by_item.setdefault(item, len(index_by_item)) for item in row]
        for row in rows
        if len(row) >= MIN_SEQUENCE_LENGTH
    ]
    if not sequences:
        raise ValueError(
            f"Expected a line with a user and at least {MIN_SEQUENCE_LENGTH} items, separated by "
            f"spaces, in {path}"
        )
    return sequences


def pad_rows(rows: list[list[int]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=PADDING)


def create_batch(sequences: list[list[int]], split: Split) -> Batch:
    target_index = {"train": -3, "val": -2, "test": -1}[split]
    histories = [sequence[:target_index] for sequence in sequences]
    if split == "train":
        target = pad_rows([sequence[1:-2][-MAX_INPUT_LENGTH:] for sequence in sequences])
    else:
        target = torch.tensor([sequence[target_index] for sequence in sequences])
    items = pad_rows([history[-MAX_INPUT_LENGTH:] for history in histories])
    return Batch(items, target, pad_rows(histories))


def create_loader(sequences: list[list[int]], split: Split) -> DataLoader[Batch]:
    """Batch sequences of similar length, so that the encoder computes few padded positions."""
    groups: list[list[list[int]]] = [[]]
    for sequence in sorted(random.Random(0).sample(sequences, len(sequences)), key=len):
        input_length = min(len(sequence) - 3, MAX_INPUT_LENGTH)
        if len(groups[-1]) * input_length >= ITEMS_PER_BATCH:
            groups.append([])
        groups[-1].append(sequence)
    batches: Any = [create_batch(group, split) for group in groups]
    return DataLoader(batches, batch_size=None, shuffle=split == "train")


class Recommender(lightning.LightningModule):
    """A causal Transformer whose output layer is tied to its item embedding."""

    def __init__(
        self,
        item_count: int,
        feature_count: int = 64,
        dropout: float = 0.5,
        learning_rate: float = 0.005,
    ) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.item_embedding = nn.Embedding(item_count, feature_count)
        self.position_embedding = nn.Embedding(MAX_INPUT_LENGTH, feature_count)
        for embedding in self.item_embedding, self.position_embedding:
            nn.init.normal_(embedding.weight, std=0.02)
        self.input_layer = nn.Sequential(nn.LayerNorm(feature_count), nn.Dropout(dropout))
        self.encoder = nn.TransformerEncoderLayer(
            feature_count, 2, 2 * feature_count, dropout, "gelu", batch_first=True
        )
        self.val_metrics = MetricCollection(
            {
                "hit_rate": metrics.HitRate(TOP_K),
                "ndcg": metrics.NDCG(TOP_K),
                "mrr": metrics.MeanReciprocalRank(),
            },
            prefix="val_",
        )
        self.test_metrics = self.val_metrics.clone(prefix="test_")

    def forward(self, items: Tensor) -> Tensor:
        """Return each position's features. The causal mask hides the padding, which comes last."""
        length = items.shape[1]
        inputs = self.item_embedding(items.clamp(min=0)) + self.position_embedding.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, items.device)
        features: Tensor = self.encoder(self.input_layer(inputs), mask, is_causal=True)
        return features

    def encode_users(self, items: Tensor) -> Tensor:
        """Return the features of each user's last item, (users, features)."""
        last_indices = (items != PADDING).sum(1) - 1
        features: Tensor = self(items)
        return features.take_along_dim(last_indices[:, None, None], 1).squeeze(1)

    def training_step(self, batch: Batch) -> Tensor:
        features = self(batch.items)
        return functional.linear_cross_entropy(features, self.item_embedding.weight, batch.target)

    def validation_step(self, batch: Batch) -> None:
        self.val_metrics.update(self.rank_targets(batch))
        self.log_dict(self.val_metrics, prog_bar=True)

    def test_step(self, batch: Batch) -> None:
        self.test_metrics.update(self.rank_targets(batch))
        self.log_dict(self.test_metrics)

    def rank_targets(self, batch: Batch) -> Tensor:
        """Return the rank of each user's target among all the items that the user has not seen."""
        return functional.linear_target_rank(
            self.encode_users(batch.items),
            self.item_embedding.weight,
            batch.target,
            excluded_classes=batch.seen_items,
        )

    def predict_step(self, batch: Batch) -> Tensor:
        """Return each user's `TOP_K` best unseen items."""
        return functional.linear_top_k(
            self.encode_users(batch.items),
            self.item_embedding.weight,
            min(TOP_K, self.item_embedding.num_embeddings),
            excluded_classes=batch.seen_items,
        )[1]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1, fused=True)
        # `OneCycleLR` divides by zero if its warm-up is a single step.
        step_count = max(20, int(self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.learning_rate, step_count, pct_start=0.1, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_and_test(
    sequences: list[list[int]], epoch_count: int
) -> tuple[Recommender, dict[str, float]]:
    """Return the model of the epoch with the best validation NDCG, and its test metrics."""
    lightning.seed_everything(0, verbose=False)
    model = Recommender(item_count=max(map(max, sequences)) + 1)
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        checkpoint = ModelCheckpoint(checkpoint_directory, monitor="val_ndcg", mode="max")
        trainer = lightning.Trainer(
            devices=1, max_epochs=epoch_count, callbacks=checkpoint, logger=False
        )
        trainer.fit(model, create_loader(sequences, "train"), create_loader(sequences, "val"))
        (test_metrics,) = trainer.test(model, create_loader(sequences, "test"), ckpt_path="best")
    return model, dict(test_metrics)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path, help="a text file, which may be gzipped")
    parser.add_argument("--epochs", type=int, default=12, help="default: 12")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    sequences = read_sequences(options.path) if options.path else generate_sequences()
    model, _ = train_and_test(sequences, options.epochs)
    with torch.no_grad():
        recommended_items = model.eval().predict_step(create_batch(sequences[:1], "test"))
    print(f"After the items {sequences[0][:-1]}, recommend {recommended_items[0].tolist()}")


if __name__ == "__main__":
    main()
