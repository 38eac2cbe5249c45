"""Writing the centroids in the form that a filter reads."""

from typing import Any

import numpy as np
from numba import types

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import columns_of
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import Buffer, Code, Value, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    HEADER,
    LONGEST,
    NORM,
    PANEL,
    RESIDUAL,
    WORST_RESIDUAL,
    WORST_SHARE,
    CentroidPanels,
    Centroids,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR


@kernel
def write_panels(team: Team, quantizer: Any, centroids: Centroids, every: bool, out: CentroidPanels) -> None:
    """Those with a stale centroid, or `every` one."""
    exact, ids = centroids.exact, centroids.ids
    for first in parallel_for(team, len(ids), PANEL):
        if not (every or _any_of_panel(centroids.stale, first)):
            continue
        for slot in range(first, first + PANEL if out.quantized.words.size else 0):
            if centroids.hidden[slot]:
                out.quantized.scales[NORM, slot] = np.inf
            elif every or centroids.stale[slot]:
                quantize(
                    quantizer,
                    exact[ids[slot]],
                    out.origin,
                    out.quantized,
                    slot,
                    exact[ids[min(slot + 2, len(ids) - 1)]],
                )
        _write_panel(quantizer, centroids, out, first)
    if team.call or not out.quantized.words.size:
        return
    longest = worst = share = 0.0
    for slot in range(len(exact)):
        if not centroids.hidden[slot]:
            length, residual = np.sqrt(out.quantized.scales[NORM, slot]), out.quantized.scales[RESIDUAL, slot]
            longest, worst = max(longest, length), max(worst, residual)
            share = max(share, (residual - 3 * FLOOR) / max(length, FLOOR))
    out.limits[LONGEST], out.limits[WORST_RESIDUAL], out.limits[WORST_SHARE] = longest, worst, share


@vector_code(types.boolean)
def _any_of_panel(code: Code, flags: Buffer, slot: Value) -> Value:
    return ~flags.load(slot, PANEL).equals(0).mask_bits().equals(2**PANEL - 1)


@vector_code()
def _write_panel(code: Code, quantizer: Quantizer, centroids: Any, out: Any, first: Value) -> None:
    panel, shown = out.values[first >> 4], centroids.hidden.load(first, PANEL).equals(0)
    if isinstance(quantizer, Direct):
        vectors = [centroids.exact[centroids.ids.load(first + i).max(0)] for i in range(PANEL)]
    else:
        vectors = [out.quantized.words[first + i].after(HEADER) for i in range(PANEL)]
    for column, live in code.padded_strips(panel.shape[0], 4):
        for i, lanes in enumerate(columns_of([vector.load(column, 4, live) for vector in vectors])):
            lanes = lanes if isinstance(quantizer, Direct) else quantizer.as_in_panels(lanes)
            with code.when(column + i < panel.shape[0]):
                panel[column + i].store(0, shown.where(lanes, np.inf if lanes.is_float else 0))
