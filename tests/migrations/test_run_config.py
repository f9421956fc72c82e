"""A config.yaml of release 0.1.0 sets both `channels` and `hidden`, whatever the backbone."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from occ_lightning.cli import main
from occ_lightning.migrations.run_config import find_obsolete_options

DEFAULT_SIZES = {"channels": [16, 32, 64], "hidden": [256, 256]}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"backbone": "cnn"}, ["hidden"]),
        ({"backbone": "mlp"}, ["channels"]),
        ({"backbone": "timm/resnet18"}, ["channels", "hidden"]),
        ({"backbone": "cnn", "hidden": [8]}, []),
        ({"backbone": "auto", "channels": None}, []),
    ],
)
def test_only_unused_default_sizes_are_obsolete(overrides, expected):
    assert find_obsolete_options(DEFAULT_SIZES | overrides, pytest.fail) == expected


@pytest.mark.parametrize(("shape", "used_option"), [((4,), "hidden"), ((3, 8, 8), "channels")])
def test_old_config_keeps_the_sizes_of_the_backbone_in_use(shape, used_option):
    inputs = np.random.default_rng(0).random((60, *shape), dtype=np.float32)
    np.savez("data.npz", x_train=inputs, y_train=np.arange(60) % 2)
    config = {"model": DEFAULT_SIZES, "data": {"source": "data.npz"}, "trainer": {"max_steps": 1}}
    Path("old.yaml").write_text(yaml.safe_dump(config))
    assert main(["fit", "--config=old.yaml"]) == 0
    saved = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())["model"]
    sizes = {name: saved[name] for name in DEFAULT_SIZES if saved.get(name)}
    assert sizes == {used_option: DEFAULT_SIZES[used_option]}

    # With a checkpoint, the migration must not need the training data.
    Path("data.npz").unlink()
    np.save("new.npy", inputs)
    assert main(["predict", "--config=old.yaml", "--ckpt_path=best", "--input=new.npy"]) == 0
