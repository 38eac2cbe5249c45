"""Keeping one tenant's flood of calls from holding up the others'.

gRPC hands over new calls in the order they came, whoever sent them, and nothing shows how many it holds. So
every so often a tenant's calls stand still until no more of them arrive. Its backlog then waits here, and
gRPC's queue stays short for everyone else.
"""

import asyncio

CROWD = 24  # calls in line that show a backlog
CROWDED_RUN, CALM_RUN = 12, 128  # calls between two pauses, after one that found a crowd and one that did not
PAUSE_SECONDS = 1e-3


class Line:
    """One tenant's new calls. Only the event loop touches it."""

    def __init__(self) -> None:
        self._front = asyncio.Lock()
        self._waiting = 0
        self._until_pause = CALM_RUN

    async def pass_through(self) -> None:
        self._waiting += 1
        try:
            async with self._front:
                self._until_pause -= 1
                if self._until_pause <= 0:
                    await self._pause()
        finally:
            self._waiting -= 1

    async def _pause(self) -> None:
        """It ends, since a tenant may have only so many calls in progress."""
        before = 0
        while self._waiting > before:
            before = self._waiting
            await asyncio.sleep(PAUSE_SECONDS)
        self._until_pause = CROWDED_RUN if self._waiting > CROWD else CALM_RUN
