"""From exact sums to correctly rounded means. This runs on the host, unless a card has done it already."""

import numpy as np

from chimod_server.devices.cpu.team import team_for
from chimod_server.modules.ml_kmeans.kernels.assigner import ClusterSums
from chimod_server.numerics.limbs import limbs_for
from chimod_server.numerics.quotients import quotients
from chimod_server.passes.source import RowsInfo
from clio_client.contract.blocks import Array

LIMB_SECONDS = 3e-10


def means(totals: ClusterSums, old: Array, info: RowsInfo) -> Array:
    """New centroids. A cluster that has not changed, or that weighs nothing, keeps its old one."""
    limbs, mass_limbs = limbs_for(info)
    divisors = (totals.counts * totals.changed).astype(np.float64)
    if totals.mass is not None:
        divisors = quotients(totals.mass, mass_limbs, np.sign(divisors), np.zeros((len(old), 1)))[:, 0]
    if totals.means is not None:
        new = totals.means.copy()
        new[divisors == 0] = old[divisors == 0]
        return new
    team = team_for(totals.sums.size * LIMB_SECONDS, totals.threads)
    return quotients(totals.sums, limbs, divisors, old.copy(), team)
