"""Reads image directories: labeled, with one subdirectory per class, or unlabeled."""

import re
from pathlib import Path

import numpy as np

from occ_lightning import names
from occ_lightning.data.labels import Labels
from occ_lightning.data.preprocessing.image_decoding import IMAGE_SUFFIXES
from occ_lightning.data.preprocessing.images import ImageFiles
from occ_lightning.data.raw import RawDataset, RawSplit, ReadOptions, UnlabeledInputs
from occ_lightning.tables import TextColumn

_SPLIT_ALIASES = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}
_SYSTEM_FILES = frozenset(["thumbs.db", "desktop.ini", "__macosx", "icon\r"])
_UNSUPPORTED_SUFFIXES = frozenset([".heic", ".heif", ".svg", ".dng", ".jxl"])


def contains_subdirectories(path: Path) -> bool:
    return path.is_dir() and any(entry.is_dir() for entry in _list_entries(path))


def contains_images(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES | _UNSUPPORTED_SUFFIXES


def read_image_directory(directory: Path, options: ReadOptions) -> RawDataset:
    """Read a directory with the layout CLASS/IMAGE or SPLIT/CLASS/IMAGE."""
    skipped_paths: list[Path] = []
    subdirectories = [entry for entry in _list_entries(directory) if entry.is_dir()]
    split_names = {entry: _parse_split_name(entry) for entry in subdirectories}
    split_directories = [
        entry for entry in subdirectories if split_names[entry] and contains_subdirectories(entry)
    ]
    if not split_directories:  # "train" can also be a class name, as in car, bus, train
        if len(set(split_names.values())) > 1 and all(split_names.values()):
            raise ValueError(
                f"{subdirectories[0]} must have a subdirectory of images for each class"
            )
        train = _read_split(directory, options, skipped_paths)
        return RawDataset(train, note=_format_skipped_paths(skipped_paths), is_undivided=True)
    if sum(map(bool, split_names.values())) == 1 and len(subdirectories) > 1:
        raise ValueError(
            f"cannot determine whether {split_directories[0]} is a class or a split; "
            "if it is a split, set `source` to that directory"
        )
    splits = {}
    for entry in subdirectories:
        if entry in split_directories and split_names[entry] not in splits:
            splits[split_names[entry]] = _read_split(entry, options, skipped_paths)
        else:
            skipped_paths.append(entry)  # for example, unlabeled test images
    note = _format_skipped_paths(skipped_paths)
    return RawDataset(splits.get("train"), splits.get("test"), splits.get("val"), note)


def read_images(path: Path, options: ReadOptions) -> UnlabeledInputs:
    """Read the image file or directory tree at `path`, with relative file paths as the ids."""
    skipped_paths: list[Path] = []
    files = _find_images([path], skipped_paths)
    if not files:
        raise ValueError(f"found no image in {path}")
    ids = [file.relative_to(path).as_posix() for file in files] if path.is_dir() else [path.name]
    return UnlabeledInputs(
        ImageFiles(files, stream=True), ids, _format_skipped_paths(skipped_paths)
    )


def _parse_split_name(directory: Path) -> str | None:
    """Return "train", "val" or "test" for a name such as "training_set", or else None."""
    tokens = set(re.findall("[a-z]+", directory.name.lower())) - {"set", "data", "images", "seg"}
    return next(
        (name for name, aliases in _SPLIT_ALIASES.items() if tokens and tokens <= aliases), None
    )


def _read_split(directory: Path, options: ReadOptions, skipped_paths: list[Path]) -> RawSplit:
    entries = _list_entries(directory)
    top_level_files = [entry for entry in entries if not entry.is_dir()]
    if unlabeled_files := _find_images(top_level_files, skipped_paths):
        raise ValueError(f"{unlabeled_files[0]} has no class; move it into a class directory")
    class_files = {
        entry: _find_images([entry], skipped_paths) for entry in entries if entry.is_dir()
    }
    for class_directory, files in class_files.items():
        if not files:
            raise ValueError(f"the class directory {class_directory} contains no image")
    paths = [path for files in class_files.values() for path in files]
    class_names, codes = np.unique(
        [names.normalize_name(entry.name) for entry in class_files], return_inverse=True
    )
    codes = np.repeat(codes, [len(files) for files in class_files.values()])
    return RawSplit(
        ImageFiles(paths, options.config.image_size, options.config.stream),
        Labels.from_texts(
            TextColumn(class_names.tolist(), codes), str(directory), is_categorical=True
        ),
    )


def _find_images(
    entries: list[Path], skipped_paths: list[Path], ancestors: tuple[Path, ...] = ()
) -> list[Path]:
    """List the images in `entries` recursively, and append other files to `skipped_paths`."""
    images = []
    for entry in entries:
        if entry.is_dir():
            if (real_path := entry.resolve()) not in ancestors:  # skip symlink cycles
                images += _find_images(_list_entries(entry), skipped_paths, (*ancestors, real_path))
        elif entry.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise ValueError(f"cannot read the image {entry}: convert it to JPEG or PNG")
        else:
            (images if entry.suffix.lower() in IMAGE_SUFFIXES else skipped_paths).append(entry)
    return images


def _list_entries(directory: Path) -> list[Path]:
    """List `directory` in natural sort order, without hidden and system files."""
    entries = (
        entry
        for entry in directory.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES
    )
    return sorted(entries, key=lambda entry: names.get_natural_sort_key(entry.name))


def _format_skipped_paths(paths: list[Path]) -> str:
    examples = names.format_list([path.name for path in paths], 3)
    return f"Skipped {names.pluralize(len(paths), 'non-image file')}: {examples}." if paths else ""
