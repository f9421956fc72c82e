"""Runs the Triton back end on CPU tensors. TRITON_INTERPRET=1 must be set before Triton loads."""

import dataclasses
import itertools

import numpy as np
import torch

from occ_lightning.ops.linear import cpu
from occ_lightning.ops.linear.triton import probe, tiles

_called_functions = set()


def enable_interpreter(monkeypatch):
    """Route CPU layers to the kernels, without a probe, and return the device."""
    from triton.runtime import interpreter

    device = torch.device("cpu")
    variants = itertools.product([device], tiles.DTYPES, tiles.FEATURE_BLOCKS)
    monkeypatch.setattr(probe, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(probe, "_reasons", dict.fromkeys(variants, ""))
    monkeypatch.setattr(probe, "_warned_devices", set())
    monkeypatch.setattr(cpu, "supports_layer", lambda *_: False)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", multiply_tiles)
    builder = interpreter.interpreter_builder
    # These checks only raise in debug mode, but take half of the time.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    call_function = interpreter.InterpretedFunction.__call__

    def call_function_quickly(function, *arguments, **options):
        """Patch `triton.language` only at a function's first call, since it takes milliseconds."""
        if function in _called_functions:
            return function.rewrite()(*arguments, **options)
        _called_functions.add(function)
        return call_function(function, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_function_quickly)
    return device


def multiply_tiles(_builder, left, right, accumulator, *_):
    """Replace the interpreter's `tl.dot`, which multiplies the bit patterns of bfloat16 values.

    As on a tensor core, a result does not depend on its position in the tile, whereas a float32
    BLAS product does on some processors.
    """
    product = np.einsum("ik,kj->ij", convert_to_float64(left), convert_to_float64(right))
    result = (product + accumulator.data).astype(np.float32)
    return type(accumulator)(result, accumulator.dtype.scalar)


def convert_to_float64(handle):
    values = handle.data
    if handle.dtype.is_bf16():
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)
