"""Pictures of a result, as PNG files."""

import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.errors import ConfigError, ParamsError

SAMPLE_ROWS = 5000
MOST_NUMBERED = 30  # centres


@dataclass(frozen=True)
class View:
    """Some rows and all the centres, in two dimensions."""

    points: Array
    labels: Array
    centers: Array
    axes: Sequence[str]


@dataclass(frozen=True)
class Curve:
    moved: Sequence[int]  # rows, in each iteration; none if the method has no such iterations
    gain: float | None = None  # the share of the objective that refinement then took off


def check(path: Any) -> None:
    """Refuse, before any work, a plot that could not be drawn."""
    if Path(path).suffix.lower() not in (".png", ""):
        raise ParamsError(f"a plot is a PNG file, so it cannot be called {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("plots need matplotlib: pip install matplotlib")


def projected(points: Array, labels: Array, centers: Array) -> View:
    """On the points' first two principal components, found by a few rounds of block power iteration."""
    mean = points.mean(axis=0, dtype=np.float64)
    points, centers = points - mean, centers - mean
    basis = np.random.default_rng(0).normal(size=(points.shape[1], 12))
    for _ in range(6):
        basis = np.linalg.qr(points.T @ (points @ basis))[0]
    _, spreads, turn = np.linalg.svd(points @ basis, full_matrices=False)
    plane = np.zeros((len(basis), 2))
    plane[:, : len(turn)] = basis @ turn[:2].T
    shares = np.append(spreads, 0)[:2] ** 2 / (np.square(points).sum() or 1)
    names = [f"principal component {n} ({share:.0%} of variance)" for n, share in enumerate(shares, 1)]
    return View(points @ plane, labels, centers @ plane, names)


def plot_fit(path: Path, view: View | None, counts: Array, curve: Curve) -> None:
    from matplotlib import colormaps

    k = len(counts)
    palette = colormaps["tab10" if k <= 10 else "tab20"]
    colors = palette(np.arange(k) % palette.N)
    sides = "BC" if curve.moved else "B"
    mosaic, inches = ([["A", "A", side] for side in sides], (11, 6.4)) if view else (sides, (10, 4))
    with _panels(path, mosaic, inches) as panels:
        if view:
            size = np.clip(12_000 / len(view.points), 5, 40)
            panels["A"].scatter(*view.points.T, s=size, c=colors[view.labels], alpha=0.65, linewidths=0)
            if k <= MOST_NUMBERED:
                for label, (center, color) in enumerate(zip(view.centers, colors, strict=True)):
                    ring = {"boxstyle": "circle,pad=0.25", "fc": "white", "ec": color, "lw": 2, "alpha": 0.9}
                    panels["A"].text(*center, label, ha="center", va="center", size=9, bbox=ring)
            panels["A"].scatter(*view.centers.T, s=14, c="black", marker="+", linewidths=0.8, zorder=2)
            shown = "" if len(view.points) == counts.sum() else f" ({len(view.points):,} shown)"
            _name(panels["A"], f"{k:,} clusters of {counts.sum():,} rows{shown}", *view.axes)
        panels["B"].bar(np.arange(k), counts, color=colors, width=0.8 if k <= 100 else 1)
        _name(panels["B"], "Sizes", "cluster", "rows", whole=True)
        if curve.moved:
            _draw_curve(panels["C"], curve)


def _draw_curve(panel: Any, curve: Curve) -> None:
    panel.plot(
        range(1, len(curve.moved) + 1), curve.moved, marker="o" if len(curve.moved) <= 40 else "", ms=4
    )
    panel.set_yscale("symlog", linthresh=1, linscale=0.4)
    panel.set_ylim(-0.3, 2 * max(curve.moved) + 1)
    if curve.gain is not None:
        note = f"refinement then cut\nthe objective by {curve.gain:.1%}"
        panel.text(1, 1, note, ha="right", va="top", size=9, color="dimgray", transform=panel.transAxes)
    _name(panel, "Convergence", "iteration", "rows that moved", whole=True)


def plot_sweep(path: Path, scores: Sequence[dict[str, Any]], best: int | None) -> None:
    ks = [score["k"] for score in scores]
    titles = {"objective": "Objective: look for the bend", "silhouette": "Silhouette: higher is better"}
    with _panels(path, [list(titles)], (10, 4)) as panels:
        for name, title in titles.items():
            panels[name].plot(ks, np.array([score[name] for score in scores], float), marker="o")
            if best is not None:
                panels[name].axvline(best, color="gray", linestyle=":")
            _name(panels[name], title, "k", name, whole=True)


@contextmanager
def _panels(path: Path, mosaic: Any, inches: tuple[float, float]) -> Iterator[dict[Any, Any]]:
    from matplotlib.figure import Figure

    figure = Figure(inches, layout="constrained")
    yield figure.subplot_mosaic(mosaic)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a column's name in a script that the font lacks
        figure.savefig(path, format="png", dpi=120)


def _name(panel: Any, title: str, across: str, up: str, *, whole: bool = False) -> None:
    panel.set_title(title, loc="left", weight="bold")
    panel.set_xlabel(across, parse_math=False)
    panel.set_ylabel(up, parse_math=False)
    panel.spines[["top", "right"]].set_visible(False)
    if whole:
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
