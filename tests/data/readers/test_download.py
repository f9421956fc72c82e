import hashlib
import shutil
import string
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers.digit_directories import load_sample_digits, write_digits, write_idx_split
from torchvision.datasets import EMNIST, MNIST, FashionMNIST

from occ_lightning.data import ClassificationDataModule


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """Serve an IDX directory on loopback as the only MNIST mirror, and yield the directory."""
    directory = write_digits(tmp_path / "mirror", suffix=".gz")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = [
        (path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in directory.iterdir()
    ]
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(MNIST, "resources", sorted(checksums))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_mnist_is_downloaded_once(tmp_path, mirror_directory):
    expected_fingerprints = (
        ClassificationDataModule("mnist", data_dir=tmp_path / "cache").create_record().fingerprints
    )
    assert (
        expected_fingerprints
        == ClassificationDataModule(mirror_directory).create_record().fingerprints
    )
    for path in mirror_directory.iterdir():
        path.unlink()
    assert (
        ClassificationDataModule("mnist", data_dir=tmp_path / "cache").create_record().fingerprints
        == expected_fingerprints
    )


@pytest.mark.parametrize(
    "corrupt_file", [lambda path: path.unlink(), lambda path: path.write_text("x")]
)
def test_failed_download_names_the_offline_option_and_leaves_no_file(
    tmp_path, mirror_directory, corrupt_file
):
    corrupt_file(mirror_directory / "train-labels-idx1-ubyte.gz")
    with pytest.raises(
        OSError, match=r"To work offline, set `source` to a directory"
    ) as error_info:
        ClassificationDataModule("mnist", data_dir=tmp_path / "cache").describe()
    assert "\n" not in str(error_info.value)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_fashion_mnist_has_class_names(tmp_path, mirror_directory, monkeypatch):
    monkeypatch.setattr(FashionMNIST, "mirrors", MNIST.mirrors)
    monkeypatch.setattr(FashionMNIST, "resources", MNIST.resources)
    data = ClassificationDataModule("Fashion-MNIST", data_dir=tmp_path / "cache")
    assert data.spec.class_names == tuple(FashionMNIST.classes)


def test_emnist_splits_share_one_download(tmp_path, mirror_directory, monkeypatch):
    for split, labels in ("letters", np.arange(260) % 26 + 1), ("digits", np.arange(260) % 10):
        for subset in "train", "test":
            images = load_sample_digits(subset, 260)[0].transpose(0, 2, 1)
            prefix = f"emnist-{split}-{subset}"
            write_idx_split(
                tmp_path / "gzip", prefix, images, labels.astype(np.uint8), suffix=".gz"
            )
    archive = Path(shutil.make_archive(mirror_directory / "gzip", "zip", tmp_path, "gzip"))
    monkeypatch.setattr(EMNIST, "url", f"{MNIST.mirrors[0]}gzip.zip")
    monkeypatch.setattr(EMNIST, "md5", hashlib.md5(archive.read_bytes()).hexdigest())
    letters_data = ClassificationDataModule("emnist_letters", data_dir=tmp_path / "cache")
    assert "".join(letters_data.spec.class_names) == string.ascii_lowercase
    assert letters_data.spec.handwriting == "emnist"
    assert np.array_equal(letters_data.test_rows.inputs[:, 0], load_sample_digits("test", 260)[0])
    archive.unlink()
    assert (
        len(ClassificationDataModule("emnist_digits", data_dir=tmp_path / "cache").spec.class_names)
        == 10
    )
