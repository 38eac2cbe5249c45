"""Whether there is a GPU to use. Nothing is imported, opened or compiled until that is worth its time."""

import ctypes
import logging
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

from clio_client.errors import ClioError, DeviceError, ParamsError
lazy from chimod_server.devices.cuda.card import Card

log = logging.getLogger(__name__)

CHOICES = ("auto", "cpu", "cuda")
LEAST_MEMORY = 1 << 20
# Under "auto", the multiply-adds in a job that pay for allocations and copies, and for opening the card.
WORTH_USING, WORTH_OPENING = 5e9, 5e11
LINK_SPEED = 2e10  # bytes a second, from pageable memory through pinned buffers
CORE_SPEED = 1e11  # multiply-adds a second in the CPU's filters, and
CORE_READING = 1e10  # bytes a second, for one core


class Demand(NamedTuple):
    """What a job would ask of the card."""

    work: float  # multiply-adds in a pass
    arrays: int = 0  # bytes that it must hold there
    rows: int = 0  # bytes that must cross the link
    passes: float = 1  # over those rows
    threads: int = 1  # that would do the work otherwise

    def link_loses(self, room: float) -> bool:
        """Whether the CPU would be done sooner than the rows had arrived."""
        sent = self.rows + (self.passes - 1) * max(0, self.rows - room)
        on_cpu = self.passes * (self.work / CORE_SPEED + self.rows / CORE_READING) / self.threads
        return sent / LINK_SPEED > on_cpu


ANY_WORK = Demand(math.inf)
type Usable = Callable[[Demand, float], Card | None]  # given a demand and a quota


class Gpu:
    def __init__(
        self,
        choice: str = "auto",
        memory: int | None = None,
        probes: Sequence[Callable[[GpuShare], None]] = (),
        on_fault: Callable[[str], None] | None = None,
    ) -> None:
        """Each probe raises a DeviceError unless the card gives it known answers."""
        if choice not in CHOICES:
            raise ParamsError(f"device must be one of {', '.join(CHOICES)}, not {choice!r:.80}")
        if memory is not None and memory < LEAST_MEMORY:
            raise ParamsError(f"device_memory must be at least {LEAST_MEMORY >> 20}MiB, not {memory} bytes")
        self.fault: str | None = None
        self._choice, self._memory, self._probes, self._on_fault = choice, memory, probes, on_fault
        self._card: Card | None = None
        self._refusal = "the CPU was chosen" if choice == "cpu" else ""
        self._opener = 0  # the process that opened the card, or began to
        self._lock = threading.Lock()

    def start(self) -> None:
        """Open and probe the card now. Under "auto", one that cannot be used is only logged."""
        self._usable(ANY_WORK)

    def share(self, tenant: str = "", quota: float | None = None, weight: float = 1.0) -> GpuShare:
        return GpuShare(self._usable, tenant, math.inf if quota is None else quota, weight)

    @property
    def names(self) -> tuple[str, ...]:
        return ("cpu", "cuda") if self._open_card() else ("cpu",)

    def memory(self) -> dict[str, int]:
        card = self._open_card()
        if card is None:
            return {}
        shares = list(card.arena.pool.shares.values())
        used, paged = sum(share.used for share in shares), sum(share.paged for share in shares)
        idle = card.arena.idle_bytes
        return {"device_limit": card.limit, "device_used": used, "device_pages": paged, "device_idle": idle}

    def used_by(self, tenant: str) -> int:
        card = self._open_card()
        share = card and card.arena.pool.shares.get(tenant)
        return share.used if share else 0

    def drop(self, dataset: Hashable) -> None:
        """Free a dataset's pages. Waits for the turn that is running, so hold no lock that a job needs."""
        if card := self._open_card():
            with card.lock:
                card.arena.drop(dataset)
                card.arena.drop_unwanted()
                card.arena.trim(0)

    def close(self) -> None:
        if card := self._open_card():
            card.close()
        self._card, self._refusal = None, "the runtime is closed"

    def _open_card(self) -> Card | None:
        return self._card if self._opener == os.getpid() else None

    def _usable(self, demand: Demand, quota: float = math.inf) -> Card | None:
        optional = self._choice != "cuda"
        if optional and demand.work * demand.passes < (WORTH_USING if self._card else WORTH_OPENING):
            return None
        if self._opener not in (0, os.getpid()):
            refusal = "CUDA does not survive a fork; start the process with 'spawn'"
        else:
            with self._lock:
                if not (self._card or self._refusal):
                    self._open()
            refusal = self._refusal
        if refusal and not optional:
            raise DeviceError(f"cannot use the GPU: {refusal}")
        if refusal or self._card is None:
            return None
        room = min(self._card.limit, quota)
        return None if optional and (demand.arrays > room / 2 or demand.link_loses(room)) else self._card

    def _open(self) -> None:
        self._opener = os.getpid()
        if self._choice == "auto" and not _installed():
            self._refusal = "CuPy or NVIDIA's driver is not installed"
            log.info("using the CPU: %s", self._refusal)
            return
        try:
            card = self._probed_card()
        except Exception as error:  # whatever is wrong with this machine's CUDA, the CPU still works
            self._refusal = str(error) if isinstance(error, ClioError) else repr(error)
            if self._choice == "auto":
                log.warning("using the CPU: %s", self._refusal)
        else:
            self._card = card

    def _probed_card(self) -> Card:
        with ExitStack() as on_failure:
            card = on_failure.enter_context(closing(Card(self._memory, self._faulted)))
            for probe in self._probes:
                probe(GpuShare(lambda *_: card))
            on_failure.pop_all()
        return card

    def _faulted(self, reason: str) -> None:
        if self._card is None:  # during the probe, which will say so
            return
        self.fault = self._refusal = reason
        if self._on_fault:
            self._on_fault(reason)


@dataclass(frozen=True)
class GpuShare:
    """One tenant's way to the card."""

    usable: Usable
    tenant: str = ""
    quota: float = math.inf
    weight: float = 1.0

    def card_for(self, demand: Demand = ANY_WORK) -> Card | None:
        """The card, unless the CPU should do this job."""
        return self.usable(demand, self.quota)


def _installed() -> bool:
    """Far quicker than importing CuPy to ask it."""
    if find_spec("cupy") is None:
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
