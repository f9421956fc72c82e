"""Validation and writing of the chart files of `occ bench` and `occ codes`."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import TYPE_CHECKING

from occ_lightning.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def parse_chart_path(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg", ".pdf"):
        raise ArgumentTypeError(f"expected a .png, .svg or .pdf file, got {text}")
    return Path(text)


def save_chart(figure: Figure, path: Path) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=130)
