"""How an operator's command reaches the server of a data directory: by a table that the server watches.

Whoever may write to the directory may give orders, and nothing has to listen for them.
"""

import json
from typing import Any, Literal, NamedTuple

from chimod_server.storage.database import Database

# Describe every job; cancel one job; act on a change to a tenant.
type Verb = Literal["jobs", "cancel", "tenant"]


class Order(NamedTuple):
    id: int
    verb: Verb
    subject: str


class Orders:
    def __init__(self, database: Database) -> None:
        self._database = database

    def post(self, verb: Verb, subject: str = "") -> int:
        with self._database.write() as change:
            insert = "INSERT INTO orders (verb, subject) VALUES (?, ?) RETURNING id"
            return int(change.execute(insert, (verb, subject)).fetchall()[0][0])

    def unanswered(self) -> list[Order]:
        rows = self._database.read("SELECT id, verb, subject FROM orders WHERE answer IS NULL")
        return [Order(*row) for row in rows]

    def answer(self, order_id: int, answer: Any) -> None:
        with self._database.write(synced=False) as change:
            change.execute("UPDATE orders SET answer = ? WHERE id = ?", (json.dumps(answer), order_id))

    def answer_to(self, order_id: int) -> Any:
        """None until there is one."""
        found = self._database.read("SELECT answer FROM orders WHERE id = ? AND answer IS NOT NULL", order_id)
        return json.loads(found[0][0]) if found else None

    def withdraw(self, order_id: int) -> None:
        with self._database.write(synced=False) as change:
            change.execute("DELETE FROM orders WHERE id = ?", (order_id,))
