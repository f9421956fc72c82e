"""Small studies on a table of 400 rows."""

from pathlib import Path

from pandas.testing import assert_frame_equal

from occ_lightning import ClassificationDataModule, study

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "study"
TABLE = Path(__file__).parents[2] / "configs" / "circumplex" / "synthetic_emotions.csv"
DATA = {"source": TABLE, "label": "emotion", "batch_size": 32, "val_size": 60, "test_size": 80}
MODEL = {"hidden": [16], "head_depth": 0}
EPOCH_COUNT = 3


def run_comparison(output_directory, data=DATA, model=(), trainer=(), **options):
    defaults = {"codebooks": ["one_hot", "binary"], "threads": 1, "out": output_directory}
    return study.compare(
        ClassificationDataModule(**data),
        model=MODEL | dict(model),
        trainer={"max_epochs": EPOCH_COUNT, "accelerator": "cpu", **dict(trainer)},
        progress=False,
        **(defaults | options),
    )


def assert_same_scores(first, second):
    assert_frame_equal(
        first.drop(columns="seconds"), second.drop(columns="seconds"), check_exact=True
    )


def get_run_mtimes(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("runs/*.json")}
