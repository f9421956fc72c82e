"""Derives RNG streams from (seed, epoch, step, rank), so resuming needs no saved RNG state."""

import os

import numpy as np
import torch


def get_run_seed() -> int:
    """Return the seed last passed to `lightning.seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


def derive_seed(*keys: int) -> int:
    """Return an independent 32-bit seed for each tuple of `keys`, such as (seed, epoch, rank)."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


def create_seeded_generator(*keys: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))
