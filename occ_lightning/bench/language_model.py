"""Timing of a language model's training step with each implementation of the output layer."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from occ_lightning import functional
from occ_lightning.bench import suite
from occ_lightning.bench.output_layers.objectives import LinearLoss
from occ_lightning.bench.output_layers.steps import create_eager_losses
from occ_lightning.bench.timing import time_interleaved

_BATCH_SIZE = 4
_SEQUENCE_LENGTH = 128


def measure_training_step(
    model_name: str, device: torch.device, min_seconds: float, include_compiled: bool
) -> dict[str, Any]:
    """Time forward, loss, backward and AdamW for a causal model from the Hugging Face Hub."""
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        raise ValueError(
            f"--language-model {model_name} requires transformers; run: pip install transformers"
        ) from error
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model.to(device)
    weight = model.get_output_embeddings().weight
    tokens = torch.randint(len(weight), (_BATCH_SIZE, _SEQUENCE_LENGTH + 1), device=device)
    # With `lr=0` the weights are constant, so every step computes the same loss.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def run_step(loss_function: LinearLoss) -> float:
        features = model.base_model(tokens[:, :-1]).last_hidden_state
        loss = loss_function(features.flatten(0, 1), weight, tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    loss_functions = create_eager_losses(_BATCH_SIZE * _SEQUENCE_LENGTH, len(weight), device)
    if include_compiled:
        default_loss = next(iter(loss_functions.values()))
        loss_functions["compiled"] = torch.compile(default_loss, dynamic=False)
    loss_functions["ours"] = functional.linear_cross_entropy
    steps = {name: partial(run_step, function) for name, function in loss_functions.items()}
    losses = {name: step() for name, step in steps.items()}
    max_loss = max(losses.values())
    if max_loss - min(losses.values()) > 1e-3 * max_loss:
        raise RuntimeError(f"Expected all losses to be equal within 0.1%, got {losses}")

    timings = time_interleaved(steps, device, min_seconds)
    step_seconds = {name: timing.seconds for name, timing in timings.items()}
    baseline_seconds = min(seconds for name, seconds in step_seconds.items() if name != "ours")
    return {
        "machine": suite.describe_machine(device),
        "summary": {"speedup": baseline_seconds / step_seconds["ours"]},
        "seconds": step_seconds,
    }


def format_report(report: dict[str, Any]) -> list[str]:
    """Format the result of `measure_training_step` as lines of text."""
    timing_lines = [
        f"{name:<28}{seconds * 1e3:8.0f} ms per step" for name, seconds in report["seconds"].items()
    ]
    return [*timing_lines, f"{report['summary']['speedup']:.2f}x the fastest baseline"]
