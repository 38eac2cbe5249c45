"""What a command prints."""

import json as json_text
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from clio_ml.tables.wording import counted, listed, rounded

MOST_CLUSTERS = 20  # that are described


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


def _trait(trait: Mapping[str, Any]) -> str:
    if "category" in trait:
        shares = f"{trait['share']:.0%}, overall {trait['overall_share']:.0%}"
        return f"{trait['column']} = {trait['category']:.40} ({shares})"
    mean, overall = rounded(trait["mean"]), rounded(trait["overall_mean"])
    return f"{'high' if trait['difference'] > 0 else 'low'} {trait['column']} ({mean}, overall {overall})"


def _clusters(summary: dict[str, Any]) -> Iterator[str]:
    if not any(cluster["traits"] for cluster in summary["clusters"]):
        return
    for cluster in summary["clusters"][:MOST_CLUSTERS]:
        size = (
            f"{counted(cluster['cluster_count'], 'row')} ({cluster['cluster_count'] / summary['rows']:.0%})"
        )
        traits = "; ".join(map(_trait, cluster["traits"])) or "no column stands out"
        yield f"  Cluster {cluster['cluster_index']}, {size}: {traits}"
    if summary["k"] > MOST_CLUSTERS:
        yield f"  The profile has the other {summary['k'] - MOST_CLUSTERS:,}"


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield from summary.get("remarks", ())
    if columns := summary.get("columns"):
        kinds = dict.fromkeys(summary["log"], " (log)") | dict.fromkeys(summary["categorical"], " (one-hot)")
        names = listed([name + kinds.get(name, "") for name in columns])
        yield f"Columns used{' (standardized)' if summary.get('standardized') else ''}: {names}"
    if weight := summary.get("weight_column"):
        yield f"Column of weights: {weight}"
    if appended := summary.get("appended"):
        yield f"Columns appended: {listed(appended)}"
    if left_out := summary.get("left_out"):
        yield f"Columns left out: {listed(left_out)}"
    if dropped := summary.get("dropped_rows"):
        yield f"Dropped {counted(dropped, 'row')} with missing values, which have no cluster"
    if totals := summary.get("total_rows"):
        yield f"Dropped {counted(totals, 'row')} of totals, which have no cluster"
    if filled := summary.get("filled_values"):
        yield f"Filled {counted(filled, 'missing value')} with the column's mean"
    if "added_rows" in summary:
        yield f"Added {counted(summary['added_rows'], 'row')} to the model"
    if "counts" in summary:
        sizes = listed(list(map(str, summary["counts"])))
        yield f"{counted(summary['rows'], 'row')} in {counted(summary['k'], 'cluster')}, of sizes {sizes}"
    if "clusters" in summary:
        yield from _clusters(summary)
    if "objective" in summary:
        stop = "reached the limit of" if summary["stop_reason"] == "iters" else "converged in"
        stop += f" {counted(summary['iterations'], 'iteration')}"
        if summary["refined"] and summary["stop_reason"] != "iters":
            stop = "refined and converged"  # it counts only the iterations after refinement
        yield f"Objective {summary['objective']:.6g}; {stop}; seed {summary['seed']}"
    if "bic" in summary:
        yield "Log-likelihood {log_likelihood:.6g}; BIC {bic:.6g}; AIC {aic:.6g}".format_map(summary)
    if "medoids" in summary:
        yield f"The medoids are the rows {listed(list(map(str, summary['medoids'])))}, counting from 0"
    if "silhouette" in summary:
        yield "{rows:,} rows in {k:,} clusters".format_map(summary)
        yield "Silhouette {silhouette:.4f}, of {sampled_rows:,} rows (higher is better)".format_map(summary)
        yield f"Calinski-Harabasz {summary['calinski_harabasz']:.6g} (higher is better)"
        yield f"Davies-Bouldin {summary['davies_bouldin']:.4f} (lower is better)"
    if "scores" in summary:
        yield from aligned(summary["scores"])
        if summary["best_k"]:
            basis = "with seed {seed}"
            if summary["criterion"] == "silhouette":
                basis = "of {sampled_rows:,} of {rows:,} rows, with seed {seed}"
            yield ("The best {criterion} is at k = {best_k} (" + basis + ")").format_map(summary)
    if summary["files"]:
        yield f"Wrote {', '.join(summary['files'].values())}"
