"""Small results that the host reads together."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from chimod_server.devices.cuda.arena import Workspace
from chimod_server.devices.cuda.arrays import DeviceArray
from chimod_server.devices.cuda.transfers import Stream
from clio_client.contract.blocks import Array


class Bundle:
    """Arrays of 64-bit words side by side on the card, so that one call clears or fetches them all."""

    def __init__(self, space: Workspace, stream: Stream, lengths: Mapping[str, int]) -> None:
        ends = list(accumulate(lengths.values()))
        self._spans = dict(zip(lengths, map(slice, [0, *ends[:-1]], ends, strict=True), strict=True))
        self._stream, self._words = stream, space.array(np.int64, ends[-1])

    def __getitem__(self, name: str) -> DeviceArray:
        return self._words[self._spans[name]]

    def clear(self) -> None:
        self._stream.fill(self._words)

    def fetch(self) -> dict[str, Array]:
        """Waits for the work so far."""
        words = self._stream.download(self._words)
        return {name: words[span] for name, span in self._spans.items()}
