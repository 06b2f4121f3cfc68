"""Places an order through psycopg, and asserts on its event. The argument is a database URL."""

import sys

import psycopg
from psycopg.types.json import Jsonb


def place_order(connection: psycopg.Connection) -> None:
    with connection.transaction():
        connection.execute("INSERT INTO orders (id) VALUES (%s)", [42])
        connection.execute(
            "SELECT outbox.emit('Order', %s, 'OrderPlaced', %s, %s)",
            [42, Jsonb({"total": 60000}), Jsonb({"tenant": "a"})],
        )


def test_placing_an_order_emits_its_event(connection: psycopg.Connection) -> None:
    with connection.transaction(force_rollback=True):
        place_order(connection)
        events = connection.execute(
            "SELECT event_type, payload FROM outbox.events"
            " WHERE aggregate_id = '42' ORDER BY created_at, ordinal"
        )
        assert events.fetchall() == [("OrderPlaced", {"total": 60000})]


if __name__ == "__main__":
    with psycopg.connect(sys.argv[1], autocommit=True) as main_connection:
        if sys.argv[2:] == ["test"]:
            test_placing_an_order_emits_its_event(main_connection)
        else:
            place_order(main_connection)
