"""Migrates a config.yaml of release 0.1.0, which stored both `channels` and `hidden`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

DEFAULT_LAYER_SIZES = {"channels": [16, 32, 64], "hidden": [256, 256]}


def find_obsolete_options(
    model_options: Mapping[str, Any], get_input_shape: Callable[[], Sequence[int]]
) -> list[str]:
    """Return the layer-size options that hold 0.1.0's default and that the backbone does not use.

    `get_input_shape` may read the data, so it is called only to resolve `backbone="auto"`.
    """
    if any(model_options.get(name) is None for name in DEFAULT_LAYER_SIZES):
        return []
    backbone = model_options.get("backbone") or "auto"
    if backbone == "auto":
        backbone = "cnn" if len(get_input_shape()) == 3 else "mlp"
    used_option = {"cnn": "channels", "mlp": "hidden"}.get(str(backbone))
    return [
        name
        for name, sizes in DEFAULT_LAYER_SIZES.items()
        if name != used_option and list(model_options[name]) == sizes
    ]
