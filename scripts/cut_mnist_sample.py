"""Write the bundled MNIST sample, a seeded random subset of the full dataset."""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from occ_lightning.data.readers.idx import read_idx
from occ_lightning.data.readers.registry import SAMPLE_DIRECTORY

SEED = 0


def write_idx(path: Path, values: NDArray[np.uint8]) -> None:
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the directory with MNIST's four .gz files")
    parser.add_argument("--out", type=Path, default=SAMPLE_DIRECTORY, help="default: the package")
    arguments = parser.parse_args()

    rng = np.random.RandomState(SEED)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for prefix, row_count, sample_count in (("train", 60_000, 10_000), ("t10k", 10_000, 2_000)):
        indices = np.sort(rng.permutation(row_count)[:sample_count])
        for array_name, ndim in (("images", 3), ("labels", 1)):
            filename = f"{prefix}-{array_name}-idx{ndim}-ubyte.gz"
            values = read_idx(arguments.mnist / filename, ndim)
            write_idx(arguments.out / filename, values[indices])


if __name__ == "__main__":
    main()
