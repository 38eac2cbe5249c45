"""What an operator does to a data directory, beside a running server or with none."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from chimod_server.runtime.tenants import Quota, Tenants
from chimod_server.storage.catalog import Catalog
from chimod_server.storage.database import Database
from chimod_server.storage.directory import Directory
from chimod_server.storage.orders import Orders, Verb
from clio_client.errors import DeadlineError, NotFoundError
lazy from chimod_server.runtime.objects.store import Store

ANSWER_SECONDS = 60.0  # how long a server may take to answer
POLL_SECONDS = 0.01


class Admin:
    def __init__(self, directory: Directory, database: Database) -> None:
        self._directory = directory
        self.tenants, self._catalog, self._orders = Tenants(database), Catalog(database), Orders(database)

    @classmethod
    @contextmanager
    def at(cls, data_dir: Path, create: bool = False) -> Iterator[Self]:
        directory = Directory(data_dir, create)
        with closing(Database(directory)) as database:
            yield cls(directory, database)

    def add_tenant(self, name: str, **quota: Any) -> str:
        """Returns its token. A revoked tenant keeps each quota that is not given."""
        self._directory.upgrade()
        if earlier := self.tenants.find(name):
            self._tenant_changed(name)  # in case the command that revoked or removed it was cut short
            quota = vars(earlier.quota) | quota
        return self.tenants.add(name, Quota(**quota))

    def set_quota(self, name: str, **changes: Any) -> None:
        self._directory.upgrade()
        self.tenants.set_quota(name, **changes)
        self._tenant_changed(name)

    def revoke(self, name: str) -> None:
        self.tenants.revoke(name)
        self._tenant_changed(name)

    def remove(self, name: str) -> int:
        """Returns how many objects went with it."""
        self._directory.upgrade()
        count = self.tenants.remove(name)
        if not self._tenant_changed(name):
            Store(self._directory, self._catalog).drop_all(name)
        return count

    def jobs(self) -> list[dict[str, Any]]:
        """Every fit that has not ended. With no server, those that the next one will resume."""
        if (live := self._ask("jobs")) is not None:
            return sorted(live, key=lambda job: -job["age"])
        cancelled = {order.subject for order in self._orders.unanswered() if order.verb == "cancel"}
        active = {"", *(tenant.name for tenant in self.tenants.list() if not tenant.revoked)}
        return [
            entry.details | {"tenant": entry.tenant, "state": "parked"}
            for entry in self._catalog.open_jobs()
            if entry.id not in cancelled and entry.tenant in active
        ]

    def cancel(self, job_id: str) -> None:
        found = self._ask("cancel", job_id)
        if found is None and (found := any(job["id"] == job_id for job in self.jobs())):
            self._orders.post("cancel", job_id)  # for the next server, before it runs anything
        if not found:
            raise NotFoundError(f"no job {job_id!r:.80} is queued or running")

    def _tenant_changed(self, name: str) -> bool:
        """Returns once the server has acted on it, or False if there is none."""
        return bool(self._ask("tenant", name))

    def _ask(self, verb: Verb, subject: str = "") -> Any:
        """The server's answer, or None if there is no server."""
        if not self._directory.is_served():
            return None
        order, deadline = self._orders.post(verb, subject), time.monotonic() + ANSWER_SECONDS
        try:
            while (answer := self._orders.answer_to(order)) is None and self._directory.is_served():
                if time.monotonic() > deadline:
                    raise DeadlineError(
                        f"the server has not answered in {ANSWER_SECONDS:g} s: it is frozen, or older"
                    )
                time.sleep(POLL_SECONDS)
            return answer
        finally:
            self._orders.withdraw(order)
