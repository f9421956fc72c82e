"""Held-out metrics are protected from duplicate rows, shared groups and leaking columns."""

import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories
from PIL import Image

from occ_lightning import ClassificationDataModule, CodeClassifier, training

RandomState = np.random.RandomState


def create_random_table(row_count=300, column_count=10, class_count=2, seed=0):
    generator = RandomState(seed)
    frame = pd.DataFrame(generator.randn(row_count, column_count).round(4)).add_prefix("x")
    return frame.assign(label=generator.randint(class_count, size=row_count))


@pytest.fixture
def load_table(tmp_path):
    def write_and_load(frame, name="table.csv", **options):
        frame.to_csv(tmp_path / name, index=False)
        return ClassificationDataModule(tmp_path / name, **options)

    return write_and_load


def list_split_indices(data):
    return [rows.indices.numpy() for rows in (data.train_rows, data.val_rows, data.test_rows)]


def are_groups_disjoint(groups, data):
    split_groups = [set(np.asarray(groups)[indices]) for indices in list_split_indices(data)]
    return sum(map(len, split_groups)) == len(set(groups))


def test_duplicates_do_not_inflate_accuracy_on_random_labels(load_table, tmp_path):
    frame = pd.concat([create_random_table()] * 3, ignore_index=True)
    data = load_table(
        frame.assign(row=range(900), name=[f"case {i}" for i in range(900)]), test_size=0.3
    )
    assert are_groups_disjoint(np.arange(900) % 300, data)
    run = training.fit(CodeClassifier(), data, max_epochs=15, default_root_dir=tmp_path)
    assert run.measures["test_accuracy"] < 0.65


@pytest.mark.parametrize(("value_count", "column_count"), [(5, 6), (2, 10)])
def test_discrete_duplicates_share_a_split(load_table, value_count, column_count):
    answers = pd.DataFrame(
        RandomState(0).randint(value_count, size=(400, column_count))
    ).add_prefix("q")
    data = load_table(pd.concat([answers.assign(label=np.arange(400) % 2)] * 3))
    assert are_groups_disjoint(np.arange(1200) % 400, data)


def test_duplicates_share_a_split_in_arrays_datasets_and_image_files(tmp_path):
    x, y = (np.concatenate([array] * 3) for array in load_sample_digits("train", 60, (1, 2)))
    copies = np.arange(180) % 60
    for train in (x, y), (x.reshape(180, -1) / 255, y), list(zip(x, y, strict=True)):
        assert are_groups_disjoint(
            copies, ClassificationDataModule.from_datasets(train, test_size=0.2)
        )
    write_class_directories(tmp_path, x[:60], y[:60], ".png")
    write_class_directories(tmp_path, x[:60], y[:60], ".bmp")
    data = ClassificationDataModule(tmp_path)
    assert are_groups_disjoint(np.arange(120) // 2, data)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_low_cardinality_inputs_are_not_grouped(load_table, is_one_hot):
    frame = pd.DataFrame(RandomState(0).choice(list("abcd"), (1000, 3))).add_prefix("x")
    frame = pd.get_dummies(frame, dtype=int) if is_one_hot else frame
    data = load_table(frame.assign(label=np.arange(1000) % 2))
    assert "800 training, 100 validation and 100 test rows" in data.describe()
    assert "100 test rows (100.0%)" in data.describe()
    test_source = load_table(
        frame.assign(label=np.arange(1000) % 2)[:50], "other.csv"
    ).config.source
    assert (
        len(ClassificationDataModule(data.config.source, test_source=test_source).test_rows) == 50
    )
    with pytest.raises(ValueError, match="largely a copy"):
        source = data.config.source
        ClassificationDataModule(source, test_source=source).create_record()


def test_dependent_columns_count_as_low_cardinality(load_table, tmp_path):
    cities = create_random_table(100, 2).assign(city=[f"city {i}" for i in range(100)])
    cities.sample(500, replace=True, random_state=1).to_csv(tmp_path / "test.csv", index=False)
    data = load_table(
        cities.sample(3000, replace=True, random_state=0), test_source=tmp_path / "test.csv"
    )
    assert "300 validation rows (100.0%) and 500 test rows (100.0%)" in data.describe()


@pytest.mark.parametrize("split_name", ["val", "test"])
def test_copy_of_the_training_file_is_rejected(load_table, tmp_path, split_name):
    frame = create_random_table()
    source = load_table(frame).config.source
    (tmp_path / "link.csv").symlink_to(source)
    frame.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(tmp_path / "mixed.csv", sep=";")
    frame[:40].to_parquet(tmp_path / "some.parquet")
    pd.concat([frame, create_random_table(2000, seed=1)]).to_csv(tmp_path / "all.csv", index=False)
    for name in "table.csv", "link.csv", "mixed.csv", "some.parquet", "all.csv":
        with pytest.raises(ValueError, match=f"{split_name}_source` is the training source"):
            ClassificationDataModule(
                source, **{f"{split_name}_source": tmp_path / name}
            ).create_record()


def test_small_overlap_is_reported_and_accepted(load_table, tmp_path):
    create_random_table(50, seed=2).to_csv(tmp_path / "val.csv", index=False)
    pd.concat([create_random_table()[:7], create_random_table(93, seed=1)]).to_csv(
        tmp_path / "test.csv", index=False
    )
    data = load_table(
        create_random_table(), val_source=tmp_path / "val.csv", test_source=tmp_path / "test.csv"
    )
    assert "100 test rows." in data.describe()
    assert "Overlap with training: 7 test rows (7.0%)" in data.describe()


def test_test_images_equal_to_training_images_are_rejected(tmp_path):
    write_class_directories(tmp_path / "train", *load_sample_digits("train", 40))
    write_class_directories(tmp_path / "test", *load_sample_digits("train", 40), ".bmp")
    with pytest.raises(ValueError, match="largely a copy"):
        ClassificationDataModule(tmp_path).create_record()
    with pytest.raises(ValueError, match="largely a copy"):
        ClassificationDataModule.from_datasets(
            load_sample_digits("train", 40), load_sample_digits("train", 40)
        ).create_record()


def test_checkpoint_detects_training_rows_after_the_source_is_moved(load_table, tmp_path):
    data = load_table(create_random_table(40_000, 2))
    run = training.fit(CodeClassifier(), data, max_steps=1, default_root_dir=tmp_path)
    moved_path = shutil.move(data.config.source, tmp_path / "moved.csv")
    model, data = training.load(run.folder / "best.ckpt", data_options={"test_source": moved_path})
    with pytest.raises(ValueError, match="largely a copy"):
        training.evaluate(model, data)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("index", np.arange(300)),
        ("Nr", np.arange(1.0, 301)),
        ("customer_id", 10_000 + np.cumsum(RandomState(0).randint(1, 900, 300))),
        ("patientId", np.arange(300) // 3),
        ("record no", np.arange(5000, 8000, 10)),
    ],
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_row_index_column_is_dropped(load_table, name, numbers, is_shuffled):
    frame = create_random_table().sort_values("label")
    frame.insert(3, name, numbers)
    frame = frame.sample(frac=1, random_state=0) if is_shuffled and " " not in name else frame
    data = load_table(frame)
    assert data.spec.input_shape == (10,)
    assert f"Dropped: {name} (a running number)" in data.describe()
    assert load_table(frame, number_columns=name).spec.input_shape == (11,)


def test_sorted_measurement_column_is_not_dropped(load_table):
    frame = create_random_table().assign(income=np.sort(RandomState(0).randint(10**6, size=300)))
    frame = frame.assign(age=np.arange(300) // 5, label=frame.income > 5e5)
    frame = frame.assign(
        rank=RandomState(0).permutation(300), price_index=RandomState(1).randint(10**5, size=300)
    )
    assert load_table(frame).spec.input_shape == (14,)


def test_rows_of_a_group_share_a_split(load_table, tmp_path):
    patients = [f"p{i}" for i in RandomState(0).randint(40, size=300)]
    data = load_table(create_random_table().assign(patient=patients), group="patient")
    assert are_groups_disjoint(patients, data)
    assert data.spec.input_shape == (10,)
    assert "Group: patient (40 groups)" in data.describe()
    assert 20 < len(data.test_rows) < 40
    create_random_table(seed=1).assign(patient=patients).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(ValueError, match=r"shares \d+ groups with the training rows"):
        load_table(
            create_random_table().assign(patient=patients),
            group="patient",
            test_source=tmp_path / "test.csv",
        ).create_record()
    with pytest.raises(ValueError, match=r"line 2 .*the group is empty"):
        load_table(
            create_random_table().assign(patient=["", *patients[1:]]), group="patient"
        ).create_record()
    with pytest.raises(ValueError, match="is not a table"):
        ClassificationDataModule(group="patient").create_record()


class GlobalRngDataset(torch.utils.data.Dataset):
    def __init__(self, strength):
        frame, self.strength = create_random_table(), strength
        self.x, self.generator = frame.to_numpy()[:, :10], np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + self.strength * self.sample_noise(), int(self.x[row, 0] > 0)

    def sample_noise(self):
        return torch.randn(10).numpy() + np.random.randn(10) + random.random()


class PrivateRngDataset(GlobalRngDataset):
    def sample_noise(self):
        return self.generator.normal(size=10)


@pytest.mark.parametrize("dataset_class", [GlobalRngDataset, PrivateRngDataset])
def test_held_out_rows_of_a_random_dataset_are_deterministic_or_unaugmented(
    dataset_class, tmp_path
):
    model, data = (
        CodeClassifier(),
        ClassificationDataModule.from_datasets(dataset_class(0.5), test_size=60),
    )
    run = training.fit(model, data, max_epochs=2, default_root_dir=tmp_path)
    assert training.evaluate(model, data).items() <= run.measures.items()
    assert "pass `unaugmented`" in data.describe()
    assert not torch.equal(data.train_rows.inputs, data.train_rows.inputs)
    reloaded_data = ClassificationDataModule.from_datasets(dataset_class(0.5), test_size=60)
    assert (training.evaluate(model, reloaded_data).items() <= run.measures.items()) == (
        dataset_class is GlobalRngDataset
    )

    data = ClassificationDataModule.from_datasets(
        dataset_class(0.5), test_size=60, unaugmented=dataset_class(0)
    )
    for rows in data.val_rows, data.test_rows:
        assert np.allclose(rows.inputs, dataset_class(0).x[rows.indices])
    assert not np.allclose(data.train_rows.inputs, dataset_class(0).x[data.train_rows.indices])


def test_checkpoint_restores_its_split_without_the_split_algorithm(
    load_table, tmp_path, monkeypatch
):
    data = load_table(create_random_table())
    run = training.fit(CodeClassifier(), data, max_epochs=1, default_root_dir=tmp_path)
    monkeypatch.setattr("occ_lightning.data.splitting.rules.select_held_out_rows", None)
    model, reloaded_data = training.load(run.folder / "best.ckpt")
    for evaluation_data in reloaded_data, ClassificationDataModule(data.config.source):
        assert training.evaluate(model, evaluation_data).items() <= run.measures.items()


def test_image_modified_after_training_is_detected(tmp_path):
    directory = write_class_directories(
        tmp_path / "images", *load_sample_digits("train", 40, (2, 3))
    )
    run = training.fit(
        CodeClassifier(),
        ClassificationDataModule(directory),
        max_steps=1,
        default_root_dir=tmp_path,
    )
    Image.new("L", (28, 28)).save(next(directory.glob("3/*")))
    with pytest.raises(ValueError, match="has changed"):
        training.evaluate(*training.load(run.folder / "best.ckpt"))


ROUNDINGS = {
    "4 and 6 decimals": lambda x: [x, x.round(4), x.round(6)],
    "only rounded copies": lambda x: [x.round(6), x.round(4)],
    "2 decimals": lambda x: [x, x.round(2)],
    "float32": lambda x: [x, x.astype(np.float32).astype(float)],
    "5 significant digits": lambda x: [x, np.char.mod("%.5g", x).astype(float)],
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("row_count", "column_count"), [(300, 3), (3000, 12)])
def test_rounded_copies_share_a_split(rounding, row_count, column_count):
    copies = ROUNDINGS[rounding](RandomState(0).randn(row_count, column_count))
    values = np.concatenate(copies)
    originals = np.arange(len(values)) % row_count
    frame = pd.DataFrame(values).add_prefix("x").assign(label=originals % 2)
    frame = frame.assign(
        x0=frame.x0.mask(originals % 7 == 0), city=[f"c{x % 5}" for x in originals]
    )
    for rows in frame, (values, originals % 2):
        data = ClassificationDataModule.from_datasets(rows, test_size=0.1)
        assert are_groups_disjoint(originals, data)
        assert abs(len(data.test_rows) - len(values) / 10) <= len(copies)


def test_rounded_copies_do_not_inflate_accuracy_on_random_labels(load_table, tmp_path):
    frame = (
        pd.DataFrame(RandomState(0).randn(300, 10))
        .add_prefix("x")
        .assign(label=create_random_table().label)
    )
    data = load_table(pd.concat(ROUNDINGS["4 and 6 decimals"](frame)), test_size=0.3)
    run = training.fit(CodeClassifier(), data, max_epochs=15, default_root_dir=tmp_path)
    assert run.measures["test_accuracy"] < 0.65
    assert "no held-out row with the input of a training row, exactly or after" in data.describe()


@pytest.mark.parametrize("column_count", [1, 2, 8])
@pytest.mark.parametrize("decimals", [4, 15])
def test_dense_independent_rows_are_not_classified_as_rounded_copies(column_count, decimals):
    # The columns are highly correlated, so every row has close neighbors.
    generator = RandomState(0)
    values = generator.randn(6000, 1) + 0.01 * generator.randn(6000, column_count)
    values, labels = values.round(decimals), np.arange(6000) % 2
    train, test = (values[:5000], labels[:5000]), (values[5000:], labels[5000:])
    data = ClassificationDataModule.from_datasets(train, test=test)
    assert abs(len(data.val_rows) - 500) < 10
    data.splits.check_unseen("test", data.splits.seen_rows)
    exact_count = np.isin(data.test_rows.hashes, data.train_rows.hashes).sum()
    assert data.splits.overlaps["test"].is_seen.sum() < exact_count + 30


def test_rounded_test_source_is_rejected_or_reported(load_table, tmp_path):
    frame, test_source = create_random_table(), tmp_path / "test.csv"
    frame.round(2).to_csv(test_source, index=False)
    with pytest.raises(ValueError, match="largely a copy"):
        load_table(frame, test_source=test_source).create_record()
    pd.concat([frame[:7].round(3), create_random_table(93, seed=1)]).to_csv(
        test_source, index=False
    )
    data = load_table(frame, test_source=test_source, val_size=1)
    assert "Overlap with training: 7 test rows (7.0%)" in data.describe()
