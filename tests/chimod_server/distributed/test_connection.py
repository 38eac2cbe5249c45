"""TLS, and a scheduler that goes away."""

import threading

import numpy as np
import pytest
from distributed import Security

import clio_ml as cm
from clio_client.errors import ConfigError, UnavailableError
from tests.chimod_server.distributed.local import at_iterations, local_cluster
from tests.chimod_server.modules.scattered import bits
from tests.serving import eventually

ROWS = np.random.default_rng(0).normal(size=(5000, 6)).astype(np.float32)


def test_a_fit_over_tls_and_then_no_workers_and_no_scheduler():
    security = Security.temporary()
    with local_cluster(1, security=security) as client:
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1:")
        with pytest.raises(ConfigError, match="TLS"):
            cm.fit_kmeans(ROWS, cluster=cm.ClusterExchange(address))
        with cm.ClusterExchange(address, security=security) as cluster:
            found = cm.fit_kmeans(ROWS, labels=True, cluster=cluster)
            assert bits(found) == bits(cm.fit_kmeans(ROWS, labels=True))

            def retire():
                client.cluster.scale(0)
                eventually(lambda: not client.nthreads())

            impatient = cm.ClusterExchange(client, timeout=1.5)
            with pytest.raises(UnavailableError, match=r"no workers for 1\.5 s"):
                cm.fit_kmeans(ROWS, cluster=impatient, progress=at_iterations({1: retire}))
            ending = threading.Timer(0.3, client.cluster.close)  # while the fit waits for a worker
            ending.start()
            with pytest.raises(UnavailableError, match=r"scheduler was lost|cannot connect"):
                cm.fit_kmeans(ROWS, cluster=cluster)
            ending.join()
    with pytest.raises(UnavailableError, match=f"cannot connect.*{address}"):
        cm.fit_kmeans(ROWS, cluster=cm.ClusterExchange(address, security=security, timeout=0.3))
