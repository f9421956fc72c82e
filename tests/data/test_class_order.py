"""Class order for ordered Categoricals, and for classes without training rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from occ_lightning import ClassificationDataModule, Codebook, CodeClassifier, training
from occ_lightning.data.splitting.requirements import DataRequirements

LEVELS = ("low", "medium", "high", "extreme")


def create_grade_table(grades, seed, row_count=300):
    generator = np.random.default_rng(seed)
    labels = generator.choice(grades, row_count)
    return pd.DataFrame({"x": labels + generator.normal(size=row_count), "label": labels})


def create_level_table(codes):
    frame = create_grade_table(codes, seed=0)
    return frame.assign(label=pd.Categorical.from_codes(frame.label, LEVELS, ordered=True))


def get_spec(frame, codebook_classes, **options):
    data = ClassificationDataModule.from_datasets(frame, **options)
    data.prepare_splits(DataRequirements(codebook_classes=codebook_classes))
    return data.spec


def test_mae_and_median_use_the_sorted_index_of_an_unseen_grade():
    test_frame = create_grade_table([1, 2, 3, 4, 5], seed=1)
    data = ClassificationDataModule.from_datasets(
        create_grade_table([2, 3, 4, 5], 0), test=test_frame
    )
    model = CodeClassifier(Codebook.ordinal(5, list("12345")), decoder="median", hidden=[8])
    run = training.fit(model, data, max_epochs=2)
    assert model.spec.class_names == tuple("12345")
    assert model.spec.unseen == (0,)
    predicted_grades = model.predict(test_frame)[1][:, 0].numpy() + 1
    expected_mae = np.abs(predicted_grades - test_frame.label).mean()
    assert run.measures["test_mae"] == pytest.approx(expected_mae, abs=1e-5)
    cumulative_probabilities = model.log_probs(test_frame).detach().exp().cumsum(1).numpy()
    assert np.array_equal(predicted_grades, (cumulative_probabilities < 0.5).sum(1) + 1)


@pytest.mark.parametrize(
    ("labels", "codebook_classes", "options", "expected_classes", "is_ordered"),
    [
        ([2, 10], ["10", "9", "2"], {}, ("2", "9", "10"), True),
        ([2, 10], ["10", "9", "2"], {"classes": [2, 10]}, ("2", "9", "10"), True),
        ([2, 10], ["other", "10", "2"], {}, ("2", "10", "other"), False),
        (["b", "d"], ["d", "c", "b", "a"], {}, ("a", "b", "c", "d"), False),
        (["b", "d"], ["b", "c", "d"], {"classes": "d,c,b"}, ("d", "c", "b"), True),
    ],
)
def test_unseen_classes_are_merged_into_the_class_order(
    labels, codebook_classes, options, expected_classes, is_ordered
):
    spec = get_spec(
        create_grade_table([0], 0).assign(label=labels * 150), codebook_classes, **options
    )
    assert spec.class_names == expected_classes
    assert spec.is_ordered == is_ordered


def test_unseen_class_outside_an_explicit_order_is_rejected():
    with pytest.raises(ValueError, match=r"lists medium, whose position .* low, high is unknown"):
        get_spec(create_level_table([0, 2]), LEVELS[:3], classes="low,high")


@pytest.mark.parametrize(
    "container",
    ["dataframe", "table.parquet", "shards", "frame_and_series", "array_and_categorical"],
)
def test_ordered_categorical_keeps_its_order(container):
    frame = create_level_table([0, 1, 2, 3])
    frame.to_parquet("table.parquet")
    sources = {
        "dataframe": frame,
        "frame_and_series": (frame[["x"]], frame.label),
        "array_and_categorical": (frame[["x"]].to_numpy(), frame.label.array),
    }
    Path("shards").mkdir()
    frame[:100].to_parquet("shards/0.parquet")
    frame[100:].to_parquet("shards/1.parquet")
    if container not in sources:
        data = ClassificationDataModule(container)
    else:
        data = ClassificationDataModule.from_datasets(sources[container])
    assert data.spec.class_names == LEVELS
    assert data.spec.is_ordered is True
    expected_targets = frame.label.cat.codes.to_numpy()[data.train_rows.indices]
    assert np.array_equal(data.train_rows.targets, expected_targets)


def test_unused_category_determines_the_index_of_an_unseen_class():
    spec = get_spec(create_level_table([0, 2, 3]), sorted(LEVELS))
    assert spec.class_names == LEVELS
    assert spec.is_ordered is True
    assert spec.unseen == (1,)


def test_unordered_categorical_is_sorted():
    frame = create_level_table([0, 1, 2, 3])
    spec = get_spec(frame.assign(label=frame.label.cat.as_unordered()), ())
    assert spec.class_names == tuple(sorted(LEVELS))
    assert spec.is_ordered is False


def test_trained_model_keeps_its_class_order_on_other_data():
    frame, model = create_level_table([0, 1, 2, 3]), CodeClassifier(hidden=[8])
    other_frame = frame.assign(x=frame.x + 0.5, label=frame.label.astype(str))
    for source in other_frame, frame:
        training.fit(model, ClassificationDataModule.from_datasets(source), max_steps=1, test=False)
        assert model.spec.class_names == tuple(sorted(LEVELS))
        assert model.spec.is_ordered is False
