"""What a command prints."""

import json as json_text
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from clio_ml.tables.wording import listed


def reporting(work: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    """A command that does this work and prints its summary."""

    def run(json: bool = False, progress: bool | None = None, **options: Any) -> None:
        summary = work(progress=sys.stderr.isatty() if progress is None else progress, **options)
        print(json_text.dumps(summary) if json else "\n".join(map(printable, _lines(summary))))

    return run


def printable(text: str) -> str:
    """Names come from files and from other users, and must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def aligned(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    cells = [list(rows[0]), *([_shown(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield from summary.get("remarks", ())
    if columns := summary.get("columns"):
        yield f"Columns used{' (standardized)' if summary.get('standardized') else ''}: {listed(columns)}"
    if left_out := summary.get("left_out"):
        yield f"Columns left out: {listed(left_out)}"
    if dropped := summary.get("dropped_rows"):
        yield f"Dropped {_counted(dropped, 'row')} with missing values"
    if filled := summary.get("filled_values"):
        yield f"Filled {_counted(filled, 'missing value')} with the column's mean"
    if "counts" in summary:
        sizes = listed(list(map(str, summary["counts"])))
        yield f"{_counted(summary['rows'], 'row')} in {_counted(summary['k'], 'cluster')}, of sizes {sizes}"
    if "objective" in summary:
        stop = "reached the limit of" if summary["stop_reason"] == "iters" else "converged in"
        stop += f" {_counted(summary['iterations'], 'iteration')}"
        if summary["refined"] and summary["stop_reason"] != "iters":
            stop = "refined and converged"  # it counts only the iterations after refinement
        yield f"Objective {summary['objective']:.6g}; {stop}; seed {summary['seed']}"
    if "medoids" in summary:
        yield f"The medoids are the rows {listed(list(map(str, summary['medoids'])))}, counting from 0"
    if "scores" in summary:
        yield from aligned(summary["scores"])
        if summary["best_k"]:
            basis = f"on {summary['sampled_rows']:,} of {summary['rows']:,} rows, with seed {summary['seed']}"
            yield f"The best silhouette is at k = {summary['best_k']} ({basis})"
    if summary["files"]:
        yield f"Wrote {', '.join(summary['files'].values())}"
