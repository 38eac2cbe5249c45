"""Writing the centroids in the form that a filter reads."""

import math
from typing import Any

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.lanes import columns_of
from chimod_server.devices.cpu.team import Team, parallel_for
from chimod_server.devices.cpu.vector import F32, Buffer, Code, Value, Variable, vector_code
from chimod_server.modules.ml_kmeans.kernels.dense.quantize import quantize_for
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Direct, Quantizer
from chimod_server.modules.ml_kmeans.kernels.dense.records import (
    HEADER,
    LIMITS,
    LONGEST,
    NORM,
    PANEL,
    RESIDUAL,
    TAIL,
    WORST_RESIDUAL,
    WORST_SHARE,
    WORST_TAIL,
    CentroidPanels,
    Centroids,
)
from chimod_server.modules.ml_kmeans.kernels.error import FLOOR


@kernel
def write_panels(team: Team, quantizer: Any, centroids: Centroids, every: bool, out: CentroidPanels) -> None:
    """Those with a stale centroid, or `every` one."""
    for first in parallel_for(team, len(centroids.ids), PANEL):
        _follow_panel(quantizer, centroids, every, out, first)
    if not team.call:
        _write_limits(quantizer, centroids.hidden, out)


@vector_code()
def _follow_panel(
    code: Code, quantizer: Quantizer, centroids: Any, every: Value, out: Any, first: Value
) -> None:
    exact, ids = centroids.exact, centroids.ids
    stale = (~centroids.stale.load(first, PANEL).equals(0) | every).mask_bits()
    with code.when(~stale.equals(0)):
        if not isinstance(quantizer, Direct):
            with code.set_bits(stale) as place:
                slot = first + place
                with code.either(centroids.hidden.load(slot).equals(0)) as (shown, hidden):
                    with shown:
                        ahead = exact[ids.load((slot + 2).min(ids.shape[0] - 1))]
                        quantize_for(quantizer, [exact[ids.load(slot)]], out, out.quantized, [slot], [ahead])
                    with hidden:
                        out.quantized.scales[NORM].store(slot, code.constant(F32, math.inf))
        _write_panel(code, quantizer, centroids, out, first)


@vector_code()
def _write_limits(code: Code, quantizer: Quantizer, hidden: Buffer, out: Any) -> None:
    if isinstance(quantizer, Direct):
        return
    limits = [Variable(code.constant(F32, 0, PANEL)) for _ in range(LIMITS)]
    with code.loop(0, hidden.shape[0], PANEL) as first:
        norm, residual, tail = (
            out.quantized.scales[fact].load(first, PANEL) for fact in (NORM, RESIDUAL, TAIL)
        )
        length, shown = norm.call("sqrt"), hidden.load(first, PANEL).equals(0)
        share = (residual - 3 * FLOOR) / length.max(FLOOR)
        for item, value in (
            (LONGEST, length),
            (WORST_RESIDUAL, residual),
            (WORST_SHARE, share),
            (WORST_TAIL, tail),
        ):
            limits[item].value = shown.where(value, 0).max(limits[item].value)
    for item, limit in enumerate(limits):
        out.limits.store(item, limit.value.folded(Value.max))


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
                panel[column + i].store(0, shown.where(lanes, math.inf if lanes.is_float else 0))
