import numpy as np
import pandas as pd
import pytest
from helpers.photos import write_class_directories

from occ_lightning import ClassificationDataModule


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Paths of a CSV file with 5 features and an RGB image directory, in 3 imbalanced classes."""
    directory = tmp_path_factory.mktemp("sources")
    paths = {"table": directory / "table.csv", "images": directory / "images"}
    rng = np.random.RandomState(0)
    labels = rng.choice(3, 400, p=[0.6, 0.3, 0.1])

    frame = pd.DataFrame(rng.randn(400, 5) + 4 * np.eye(5)[labels] + 50).add_prefix("x")
    frame["label"] = np.array(["ash", "elm", "oak"])[labels]
    frame.to_csv(paths["table"], index=False)

    images = rng.randint(100, size=(400, 9, 12, 3)) + 120 * np.eye(3)[labels, None, None]
    write_class_directories(paths["images"], images.astype(np.uint8), labels)
    return paths


@pytest.fixture
def table_datamodule(sources):
    return ClassificationDataModule(sources["table"], batch_size=32)


@pytest.fixture(params=["table", "images"])
def datamodule(request, sources):
    return ClassificationDataModule(sources[request.param], batch_size=32, distortion=0.05)
