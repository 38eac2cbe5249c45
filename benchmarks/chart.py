"""Draw docs/speed.png from the table of the nine workloads in docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "### The nine fixed workloads"
COLUMNS = {"in process": 4, "over gRPC": 5, "over gRPC, a tenth of the pages cached": 6}
COLOURS = "#1f5fa8", "#6ba3d6", "#c4d9ee"


def main() -> None:
    section = (DOCS / "benchmarks.md").read_text().split(HEADING)[1].split("\n#")[0]
    lines = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for offset, ((name, column), colour) in enumerate(zip(COLUMNS.items(), COLOURS, strict=True)):
        places = [number + 0.27 * (offset - 1) for number in range(len(lines))]
        axes.barh(places, [float(line[column]) for line in lines], 0.27, label=name, color=colour)
    axes.set_yticks(range(len(lines)), [f"{line[0]}, k={line[1].split(', ')[-2]}" for line in lines])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times as fast as the fastest peer, which has all its rows in RAM")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
