import numpy as np
import pytest
import torch
from helpers.digit_directories import load_sample_digits
from helpers.photos import write_class_directories
from PIL import Image

from occ_lightning import ClassificationDataModule
from occ_lightning.data.preprocessing import images


def read_all_rows(rows):
    return rows[torch.arange(len(rows))]


@pytest.fixture
def image_directory(tmp_path):
    return write_class_directories(tmp_path / "images", *load_sample_digits("train", 40, (2, 3, 7)))


def test_undivided_directory_is_split_and_non_image_files_are_skipped(image_directory):
    for name in ".DS_Store", "2/Thumbs.db", "2/._0.png", "2/notes.txt":
        (image_directory / name).write_bytes(b"not an image")
    (image_directory / "__MACOSX").mkdir()
    data = ClassificationDataModule(image_directory)
    assert data.spec.input_shape == (1, 28, 28)
    assert data.spec.class_names == ("2", "3", "7")
    assert "32 training, 4 validation and 4 test rows. Skipped 1 non-image file" in data.describe()
    assert data.spec.handwriting == "mnist"


def test_train_val_and_test_directories_define_the_splits(tmp_path):
    write_class_directories(tmp_path / "train", *load_sample_digits("test", 30, (1, 2, 3)))
    for name, count, labels in ("Valid", 5, (1, 2, 3)), ("test", 6, [3]):
        write_class_directories(tmp_path / name, *load_sample_digits("train", count, labels))
    data = ClassificationDataModule(tmp_path)
    assert "30 training, 5 validation and 6 test rows" in data.describe()
    inputs, targets = read_all_rows(data.test_rows)
    assert np.array_equal(inputs[:, 0], load_sample_digits("train", 6, [3])[0])
    assert set(targets.tolist()) == {2}


def test_split_directories_are_not_read_as_classes_or_as_another_split(tmp_path):
    for name, split_name in ("training_set", "train"), ("test_set", "test"):
        write_class_directories(tmp_path / name, *load_sample_digits(split_name, 20, (1, 2)))
    assert ClassificationDataModule(tmp_path).spec.class_names == ("1", "2")
    with pytest.raises(ValueError, match="largely a copy"):
        ClassificationDataModule(tmp_path, test_source=tmp_path / "training_set").describe()
    write_class_directories(
        tmp_path / "flat", load_sample_digits("train", 4)[0], ["train", "test"] * 2
    )
    with pytest.raises(ValueError, match="a subdirectory of images for each class"):
        ClassificationDataModule(tmp_path / "flat").describe()


def test_images_of_any_size_and_mode_are_converted_to_one_shape(tmp_path):
    modes = [("RGB", (0, 128, 255)), ("L", 128), ("I;16", 128 << 8), ("RGBA", (0, 0, 0, 127))]
    for label, (mode, color) in enumerate(modes):
        (tmp_path / str(label)).mkdir()
        for index, size in enumerate([(200, 100), (200, 100), (200, 100), (5, 900)]):
            Image.new(mode, size, color).save(tmp_path / str(label) / f"{index}.PNG")
    data = ClassificationDataModule(tmp_path)
    assert data.spec.input_shape == (3, 32, 64)
    assert not data.spec.handwriting
    assert (read_all_rows(data.train_rows)[0][:, 1] == 128).all()
    assert ClassificationDataModule(tmp_path, image_size=10).spec.input_shape == (3, 5, 10)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_directory_above_the_memory_limit_is_streamed(image_directory, monkeypatch, num_workers):
    in_memory_data = ClassificationDataModule(image_directory)
    assert in_memory_data.train_rows.encoder.pixels is not None
    monkeypatch.setattr(images, "MAX_BYTES_IN_MEMORY", 39 * 28 * 28)
    streamed_data = ClassificationDataModule(image_directory, num_workers=num_workers)
    assert streamed_data.train_rows.encoder.pixels is None
    assert streamed_data.create_record().fingerprints == in_memory_data.create_record().fingerprints
    torch.testing.assert_close(
        list(streamed_data.train_dataloader()), list(in_memory_data.train_dataloader())
    )


def test_modified_image_changes_the_fingerprint(image_directory):
    original_fingerprints = ClassificationDataModule(image_directory).create_record().fingerprints
    Image.new("L", (28, 28)).save(next(image_directory.glob("3/*")))
    assert (
        ClassificationDataModule(image_directory).create_record().fingerprints
        != original_fingerprints
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("2/broken.png", b"not an image", "cannot read the image .*broken.png"),
        ("2/truncated.png", None, "cannot read the image .*truncated.png"),
        ("2/huge.pgm", b"P5 20000 8000 255 ", "huge.pgm has more than the limit"),
        ("2/phone.HEIC", b"", "phone.HEIC: convert it"),
        ("unlabeled.png", None, "unlabeled.png has no class"),
        ("9/.keep", b"", "9 contains no image"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_file_error_names_the_file(image_directory, name, content, message):
    (image_directory / name).parent.mkdir(exist_ok=True)
    truncated_content = next(image_directory.glob("3/*")).read_bytes()[:80]
    (image_directory / name).write_bytes(truncated_content if content is None else content)
    with pytest.raises(ValueError, match=message):
        ClassificationDataModule(image_directory).describe()
