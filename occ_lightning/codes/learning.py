"""Quantization of real vectors to distinct binary codewords that reconstruct them linearly."""

import random

import numpy as np
import torch
from torch import Tensor

from occ_lightning.codes.packed import Bits

_MAX_SAMPLE_ROWS, _CHUNK_ROWS = 1 << 15, 1 << 12
_FIT_ITERATIONS, _FINAL_SWEEPS = 12, 3
# Partial whitening upweights the minor principal components, so that fewer bits are redundant.
_WHITENING_POWER = 0.25
_MAX_NEIGHBOR_ATTEMPTS = 64


def learn_codewords(features: Tensor, length: int, seed: int) -> Bits:
    """Return codewords of `length` bits that are close where the rows of `features` are close."""
    points = (features - features.mean(0)).float()
    deviations, components = _compute_principal_components(points)
    if not deviations[0] > 1e-7 * features.abs().max():
        raise ValueError(
            f"Expected the rows of `features` to differ, got the same features for all "
            f"{len(features)} classes"
        )
    rank = int((deviations > 1e-4 * deviations[0]).sum())
    scales = (deviations[:rank] / deviations[0]) ** _WHITENING_POWER / deviations[:rank]
    projection = components[:, :rank] * scales
    return round_to_bits(points @ projection, length, seed, preserve_distances=True)


def round_to_bits(points: Tensor, length: int, seed: int, preserve_distances: bool = False) -> Bits:
    """Return distinct rows of signs S such that S @ A approximates the centered `points`.

    After `_initialize_signs`, alternate between a least-squares fit of A and coordinate descent
    on the bits. A is fitted on a sample of the rows.
    """
    generator = torch.Generator().manual_seed(seed)
    sample_rows = torch.randperm(len(points), generator=generator)[:_MAX_SAMPLE_ROWS]
    block_size = length if preserve_distances else points.shape[1]
    signs = _initialize_signs(points, length, block_size, sample_rows, generator)
    sample_signs, sample_points = signs[sample_rows].float(), points[sample_rows]
    for _ in range(_FIT_ITERATIONS):
        _refine_signs(sample_signs, sample_points, fit_linear_map(sample_signs, sample_points))
    signs[sample_rows] = sample_signs.to(torch.int8)
    linear_map = fit_linear_map(sample_signs, sample_points)
    _refine_signs(signs, points, linear_map, _FINAL_SWEEPS)
    return _resolve_collisions(signs, points, linear_map, seed)


def fit_linear_map(signs: Tensor, points: Tensor) -> Tensor:
    """Return the A that minimizes |signs @ A - points|, with a ridge penalty for repeated bits."""
    gram = (signs.T @ signs).double() + 1e-4 * len(signs) * torch.eye(signs.shape[1])
    solution: Tensor = torch.linalg.solve(gram, (signs.T @ points).double())
    return solution.float()


def _initialize_signs(
    points: Tensor, length: int, block_size: int, sample_rows: Tensor, generator: torch.Generator
) -> Tensor:
    """Return int8 signs, each block of which quantizes the randomly rotated residual of `points`.

    With `block_size == length`, all bits quantize `points` directly, so close points share more.
    """
    signs, residual = torch.empty(len(points), length, dtype=torch.int8), points.clone()
    for start in range(0, length, block_size):
        bit_count = min(block_size, length - start)
        rotation = torch.linalg.qr(torch.randn(bit_count, bit_count, generator=generator)).Q
        _, components = _compute_principal_components(residual[sample_rows])
        directions = components[:, :bit_count] @ rotation[: points.shape[1]]
        block = (residual @ directions).gt_(0).mul_(2).sub_(1)
        signs[:, start : start + bit_count] = block
        residual.addmm_(block, fit_linear_map(block[sample_rows], residual[sample_rows]), alpha=-1)
    return signs


def _compute_principal_components(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard deviations in descending order, and their directions as columns."""
    points = points[:: len(points) // _MAX_SAMPLE_ROWS + 1].double()
    svd = torch.linalg.svd(points, full_matrices=len(points) < points.shape[1])
    return (svd.S / len(points) ** 0.5).float(), svd.Vh.T.float()


def _refine_signs(signs: Tensor, points: Tensor, linear_map: Tensor, sweep_count: int = 1) -> None:
    """Flip, in place and one bit at a time, the `signs` that lower the reconstruction error."""
    squared_norms = linear_map.square().sum(1).tolist()
    for chunk, targets in zip(signs.split(_CHUNK_ROWS), points.split(_CHUNK_ROWS), strict=True):
        for _ in range(sweep_count):
            residual, columns = targets - chunk.float() @ linear_map, chunk.T.float().contiguous()
            for column, vector, squared_norm in zip(
                columns, linear_map, squared_norms, strict=True
            ):
                flipped_rows = ((residual @ vector) * column < -squared_norm).nonzero()[:, 0]
                residual.index_add_(0, flipped_rows, 2 * column[flipped_rows, None] * vector)
                column[flipped_rows] *= -1
            chunk.copy_(columns.T)


def _resolve_collisions(signs: Tensor, points: Tensor, linear_map: Tensor, seed: int) -> Bits:
    """Make duplicate codewords unique by flipping bits, in order of increasing cost."""
    bits: Bits = (signs > 0).numpy()
    length, generator = bits.shape[1], random.Random(seed)
    packed_rows = np.packbits(bits, axis=1, bitorder="little")
    codewords = [int.from_bytes(row, "little") for row in packed_rows]
    row_by_codeword: dict[int, int] = {}
    duplicate_rows = [
        row
        for row, codeword in enumerate(codewords)
        if row_by_codeword.setdefault(codeword, row) != row
    ]
    attempt_counts: dict[int, int] = {}
    for rows in torch.tensor(duplicate_rows, dtype=torch.int64).split(_CHUNK_ROWS):
        row_signs = signs[rows].float()
        residual = points[rows] - row_signs @ linear_map
        flip_costs = row_signs * (residual @ linear_map.T) + linear_map.square().sum(1)
        for row, order in zip(rows.tolist(), flip_costs.argsort(1)[:, :32].tolist(), strict=True):
            codeword, attempt = codewords[row], attempt_counts.get(codewords[row], 0)
            attempt_limit = attempt + _MAX_NEIGHBOR_ATTEMPTS
            while codeword in row_by_codeword:
                attempt += 1  # bit i of `attempt` selects the bit with the i-th lowest cost
                mask = sum(1 << bit for i, bit in enumerate(order) if attempt >> i & 1)
                codeword = codewords[row] ^ (
                    mask if attempt < attempt_limit else generator.getrandbits(length)
                )
            row_by_codeword[codeword] = row
            attempt_counts[codewords[row]] = min(attempt, attempt_limit)
            octets = np.frombuffer(codeword.to_bytes(packed_rows.shape[1], "little"), np.uint8)
            bits[row] = np.unpackbits(octets, count=length, bitorder="little")
    return bits
