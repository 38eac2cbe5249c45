"""Modules by name: ours from `chimod_server.modules`, and other packages' from an entry point."""

import importlib
import logging
import pkgutil
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
lazy from importlib.metadata import entry_points

import chimod_server.modules
from chimod_server.devices.cpu.forks import held_across_forks
from chimod_server.devices.cuda import GpuShare
from chimod_server.module import Module
from clio_client.errors import ClioError, NotFoundError

ENTRY_POINTS = "chimod.modules"

Loader = Callable[[], type[Module[Any]]]

_loading = held_across_forks(threading.RLock())  # a fork waits for a module that is being imported

log = logging.getLogger(__name__)


def _import(package: str) -> type[Module[Any]]:
    module: type[Module[Any]] = importlib.import_module(package).MODULE
    return module


class Modules:
    """Nothing is imported until it is asked for."""

    def __init__(self) -> None:
        self.loaded: dict[str, Module[Any]] = {}

    @cached_property
    def _built_in(self) -> dict[str, Loader]:
        found = pkgutil.iter_modules(chimod_server.modules.__path__)
        names = [each.name for each in found if each.name.startswith("ml_")]  # the rest is what they share
        return {name: partial(_import, f"chimod_server.modules.{name}") for name in names}

    @cached_property
    def _third_party(self) -> dict[str, Loader]:
        return {point.name: point.load for point in entry_points(group=ENTRY_POINTS)}

    def names(self) -> tuple[str, ...]:
        return tuple(sorted(self._built_in | self._third_party))

    def get(self, name: str) -> Module[Any]:
        if name not in self.loaded:
            with _loading:
                if name not in self.loaded:
                    self.loaded[name] = self._create(name)
        return self.loaded[name]

    def _create(self, name: str) -> Module[Any]:
        load = self._built_in.get(name) or self._third_party.get(name)
        if load is None:
            raise NotFoundError(f"there is no module named {name!r:.80}; there are {', '.join(self.names())}")
        try:
            module = load()()
            module.create()
        except Exception as error:
            log.exception("module failed to load", extra={"fields": {"module": name}})
            raise ClioError(f"the module {name!r} failed to load; the log says why") from error
        return module

    def probe(self, device: GpuShare) -> None:
        """Have every module check a card that has just been opened."""
        for name in self.names():
            try:
                module = self.get(name)
            except ClioError:  # one that cannot load will never use the card
                continue
            module.probe(device)

    def close(self) -> None:
        while self.loaded:
            self.loaded.popitem()[1].destroy()
