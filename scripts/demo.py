"""Start a private server, fit a sample on it, and show the result."""

import subprocess
import sys
import tempfile

import numpy as np

from clio_client import KMeansClient, KMeansParams


def show(address: str) -> None:
    random = np.random.default_rng(0)
    truth = random.uniform(-20, 20, (5, 4))
    rows = (truth[random.integers(5, size=200_000)] + random.normal(size=(200_000, 4))).astype(np.float32)
    with KMeansClient(address) as client:
        dataset = client.register(rows, name="sample")
        print(f"registered {dataset.rows:,} rows of {dataset.dims} columns in {dataset.pages} pages")
        print("fitting; the first run also compiles the kernels for this machine", flush=True)
        result = client.fit(dataset, KMeansParams(k=5), progress=True, save_as="five groups")
        print(f"{result.iterations} iterations on {result.device}, objective {result.objective:,.1f}")
        for label, (center, count) in enumerate(zip(result.centers, result.counts, strict=True)):
            print(f"  cluster {label}: {count:,} rows around", *(f"{value:7.2f}" for value in center))
        print("the first rows belong to clusters", client.predict("five groups", rows[:8]).labels)


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        flags = [
            "--data-dir",
            f"{folder}/data",
            "--listen",
            f"unix:{folder}/socket",
            "--log-level",
            "warning",
        ]
        command = [sys.executable, "-m", "chimod_server", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                ready = server.stdout.readline() or sys.exit("the server did not start")
                print(ready, end="")
                show(ready.removeprefix("listening on ").strip())
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
