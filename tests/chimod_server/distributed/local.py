"""Real Dask clusters that never look beyond loopback."""

import logging
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from distributed import Client, LocalCluster

from chimod_server.distributed.host import host_of
from clio_client import MAIN_STAGE


@contextmanager
def local_cluster(workers, **options):
    """A client of so many one-thread workers, each in a process of its own."""
    with (
        mock.patch.dict(os.environ),  # Dask sets variables here for its workers to inherit
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def holdings(dask_worker):
    pool = host_of(dask_worker).pool
    return {
        "memory": pool.limit - pool.free,
        "files": len([*Path(dask_worker.local_directory).glob("*/values")]),
        "agents": len(dask_worker.state.actors),
    }


def held(client, what="memory"):
    return [found[what] for found in client.run(holdings).values()]


def at_iterations(actions):
    """A listener that calls each action when Lloyd's loop ends the iteration that is its key."""
    return lambda event: event.stage == MAIN_STAGE and actions.get(event.iteration, lambda: None)()
