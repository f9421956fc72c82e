"""Benchmark comparisons for `log_probs` and `top_k`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from occ_lightning import functional
from occ_lightning.bench.baselines import get_code_matrix
from occ_lightning.bench.batch import create_batch
from occ_lightning.bench.cells import Cell
from occ_lightning.bench.comparison import Comparison, get_tolerance, is_close


def create_comparison(cell: Cell, device: torch.device) -> Comparison:
    batch = create_batch(cell, device)
    input = batch.input
    matrix = get_code_matrix(cell, batch)
    k = min(cell.k, cell.classes)

    def compute_scores(input: Tensor) -> Tensor:
        return input if matrix is None else input.to(matrix.dtype) @ matrix.T

    def rank_scores(input: Tensor) -> tuple[Tensor, Tensor]:
        scores = compute_scores(input)
        top_scores, classes = scores.topk(k)
        return top_scores - scores.logsumexp(1, keepdim=True), classes

    log_probs = compute_scores(input).double().log_softmax(1)
    fused_call: Callable[[], Any]
    formulations: dict[str, Callable[[Tensor], Any]]
    if cell.task == "top_k":
        fused_call = partial(functional.top_k, input, k, codebook=batch.codebook)
        formulations = {
            "topk": lambda input: compute_scores(input).log_softmax(1).topk(k),
            "logsumexp": rank_scores,
        }
        expected = log_probs.topk(k).values
    else:
        fused_call = partial(functional.log_probs, input, codebook=batch.codebook)
        formulations = {"log_softmax": lambda input: compute_scores(input).log_softmax(1)}
        expected = log_probs

    def is_correct(result: Any) -> bool:
        # Compare log-probabilities instead of class indices, which differ on ties after rounding.
        tensors = [result[0], log_probs.gather(1, result[1])] if cell.task == "top_k" else [result]
        return all(is_close(actual, expected, get_tolerance(input.dtype)) for actual in tensors)

    torch.compiler.reset()
    compiled = torch.compile(next(iter(formulations.values())), fullgraph=True, dynamic=False)
    return Comparison(
        ours=fused_call,
        eager={name: partial(function, input) for name, function in formulations.items()},
        compiled=partial(compiled, input),
        references={"copy": partial(torch.empty_like(input).copy_, input)},
        is_correct=is_correct,
    )
