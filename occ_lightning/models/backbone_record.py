"""Stores the record of seen rows on a backbone, which may be reused in another model.

Each trainable layer holds the record, so it survives wrapping and slicing. The backbone's
`state_dict` carries it as metadata, which adds no key.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from occ_lightning.data import SeenRows

_RECORD_NAME, _HOOKS_ATTRIBUTE = "occ_seen_rows", "occ_has_state_dict_hooks"


def get_seen_rows(backbone: nn.Module) -> SeenRows:
    records = dict.fromkeys(vars(layer).get(_RECORD_NAME) for layer in backbone.modules())
    return reduce(SeenRows.merge, filter(None, records), SeenRows())


def set_seen_rows(backbone: nn.Module, seen_rows: SeenRows, includes_frozen: bool = False) -> None:
    for layer in backbone.modules():
        if any(x.requires_grad or includes_frozen for x in layer.parameters(recurse=False)):
            vars(layer)[_RECORD_NAME] = seen_rows


def register_state_dict_hooks(backbone: nn.Module) -> None:
    if _HOOKS_ATTRIBUTE not in vars(backbone):
        vars(backbone)[_HOOKS_ATTRIBUTE] = True
        backbone.register_state_dict_post_hook(_save_record)
        backbone.register_load_state_dict_pre_hook(_load_record)


def _save_record(backbone: nn.Module, _: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Add the seen rows to `metadata`, unless `prefix` is set: a model uses `_extra_state`."""
    if not prefix and (seen_rows := get_seen_rows(backbone)):
        headers, content = seen_rows.serialize()
        metadata[_RECORD_NAME] = headers, torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _load_record(
    backbone: nn.Module, _state: Any, _prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if _RECORD_NAME in metadata:
        headers, content = metadata[_RECORD_NAME]
        loaded = SeenRows.deserialize(headers, content.cpu().numpy().tobytes())
        set_seen_rows(backbone, get_seen_rows(backbone).merge(loaded), includes_frozen=True)
