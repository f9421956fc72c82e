"""Downloads and caches the MNIST-format datasets of torchvision."""

import socket
import tempfile
from http.client import HTTPException
from pathlib import Path

EMNIST_SPLITS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")


def download_dataset(
    dataset_name: str, data_dir: Path, split: str | None = None
) -> tuple[Path, list[str]]:
    """Download a dataset unless it is cached, and return its IDX directory and class names.

    `dataset_name` is a class in `torchvision.datasets`. `split` applies only to EMNIST.
    """
    from torchvision import datasets  # deferred, because the import takes about 1 s

    dataset_class = getattr(datasets, dataset_name)
    directory = data_dir / dataset_name / "raw"  # torchvision's layout, so its cache is reused
    if split is None:
        expected_files, options = [name for name, _ in dataset_class.resources], {}
        class_names = [] if dataset_name == "MNIST" else dataset_class.classes
    else:  # torchvision extracts all EMNIST splits from one archive
        expected_files = [
            f"emnist-{split}-{subset}-{content}-ubyte"
            for subset in ("train", "test")
            for content in ("images-idx3", "labels-idx1")
        ]
        options, class_names = {"split": split}, dataset_class.classes_split_dict[split]
    if all((directory / name).is_file() for name in expected_files):
        return directory, class_names

    directory.mkdir(parents=True, exist_ok=True)
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # in seconds; torchvision sets no timeout
    try:
        # Move only complete, verified files into `directory`, so concurrent downloads are safe.
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            dataset = dataset_class(temporary_directory, download=True, **options)
            for path in list(Path(dataset.raw_folder).glob("*.gz" if split is None else "*-ubyte")):
                path.replace(directory / path.name)
    except (RuntimeError, OSError, HTTPException) as error:
        raise OSError(
            f"could not download {dataset_name}. To work offline, set `source` to a directory that "
            f"contains {', '.join(expected_files)}, or to mnist_sample. "
            f"Cause: {' '.join(str(error).split())}"
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return directory, class_names
