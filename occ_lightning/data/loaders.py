"""Batch samplers that assign each row to exactly one process, and DataLoaders that use them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from occ_lightning.data.dataset import Batch, EncodedDataset
from occ_lightning.data.seeds import create_seeded_generator, get_run_seed


class ExactDistributedSampler(DistributedSampler[Any]):
    """Assigns every row to exactly one process, for validation and testing.

    torch's DistributedSampler pads the shards to equal length with repeated rows, which biases the
    metrics. Here shard lengths may differ by one, so do not use this sampler for training.
    Lightning does not replace it, and outside a process group it yields every index.

    Args:
        dataset: The dataset to shard. Only its length is used.
        num_replicas: The number of processes. Defaults to the world size of the process group.
        rank: The rank of this process. Defaults to its rank in the process group.

    Example:
        >>> list(ExactDistributedSampler(range(5), num_replicas=2, rank=1))
        [1, 3]
    """

    def __init__(
        self, dataset: Dataset[Any], num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if is_distributed else 1
        if rank is None:
            rank = dist.get_rank() if is_distributed else 0
        super().__init__(dataset, num_replicas, rank, shuffle=False)
        self.total_size = len(dataset)  # type: ignore[arg-type]
        self.num_samples = len(range(rank, self.total_size, num_replicas))

    def __iter__(self) -> Iterator[Any]:
        return iter(range(self.rank, self.total_size, self.num_replicas))


class EvaluationBatchSampler(ExactDistributedSampler):
    """Yields this process's shard as one tensor of indices per batch."""

    def __init__(self, dataset: Dataset[Any], batch_size: int) -> None:
        super().__init__(dataset)
        self._batches = self._create_batches(batch_size)

    def _create_batches(self, batch_size: int) -> tuple[Tensor, ...]:
        # An empty shard splits into one empty batch, so its process still joins the all-reduce.
        shard = torch.arange(self.total_size)[self.rank :: self.num_replicas]
        return tuple(shard.split(batch_size))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class RoundRobinBatchSampler(EvaluationBatchSampler):
    """Assigns consecutive batches to ranks in turn, padding with empty batches to equal length."""

    def _create_batches(self, batch_size: int) -> tuple[Tensor, ...]:
        batches: tuple[Tensor, ...] = torch.arange(self.total_size).split(batch_size)
        padding = (torch.arange(0),) * (-len(batches) % self.num_replicas)
        return (batches + padding)[self.rank :: self.num_replicas]


class TrainingBatchSampler(ExactDistributedSampler):
    """Yields shuffled batches of indices, in an order that depends only on `seed` and `epoch`.

    Every process gets the same number of full batches. The remainder, which differs in each epoch,
    is dropped: a short last batch would skew the batch norm statistics just before validation.
    `get_start_batch` returns the index of the first batch to yield, which is nonzero on resume.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        seed: int,
        epoch: int,
        get_start_batch: Callable[[], int] = lambda: 0,
    ) -> None:
        super().__init__(dataset)
        self._get_start_batch = get_start_batch
        shard_size = self.total_size // self.num_replicas
        if shard_size == 0:
            raise ValueError(
                f"{self.total_size} training rows are too few for {self.num_replicas} processes; "
                "add rows or use fewer processes"
            )
        self.seed, self.epoch = seed, epoch
        self._batch_size = min(batch_size, shard_size)
        self._batch_count = shard_size // self._batch_size

    def __iter__(self) -> Iterator[Tensor]:
        generator = create_seeded_generator(self.seed, self.epoch)
        permutation = torch.randperm(self.total_size, generator=generator)
        shard = permutation[self.rank :: self.num_replicas]
        yield from shard.split(self._batch_size)[self._get_start_batch() : self._batch_count]

    def __len__(self) -> int:
        return self._batch_count


EVALUATION_BATCH_SIZE = 128


class ResumableLoader(DataLoader[Batch]):
    """A DataLoader that Lightning can resume mid-epoch, using only the Trainer's progress."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def create_loader(
    dataset: Dataset[Batch],
    batch_sampler: Sampler[Any] | None,
    num_workers: int,
    loader_class: type[DataLoader[Batch]] = DataLoader,
) -> DataLoader[Batch]:
    # Without `generator`, the loader consumes the global RNG, at a different step after a resume.
    generator = create_seeded_generator(get_run_seed())
    return loader_class(
        dataset, None, sampler=batch_sampler, generator=generator, num_workers=num_workers
    )


def create_evaluation_loader(dataset: EncodedDataset, num_workers: int = 0) -> DataLoader[Batch]:
    return create_loader(
        dataset, EvaluationBatchSampler(dataset, EVALUATION_BATCH_SIZE), num_workers
    )
