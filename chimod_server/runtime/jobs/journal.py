"""What is stored about a submitted job: its request, its last checkpoint, and how it ended."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from chimod_server.engine.modules import Modules
from chimod_server.runtime.objects.store import Draft, Store, after
from chimod_server.runtime.scheduling.job import final_state
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.records import Record, read_record
from clio_client.contract.backend import FitRequest, JobInfo, SaveAs
from clio_client.contract.blocks import Array
from clio_client.contract.results import Event, KMeansResult, Stats
from clio_client.errors import ClioError, JobCancelledError, StorageError


def _family[T](base: type[T]) -> Iterator[type[T]]:
    """A stored name only ever selects among classes that are already imported."""
    yield base
    for child in base.__subclasses__():
        yield from _family(child)


class Journal:
    def __init__(self, store: Store, tenant: Tenant, entry: Entry) -> None:
        self._store, self._tenant, self.entry = store, tenant, entry
        self._sizes = {"request": entry.details.get("request_bytes", 0)}

    @classmethod
    def create(
        cls, store: Store, tenant: Tenant, info: JobInfo, request: FitRequest, **details: Any
    ) -> Journal:
        record = Record(
            {"params": vars(request.params), "save_as": request.save_as and vars(request.save_as)}
        )
        details |= {**vars(info), "request_bytes": record.nbytes}
        entry = Entry(info.id, "job", tenant.name, info.id, details, request_id=request.request_id or None)
        store.add(tenant, entry, "request", record)
        return cls(store, tenant, entry)

    @property
    def open(self) -> bool:
        return bool(self.entry.details["state"] == "queued")

    def info(self) -> JobInfo:
        return JobInfo(
            **{key: value for key, value in self.entry.details.items() if key in JobInfo.__annotations__}
        )

    def request(self, modules: Modules) -> FitRequest:
        info, kept = self.info(), self._read("request")
        params = modules.get(info.module).params(**kept["params"])
        save_as = kept["save_as"] and SaveAs(**kept["save_as"])
        return FitRequest(info.dataset, params, info.labels, save_as, self.entry.request_id or "")

    def save_checkpoint(self, arrays: Mapping[str, Array], events: Sequence[Event], logged: int) -> None:
        self._write("checkpoint", arrays, events, logged)

    def checkpoint(self) -> tuple[Mapping[str, Array], list[Event], int]:
        try:
            return self._read_with_log("checkpoint")
        except StorageError:  # there is none, or it is damaged: starting again gives the same answer
            return {}, [], 0

    def close(
        self,
        result: KMeansResult | None,
        error: BaseException | None,
        log: tuple[list[Event], int],
        days: float,
    ) -> None:
        details = self.entry.details | {
            "state": final_state(error),
            "iteration": log[0][-1].iteration if log[0] else 0,
        }
        self._sizes.pop("checkpoint", None)
        if result is not None:
            details["result"] = type(result).__name__
            self._write("outcome", vars(result) | {"stats": vars(result.stats)}, *log)
        else:
            details["error"] = getattr(error, "reason", JobCancelledError.reason), str(error)
            with suppress(ClioError):  # the end must be recorded even if there is no room for the events
                self._write("outcome", {}, *log)
        self._store.directory.path(self.entry.id, "checkpoint").unlink(missing_ok=True)
        self._store.catalog.update(self.entry.id, self._store.durable, details=details, expires=after(days))

    def outcome(self, modules: Modules) -> tuple[KMeansResult | None, ClioError | None, list[Event], int]:
        details = self.entry.details
        if "error" in details:
            reason, message = details["error"]
            error = next((kind for kind in _family(ClioError) if kind.reason == reason), ClioError)(message)
            with suppress(StorageError):
                return None, error, *self._read_with_log("outcome")[1:]
            return None, error, [], 0
        modules.get(details["module"])  # which imports its class of result
        fields, events, logged = self._read_with_log("outcome")
        kind = next(kind for kind in _family(KMeansResult) if kind.__name__ == details["result"])
        fields |= {"stats": Stats(**fields["stats"]), "module": details["module"]}
        return kind(**fields), None, events, logged

    def _write(self, part: str, value: Mapping[str, Any], events: Sequence[Event], logged: int) -> None:
        record = Record(
            {"value": value, "events": [list(vars(event).values()) for event in events], "logged": logged}
        )
        draft = Draft(self._store, self._tenant, self.entry.id)
        try:
            draft.charge(record.nbytes)
            record.write(draft.path(part), f"the {part} of job {draft.id}", self._store.durable)
            self._sizes[part] = record.nbytes
            self._store.catalog.update(draft.id, synced=False, nbytes=sum(self._sizes.values()))
        finally:
            draft.settle()

    def _read(self, part: str) -> dict[str, Any]:
        path = self._store.directory.path(self.entry.id, part)
        return read_record(path, f"the {part} of job {self.entry.id}")

    def _read_with_log(self, part: str) -> tuple[dict[str, Any], list[Event], int]:
        kept = self._read(part)
        return kept["value"], [Event(*event) for event in kept["events"]], kept["logged"]
