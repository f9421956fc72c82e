"""Small IDX directories of MNIST digits, and the options of a network that trains quickly."""

import gzip
import struct
from functools import cache

import numpy as np

from occ_lightning.data.readers.idx import read_idx_directory
from occ_lightning.data.readers.registry import SAMPLE_DIRECTORY

TINY_MODEL_OPTIONS = {"channels": [4, 8], "head_width": 16, "head_depth": 1}
TINY_MODEL_FLAGS = ["--model.channels=[4,8]", "--model.head_width=16", "--model.head_depth=1"]


@cache
def _read_mnist_sample():
    return read_idx_directory(SAMPLE_DIRECTORY)


def load_sample_digits(split_name, count, labels=range(10), offset=0):
    """Return `count` images and their labels from the sample's "train" or "test" split."""
    split = getattr(_read_mnist_sample(), split_name)
    indices = np.flatnonzero(np.isin(split.labels.codes, labels))[offset : offset + count]
    return split.inputs.values.numpy()[indices, 0], split.labels.codes[indices].astype(np.uint8)


def write_idx(path, values):
    content = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    content += values.tobytes()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_idx_split(directory, prefix, images, labels, separator="-", suffix=""):
    directory.mkdir(parents=True, exist_ok=True)
    write_idx(directory / f"{prefix}-images{separator}idx3-ubyte{suffix}", images)
    write_idx(directory / f"{prefix}-labels{separator}idx1-ubyte{suffix}", labels)
    return directory


def write_digits(
    directory, train_count=400, test_count=101, labels=range(10), offset=0, **name_options
):
    for prefix, split_name, count in ("train", "train", train_count), ("t10k", "test", test_count):
        if count:
            images, targets = load_sample_digits(split_name, count, labels, offset)
            write_idx_split(directory, prefix, images, targets, **name_options)
    return directory
