"""Write tests/training/format_N for the current checkpoint format N.

Run it only before that format is released: every later version must load these files.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import seed_everything

from occ_lightning import ClassificationDataModule, CodeClassifier, training
from occ_lightning.models.checkpoint import FORMAT_VERSION

_OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / f"tests/training/format_{FORMAT_VERSION}"
_FIXTURES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "table": ("table.csv", {"codebook": "binary", "hidden": [8]}, {"group": "patient"}),
    "array": ("array.npz", {"hidden": [8]}, {}),
    "image": ("image.npz", {"channels": [2]}, {}),
    "rounded": (
        "array.npz",
        {"codebook": "learnt", "num_outputs": 4, "bits": 8, "hidden": [8]},
        {},
    ),
}


def write_sources() -> None:
    rng = np.random.RandomState(0)
    labels = np.arange(120) % 4
    features = (rng.randn(120, 5) + np.eye(5)[labels]).astype(np.float32)
    images = rng.randint(200, size=(120, 6, 7)) + 15 * labels[:, None, None]
    np.savez("array.npz", x_train=features, y_train=labels)
    np.savez("image.npz", x_train=images.astype(np.uint8), y_train=labels)
    pd.DataFrame(features).add_prefix("x").assign(
        colour=rng.choice(["red", "green", "blue"], 120),
        patient=[f"p{index}" for index in rng.randint(60, size=120)],
        label=np.array(["ash", "elm", "fir", "oak"])[labels],
    ).to_csv("table.csv", index=False)


def write_fixture(name: str) -> dict[str, Any]:
    """Write the checkpoint and its source, and return its expected results."""
    source, model_options, data_options = _FIXTURES[name]
    seed_everything(0, verbose=False)
    model = CodeClassifier(head_width=8, **model_options)
    datamodule = ClassificationDataModule(source, batch_size=16, **data_options)
    run = training.fit(
        model, datamodule, max_epochs=3, accelerator="cpu", enable_progress_bar=False
    )
    shutil.copy(source, _OUTPUT_DIRECTORY)
    path = shutil.copy(f"{run.folder}/last.ckpt", _OUTPUT_DIRECTORY / f"{name}.ckpt")
    model, datamodule = training.load(path)
    metrics = training.evaluate(model, datamodule, accelerator="cpu", enable_progress_bar=False)
    probabilities, classes = model.predict(datamodule.require_test_rows().inputs[:4], 2)
    return {
        "source": source,
        "training_rows": datamodule.train_rows.indices.tolist(),
        "metrics": {key: round(metrics[key], 6) for key in ("test_ce", "test_mse", "test_error")},
        "classes": classes.tolist(),
        "probabilities": probabilities.double().round(decimals=5).tolist(),
    }


def main() -> None:
    _OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_sources()
        lines = [f' "{name}": {json.dumps(write_fixture(name))}' for name in _FIXTURES]
    (_OUTPUT_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
