"""A caller's array on a card: read where it lies, and answered with arrays of its own kind."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
lazy import cupy

from chimod_server.passes.resources import Resources
from clio_client.contract.blocks import Array, compute_dtype
from clio_client.contract.inputs import check_weights
from clio_client.contract.results import KMeansResult, Prediction
lazy from chimod_server.devices.cuda.answers import CardAnswer
lazy from chimod_server.devices.cuda.tensors import Tensor
lazy from chimod_server.passes.card_source import CardSource

CUDA = 2  # in DLPack's numbering of devices
PER_ROW = ("labels", "distances", "memberships", "log_densities")


def _is_on_card(data: Any) -> bool:
    return hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] == CUDA


def card_source(
    data: Any, weights: Any, resources: Resources, at_least: np.dtype[Any] | None = None
) -> CardSource | None:
    """None unless the rows are on the card that is in use, in a type that its kernels read.

    The rows compute in a type that is `at_least` as wide as this one.
    """
    tenant = resources.device
    if not _is_on_card(data) or data.__dlpack_device__()[1] != 0:
        return None
    if tenant is None or (card := tenant.card_for()) is None:
        return None
    with card.turn():
        tensor = Tensor.from_dlpack(data.detach() if hasattr(data, "detach") else data, card.compute)
    if tensor is None:
        return None
    dtype = np.promote_types(compute_dtype(tensor.first.dtype), at_least or np.float32)
    weights = None if weights is None else check_weights(weights, len(tensor.first))
    return CardSource(card, tenant, tensor, weights, dtype)


def answered_in_kind[R: (KMeansResult, Prediction)](answer: R, data: Any) -> R:
    if not _is_on_card(data):
        return answer
    arrays = {name: getattr(answer, name, None) for name in PER_ROW}
    moved: dict[str, Any] = {name: _like(data, each) for name, each in arrays.items() if each is not None}
    return replace(answer, **moved)


def _like(data: Any, values: Array | CardAnswer) -> Any:
    if hasattr(data, "detach"):
        library, placement = sys.modules["torch"], {"device": data.device}
    else:
        library, placement = data.__array_namespace__() if hasattr(data, "__array_namespace__") else cupy, {}
    if isinstance(values, np.ndarray):
        return library.asarray(values, **placement)
    return library.from_dlpack(values.owner)
