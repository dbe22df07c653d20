"""The benchmarks' charts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

SCOPEGUARD_COLOR = "#0b6bcb"
PEER_COLOR = "#9aa4af"
GROUP_WIDTH = 0.8

Point = tuple[float, float]


@contextmanager
def _create_chart(path: Path, title: str, height: float) -> Iterator[Axes]:
    """Yield the axes of a figure that is `height` inches high, then save the figure to `path`."""
    figure = Figure((8.5, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    yield axes
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def draw_bars(path: Path, rates: Mapping[str, float], title: str) -> None:
    """Save a chart called `title` to `path`, with one horizontal bar for each method in `rates`."""
    methods = sorted(rates, key=rates.__getitem__, reverse=True)
    colors = [SCOPEGUARD_COLOR if "ScopeGuard" in method else PEER_COLOR for method in methods]
    with _create_chart(path, title, height=1 + 0.4 * len(methods)) as axes:
        bars = axes.barh(methods, [rates[method] for method in methods], color=colors)
        axes.bar_label(bars, fmt="{:.1%}", padding=3)
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def draw_grouped_bars(path: Path, rates: Mapping[str, Mapping[str, float]], title: str) -> None:
    """Save a chart called `title` to `path`. `rates` is keyed by group, then by series."""
    series_names = list(next(iter(rates.values())))
    bar_width = GROUP_WIDTH / len(series_names)
    with _create_chart(path, title, height=5) as axes:
        for series_index, series_name in enumerate(series_names):
            offset = (series_index + 0.5) * bar_width - GROUP_WIDTH / 2
            positions = [group_index + offset for group_index in range(len(rates))]
            axes.bar(positions, [group[series_name] for group in rates.values()], bar_width, label=series_name)
        axes.set_xticks(range(len(rates)), list(rates), rotation=40, ha="right")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def draw_curves(
    path: Path,
    curves: Mapping[str, Sequence[Point]],
    title: str,
    *,
    x_label: str,
    y_label: str,
    x_is_rate: bool = True,
    markers: Mapping[str, Point] | None = None,
) -> None:
    """Save a line chart.

    Args:
        path: The image file to write.
        curves: The points of each line, by name.
        title: The chart's title.
        x_label: The label of the x axis.
        y_label: The label of the y axis, which shows percentages.
        x_is_rate: Show percentages on the x axis too.
        markers: The one point to mark on each line. Default: mark all points.
    """
    with _create_chart(path, title, height=5) as axes:
        for index, (name, points) in enumerate(curves.items()):
            color = colormaps["tab20"]((2 * index + index // 10) % 20)  # the dark shades first
            marked_points = [markers[name]] if markers else points
            axes.plot(*zip(*points, strict=True), color=color)
            axes.plot(*zip(*marked_points, strict=True), "o", label=name, color=color, clip_on=False)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if x_is_rate:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
