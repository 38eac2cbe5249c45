"""What is stored about a submitted job: its request, its last checkpoint, and how it ended."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from chimod_server.engine.modules import Modules
from chimod_server.runtime.objects.store import Store, after
from chimod_server.runtime.scheduling.events import EventLog
from chimod_server.runtime.scheduling.job import final_state
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from chimod_server.storage.records import Record, read_record
from clio_client.contract.backend import FitRequest, JobInfo, SaveAs
from clio_client.contract.blocks import Array
from clio_client.contract.classes import error_class, result_class
from clio_client.contract.results import KMeansResult, Stats
from clio_client.errors import ClioError, JobCancelledError, StorageError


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

    def save_checkpoint(self, arrays: Mapping[str, Array], log: EventLog, events: int) -> None:
        """`events` is how many the log had at the checkpoint."""
        self._write("checkpoint", {"value": arrays, **log.stored(events)})

    def checkpoint(self) -> tuple[Mapping[str, Array], EventLog]:
        try:
            kept = self._read("checkpoint")
        except StorageError:  # there is none, or it is damaged: starting again gives the same answer
            return {}, EventLog()
        return kept["value"], EventLog.from_stored(kept)

    def events(self) -> EventLog:
        try:
            kept = self._read("checkpoint" if self.open else "outcome", only=("events", "logged"))
        except StorageError:
            if self.entry.details["state"] == "done":
                raise
            return EventLog()
        return EventLog.from_stored(kept)

    def close(
        self, result: KMeansResult | None, error: BaseException | None, log: EventLog, days: float
    ) -> None:
        details = self.entry.details | {"state": final_state(error), "iteration": log.last.iteration}
        self._sizes.pop("checkpoint", None)
        if result is not None:
            details["result"] = type(result).__name__
            value = {each.name: getattr(result, each.name) for each in fields(result)}
            self._write("outcome", {"value": value | {"stats": vars(result.stats)}, **log.stored(log.count)})
        else:
            details["error"] = getattr(error, "reason", JobCancelledError.reason), str(error)
            with suppress(ClioError):  # the end must be recorded even if there is no room for the events
                self._write("outcome", log.stored(log.count))
        self._store.directory.path(self.entry.id, "checkpoint").unlink(missing_ok=True)
        self._store.catalog.update(self.entry.id, self._store.durable, details=details, expires=after(days))
        self.entry = self.entry._replace(details=details)

    def error(self) -> ClioError | None:
        if "error" not in self.entry.details:
            return None
        reason, message = self.entry.details["error"]
        return (error_class(reason) or ClioError)(message)

    def result(self, modules: Modules) -> KMeansResult:
        """Of a job that has ended. Each call reads it again."""
        if error := self.error():
            raise error
        details = self.entry.details
        modules.get(details["module"])  # which imports its class of result
        kind = result_class(details["result"])
        assert kind
        value = self._read("outcome", only=("value",))["value"]
        return kind(**value | {"stats": Stats(**value["stats"]), "module": details["module"]})

    def _write(self, part: str, content: Mapping[str, Any]) -> None:
        record = Record(content)
        with self._store.writing(self._tenant, self.entry.id, part, record, self._what(part)):
            self._sizes[part] = record.nbytes
            self._store.catalog.update(self.entry.id, synced=False, nbytes=sum(self._sizes.values()))

    def _read(self, part: str, only: Collection[str] | None = None) -> dict[str, Any]:
        return read_record(self._store.directory.path(self.entry.id, part), self._what(part), only)

    def _what(self, part: str) -> str:
        return f"the {part} of job {self.entry.id}"
