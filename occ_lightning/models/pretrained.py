"""Pretrained image backbones from timm."""

from difflib import get_close_matches
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from occ_lightning.data import DataSpec
from occ_lightning.models.modes import BATCH_NORMS, use_eval_mode
from occ_lightning.validation import require_packages

PREFIX = "timm/"
MIN_ROWS_TO_FINE_TUNE = 1000


def is_pretrained_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def resolve_pretrained_name(name: str) -> str:
    """Return `name` with its pretrained tag. Paths and hub repositories are rejected."""
    require_packages(f"the backbone {name}", "timm")
    import timm

    model_name, pretrained_names = name.removeprefix(PREFIX), timm.list_pretrained()
    if model_name not in pretrained_names and model_name in timm.list_models(pretrained=False):
        config = timm.get_pretrained_cfg(model_name)
        model_name = f"{model_name}.{config.tag}" if config else model_name
    if model_name not in pretrained_names:
        matches = get_close_matches(model_name, pretrained_names, 1)
        hint = f"did you mean {PREFIX}{matches[0]}?" if matches else "see timm.list_pretrained()"
        raise ValueError(f"timm has no pretrained model {name.removeprefix(PREFIX)!r}; {hint}")
    return PREFIX + model_name


def get_pretrained_image_size(name: str) -> tuple[int, int]:
    """Return the height and width at which the model was pretrained."""
    import timm

    config: Any = timm.get_pretrained_cfg(resolve_pretrained_name(name).removeprefix(PREFIX))
    return config.input_size[1], config.input_size[2]


def validate_pretrained_inputs(spec: DataSpec) -> None:
    if len(spec.input_shape) != 3 or spec.input_shape[0] not in (1, 3):
        raise ValueError(f"a pretrained backbone requires grey or RGB images, not {spec}")
    if spec.value_range == "numbers":
        raise ValueError(
            "a pretrained backbone normalizes its inputs, so it requires uint8 images or floats "
            f"from 0 to 1, got `value_range` {spec.value_range!r}"
        )


class PretrainedBackbone(nn.Module):
    """A timm model with its resizing and normalization, for grayscale or RGB values from 0 to 1.

    Its batch-norm statistics stay fixed, since its pretrained weights depend on them. It starts
    with random weights, so that opening a checkpoint downloads nothing.

    Attributes:
        network: The timm model, without its classifier.
        size: The height and width that images are resized to.
        has_weights: Whether pretrained or saved weights have been loaded.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.size, self.has_weights = name, get_pretrained_image_size(name), False
        self.network = self._create_network(pretrained=False)
        self.mean = nn.Buffer(torch.tensor(self.network.pretrained_cfg["mean"]).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(self.network.pretrained_cfg["std"]).view(-1, 1, 1))
        self.network.register_load_state_dict_post_hook(self._mark_loaded)

    def load_pretrained_weights(self) -> None:
        if not self.has_weights:
            try:
                weights = self._create_network(pretrained=True).state_dict()
            except (OSError, RuntimeError) as error:
                raise OSError(f"cannot download the weights of {self.name}: {error}") from error
            self.network.load_state_dict(weights)

    def set_image_size(self, size: tuple[int, int]) -> None:
        if size != self.size and self.network.pretrained_cfg.get("fixed_input_size"):
            raise ValueError(
                f"{self.name} accepts only {self.size[0]} x {self.size[1]} images, but "
                f"`image_size` resolves to {size[0]} x {size[1]}; omit it"
            )
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if (height, width) != self.size:
            antialias = height > self.size[0] or width > self.size[1]
            # Not every device implements antialiasing for 16-bit dtypes.
            resized = interpolate(images.float(), self.size, mode="bilinear", antialias=antialias)
            images = resized.to(images)
        images = (images - self.mean) / self.std  # broadcasts one channel to three
        with use_eval_mode(self, BATCH_NORMS):
            return cast(Tensor, self.network(images.contiguous(memory_format=torch.channels_last)))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.size)

    def set_extra_state(self, state: Tensor) -> None:
        self.size = int(state[0]), int(state[1])

    def _create_network(self, pretrained: bool) -> Any:
        import timm

        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return timm.create_model(self.name.removeprefix(PREFIX), pretrained, num_classes=0)

    def _mark_loaded(self, *_: Any) -> None:
        self.has_weights = True
