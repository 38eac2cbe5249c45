"""Pictures of a result, as PNG files."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from matplotlib import colormaps
lazy from matplotlib.figure import Figure

from clio_client.contract.blocks import Array
from clio_client.errors import ConfigError, ParamsError
from clio_ml.tables.wording import rounded, without_warnings
from clio_ml.tables.writers.profile import differences
from clio_ml.tables.writers.sample import View

MOST_NUMBERED = 30  # centres
MOST_PROFILED = 12  # columns
MOST_WRITTEN = 8  # clusters, whose means fit in the profile's cells
LEAST_ITERATIONS = 3  # that make a curve


def check(path: Any) -> None:
    """Refuse, before any work, a plot that could not be drawn."""
    if Path(path).suffix.lower() not in (".png", ""):
        raise ParamsError(f"a plot is a PNG file, so it cannot be called {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("plots need matplotlib: pip install matplotlib")


def plot_fit(path: Path, view: View | None, counts: Array, profile: pa.Table, moved: Sequence[int]) -> None:
    """`moved` has the number of rows that moved in each iteration."""
    k = len(counts)
    palette = colormaps["tab10" if k <= 10 else "tab20"]
    colors = palette(np.arange(k) % palette.N)
    wanted = {"profile": len(profile), "sizes": True, "moved": len(moved) >= LEAST_ITERATIONS}
    sides = [name for name, shown in wanted.items() if shown]
    mosaic = [["rows", side] for side in ["profile"] * ("profile" in sides) + sides] if view else [sides]
    with _panels(path, mosaic, (13, 7) if view else (5 * len(sides), 4)) as panels:
        if view:
            size = np.clip(12_000 / len(view.points), 5, 40)
            panels["rows"].scatter(*view.points.T, s=size, c=colors[view.labels], alpha=0.65, linewidths=0)
            if k <= MOST_NUMBERED:
                for label, (center, color) in enumerate(zip(view.centers, colors, strict=True)):
                    ring = {"boxstyle": "circle,pad=0.25", "fc": "white", "ec": color, "lw": 2, "alpha": 0.9}
                    panels["rows"].text(*center, label, ha="center", va="center", size=9, bbox=ring)
            panels["rows"].scatter(*view.centers.T, s=14, c="black", marker="+", linewidths=0.8, zorder=2)
            shown = "" if len(view.points) == counts.sum() else f" ({len(view.points):,} shown)"
            _name(panels["rows"], f"{k:,} clusters of {counts.sum():,} rows{shown}", *view.axes)
        panels["sizes"].bar(np.arange(k), counts, color=colors, width=0.8 if k <= 100 else 1)
        _name(panels["sizes"], "Sizes", "cluster", "rows", whole=True)
        if "profile" in sides:
            _draw_profile(panels["profile"], profile, k)
        if "moved" in sides:
            _draw_curve(panels["moved"], moved)


def _draw_profile(panel: Any, profile: pa.Table, k: int) -> None:
    """The columns that differ most, in the table's order."""
    values = differences(profile, k)
    shown = np.sort(np.argsort(-np.abs(values).max(axis=0), kind="stable")[:MOST_PROFILED])
    limit = np.clip(np.abs(values).max(), 1, 3)
    image = panel.imshow(values[:, shown].T, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    panel.figure.colorbar(image, ax=panel, label="standard deviations from all rows")
    names = [f"{name:.30}" for name in profile["column"].take(shown).to_pylist()]
    panel.set_yticks(range(len(shown)), names, parse_math=False)
    for label in range(k if k <= MOST_WRITTEN else 0):
        for at, row in enumerate(profile.take(label * values.shape[1] + shown).to_pylist()):
            text = (row["category"] or "")[:12] if row["mean"] is None else rounded(row["mean"])
            color = "white" if abs(values[label, shown[at]]) > 0.6 * limit else "black"
            panel.text(label, at, text, ha="center", va="center", size=8, color=color, parse_math=False)
    _name(panel, "What sets each cluster apart", "cluster", "", whole=True)


def _draw_curve(panel: Any, moved: Sequence[int]) -> None:
    panel.plot(range(1, len(moved) + 1), moved, marker="o" if len(moved) <= 40 else "", ms=4)
    panel.set_yscale("symlog", linthresh=1, linscale=0.4)
    panel.set_ylim(-0.3, 2 * max(moved) + 1)
    _name(panel, "Convergence", "iteration", "rows that moved", whole=True)


def plot_sweep(path: Path, scores: Sequence[dict[str, Any]], best: int | None) -> None:
    ks = [score["k"] for score in scores]
    titles = {"objective": "Objective: look for the bend", "silhouette": "Silhouette: higher is better"}
    if "bic" in scores[0]:
        titles["bic"] = "BIC: lower is better"
    with _panels(path, [list(titles)], (5 * len(titles), 4)) as panels:
        for name, title in titles.items():
            panels[name].plot(ks, np.array([score[name] for score in scores], float), marker="o")
            if best is not None:
                panels[name].axvline(best, color="gray", linestyle=":")
            _name(panels[name], title, "k", name, whole=True)


@contextmanager
def _panels(path: Path, mosaic: Any, inches: tuple[float, float]) -> Iterator[dict[Any, Any]]:
    figure = Figure(inches, layout="constrained")
    yield figure.subplot_mosaic(mosaic)
    with without_warnings("Glyph"):  # a column's name in a script that the font lacks
        figure.savefig(path, format="png", dpi=120)


def _name(panel: Any, title: str, across: str, up: str, *, whole: bool = False) -> None:
    panel.set_title(title, loc="left", weight="bold")
    panel.set_xlabel(across, parse_math=False)
    panel.set_ylabel(up, parse_math=False)
    panel.spines[["top", "right"]].set_visible(False)
    if whole:
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
