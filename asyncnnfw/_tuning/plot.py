"""Plots latency against throughput. It needs the `plot` extra."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from asyncnnfw._errors import InputError
from asyncnnfw._tuning.measuring import Load

Curve = Mapping[int, Load]  # by the number of callers


def check_format(file: Path) -> None:
    """Lets a caller fail before it measures."""
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"a plot's file must end in .png, .svg or .pdf, got {str(file)!r}")


def plot(panels: Mapping[str, Mapping[str, Curve]], file: Path) -> None:
    draw(panels).savefig(file, dpi=110)


def draw(panels: Mapping[str, Mapping[str, Curve]]) -> Figure:
    figure = Figure(figsize=(5.5 * len(panels), 4.2), layout="constrained")
    for column, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), column, yscale="log")
        for label, curve in curves.items():
            points = {n: (load.requests_per_second, load.p99) for n, load in curve.items()}
            axes.plot(*zip(*points.values(), strict=True), marker="o", markersize=4, label=label)
            for callers, point in points.items():
                axes.annotate(str(callers), point, (4, -9), textcoords="offset points", size=7)
        axes.set_title(title if len(title) <= 45 else f"…{title[-44:]}", parse_math=False)
        axes.margins(0.1)  # Room for the labels of the outermost points.
        axes.set(xlabel="requests/s (points show callers)", ylabel="p99 latency")
        fastest = max(load[0] for curve in curves.values() for load in curve.values())
        axes.set_xlim(0, 1.15 * fastest)
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.yaxis.set_major_formatter(EngFormatter(unit="s"))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
