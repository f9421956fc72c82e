"""Plotting of a codebook's matrix."""

from matplotlib.axes import Axes

from occ_lightning.codes.codebook import Codebook

MAX_DRAWN_BITS = 2**22
_MAX_TICKS = 40


def draw_codebook(codebook: Codebook, axes: Axes, name: str = "") -> None:
    """Draw one row per class and one column per output on `axes`, with 1s in a dark color."""
    if codebook.num_classes * codebook.num_outputs > MAX_DRAWN_BITS:
        raise ValueError(
            f"Expected `codebook` to have at most {MAX_DRAWN_BITS:,} bits for a plot, "
            f"got {codebook}"
        )
    axes.imshow(codebook.matrix.numpy(), cmap="Blues", vmin=-0.1, vmax=1.1, aspect="auto")
    axes.set(xlabel="output", ylabel="class")
    title = (
        f"{name or codebook.name}: {codebook.num_outputs} outputs, distance {codebook.min_distance}"
    )
    axes.set_title(title, fontsize="medium", parse_math=False)
    for axis, labels, tick_count in (
        (axes.xaxis, codebook.output_names, codebook.num_outputs),
        (axes.yaxis, codebook.class_names, codebook.num_classes),
    ):
        if tick_count <= _MAX_TICKS:
            tick_labels = [str(label)[:24] for label in labels or range(tick_count)]
            axis.set_ticks(range(tick_count), tick_labels, parse_math=False)
            axis.set_ticks([edge - 0.5 for edge in range(1, tick_count)], minor=True)
    axes.grid(which="minor", color="white")
    axes.tick_params(which="both", length=0)
