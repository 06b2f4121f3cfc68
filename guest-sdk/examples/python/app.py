"""Sends orders over a limit to a topic of their own. Config: {"over": 50000}"""

import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.transformer import Change_Keep, Event, Header, Output
from wit_world.imports import host


class Transformer(exports.Transformer):
    # On the class, since each call gets a new object.
    limit: float = 0

    def configure(self, config: str) -> None:
        Transformer.limit = json.loads(config).get("over", 50000)

    def transform(self, event: Event) -> list[Output]:
        total = json.loads(event.value or "{}").get("total", 0)
        if total < 0:
            # Err rejects the event. Any other exception is a crash.
            raise Err("the total is negative")
        large = total > self.limit
        if large:
            host.log(host.Level.INFO, f"order {event.aggregate_id} is large")
        return [
            Output(
                topic=f"{event.topic}.large" if large else None,
                partition=None,
                key=Change_Keep(),
                value=Change_Keep(),
                remove_headers=[],
                add_headers=[Header("language", b"python")],
            )
        ]
