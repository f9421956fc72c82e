import gzip
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from helpers.digit_directories import load_sample_digits, write_digits, write_idx, write_idx_split

from occ_lightning.data.readers.idx import read_idx, read_idx_directory


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("separator", ["-", "."])
def test_standard_idx_file_names_are_read(tmp_path, separator, suffix):
    write_digits(tmp_path, separator=separator, suffix=suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"AppleDouble resource fork")
    source = read_idx_directory(tmp_path)
    for split, (images, labels) in (
        (source.train, load_sample_digits("train", 400)),
        (source.test, load_sample_digits("test", 101)),
    ):
        assert np.array_equal(split.inputs.values[:, 0], images)
        assert np.array_equal(split.labels.codes, labels)


def test_gzip_file_next_to_its_extracted_copy_is_accepted(tmp_path):
    write_digits(write_digits(tmp_path), suffix=".gz")
    assert len(read_idx_directory(tmp_path).train.inputs) == 400


def test_two_datasets_in_one_directory_are_rejected(tmp_path):
    for prefix in ("emnist-digits-train", "emnist-letters-train"):
        write_idx_split(tmp_path, prefix, *load_sample_digits("train", 20))
    with pytest.raises(ValueError, match=r"both emnist-digits.* and emnist-letters"):
        read_idx_directory(tmp_path)


def test_label_count_mismatch_error_names_both_files(tmp_path):
    images, labels = load_sample_digits("train", 2000)
    write_idx_split(tmp_path, "train", images, labels[:5])
    with pytest.raises(ValueError, match=r"train-images.* 2,000 images.* train-labels.* 5 labels"):
        read_idx_directory(tmp_path)


def test_missing_labels_file_error_names_the_images_file(tmp_path):
    write_idx(tmp_path / "train-images-idx3-ubyte", load_sample_digits("train", 3)[0])
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte has no labels file"):
        read_idx_directory(tmp_path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("byte_count", [0, 10, 5000])
def test_truncated_file_error_names_the_file(tmp_path, suffix, byte_count):
    path = write_digits(tmp_path, suffix=suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ValueError, match=path.name):
        read_idx_directory(tmp_path)


@pytest.mark.parametrize("row_count", [5_000_000, 2**32 - 1])
def test_oversized_idx_header_does_not_allocate(tmp_path, row_count):
    path = tmp_path / "images.gz"
    path.write_bytes(gzip.compress(struct.pack(">4I", 0x803, row_count, 28, 28) + bytes(784)))
    tracemalloc.start()
    with pytest.raises(ValueError, match="the header declares"):
        read_idx(path, 3)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 << 20


def decode_reference(content, is_gzipped):
    """Return the array in `content`, or None if it is not a valid 3-dimensional IDX file."""
    try:
        content = gzip.decompress(content) if is_gzipped else content
        magic, *shape = struct.unpack(">4I", content[:16])
        values = np.frombuffer(content[16:], np.uint8).reshape(shape)
    except OSError, EOFError, ValueError, struct.error, zlib.error:
        return None
    return values if magic == 0x803 and values.size else None


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mutated_file_is_read_exactly_if_valid_and_rejected_otherwise(tmp_path, suffix):
    path, generator = tmp_path / f"images{suffix}", random.Random(0)
    write_idx(path, np.random.default_rng(0).integers(256, size=(3, 5, 7), dtype=np.uint8))
    original_content, valid_count = path.read_bytes(), 0
    for _ in range(300):
        content = bytearray(original_content)
        start = generator.randrange(generator.choice([20, len(content)]))
        content[start : start + generator.randrange(3)] = generator.randbytes(
            generator.randrange(3)
        )
        path.write_bytes(content)
        if (expected := decode_reference(content, bool(suffix))) is None:
            with pytest.raises(ValueError, match=path.name):
                read_idx(path, 3)
        else:
            np.testing.assert_array_equal(read_idx(path, 3), expected, strict=True)
            valid_count += 1
    assert 20 < valid_count < 280


def test_emnist_letters_are_transposed_and_have_26_classes(tmp_path):
    images = load_sample_digits("train", 52)[0]
    labels = np.arange(52, dtype=np.uint8) % 26 + 1
    write_idx_split(tmp_path, "emnist-letters-train", images.transpose(0, 2, 1), labels)
    split = read_idx_directory(tmp_path).train
    assert np.array_equal(split.inputs.values[:, 0], images)
    assert split.labels.values == [str(label) for label in range(1, 27)]
    assert np.array_equal(split.labels.codes, labels - 1)
