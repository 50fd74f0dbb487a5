"""Shared by the examples: the --figures option, figure creation and a timer."""

import argparse
import timeit
from pathlib import Path

from matplotlib.figure import Figure


def create_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--figures",
        type=Path,
        default=Path("build/figures"),
        help="the output directory for figures",
    )
    return parser


def create_figure(columns=1, rows=1, size=(5.2, 4.2)):
    """Return a figure and its Axes. `size` is the size of one Axes, in inches."""
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = figure.subplots(rows, columns)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure, output_directory, name):
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{name}.png", dpi=110)
    print(f"Saved {output_directory / name}.png")


def measure_seconds(function, repeats=3):
    """Return the minimum time over `repeats` runs, which excludes JIT compilation."""
    return min(timeit.repeat(function, number=1, repeat=repeats))
