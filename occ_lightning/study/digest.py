"""Digests of Python objects, such as callbacks and backbones, that cover their state and code.

study.json stores these digests, so the algorithm is part of the storage format and must not
change. Pickle is no substitute: it stores functions by name, so it misses an edited hook, and its
output for tensors and sets differs between processes. Source text misses closures and defaults.
"""

import hashlib
import inspect
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MAX_DEPTH = 100


def digest_object(value: Any) -> Any:
    """Return a process-independent JSON value: a scalar unchanged, or "ClassName digest"."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [digest_object(item) for item in value]
    return f"{type(value).__name__} {_compute_digest(value, {}, 0)[:16]}"


def _compute_digest(value: Any, memo: dict[int, tuple[Any, str]], depth: int) -> str:
    if value is None or isinstance(value, bool | int | float | complex | str):
        return repr(value)
    if id(value) not in memo and depth < _MAX_DEPTH:
        memo[id(value)] = value, "cycle"  # the reference to `value` prevents reuse of its id
        digest = hashlib.sha256(value if isinstance(value, bytes) else b"")
        children = [_compute_digest(child, memo, depth + 1) for child in _iterate_children(value)]
        is_unordered = isinstance(value, set | frozenset)
        digest.update(repr(sorted(children) if is_unordered else children).encode())
        memo[id(value)] = value, digest.hexdigest()
    return memo.get(id(value), (None, "deep"))[1]


def _iterate_children(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from (
            str(value.dtype),
            value.requires_grad,
            value.detach().to_dense().cpu().double().numpy(),
        )
    elif isinstance(value, np.ndarray):
        yield from (value.shape, value.tolist() if value.dtype == object else value.tobytes())
    elif isinstance(value, Mapping):
        # torch keys hooks by a global counter, so only their order is significant.
        yield from (value.values() if _is_hook_dict(value) else value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, ModuleType):
        yield value.__name__
        if not _is_library_module(value.__name__):
            yield {name: x for name, x in vars(value).items() if not name.startswith("__")}
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType | type):
        yield value.__qualname__
        yield from _iterate_definition(value)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif not isinstance(value, bytes):
        try:
            yield (state := value.__reduce_ex__(4))[:3]
            yield [list(items or ()) for items in state[3:5]] if isinstance(state, tuple) else state
        except Exception:  # unpicklable objects, such as locks and files, raise various types
            yield from (type(value), getattr(value, "__dict__", None))


def _iterate_definition(value: FunctionType | type) -> Iterator[Any]:
    """Yield the module name for library code, and the full definition for editable user code."""
    if isinstance(value, FunctionType):
        yield inspect.getclosurevars(value).nonlocals
    if _is_library_module(value.__module__):
        yield value.__module__
    elif isinstance(value, type):
        members = {
            name: member
            for name, member in vars(value).items()
            if callable(member) or not name.startswith(("__", "_abc"))
        }
        yield from (value.__bases__, members)
    else:
        used_globals = {
            name: value.__globals__.get(name) for name in _iterate_names(value.__code__)
        }
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, used_globals)


def _is_library_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    packages = {"occ_lightning", "torch", *sys.stdlib_module_names}  # some modules have no file
    return file.startswith(_LIBRARY_DIRECTORIES) or str(name).partition(".")[0] in packages


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _iterate_names(constant) if isinstance(constant, CodeType) else ()


def _is_hook_dict(value: Mapping[Any, Any]) -> bool:
    return isinstance(value, OrderedDict) and all(
        type(key) is int and callable(hook) for key, hook in value.items()
    )
