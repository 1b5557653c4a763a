"""What an agent and its workers tell the launcher: one JSON object a line, on the agent's standard output."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass
from typing import Any

from manyhead.conf.secrets import redact

Event = dict[str, Any]


@dataclass(frozen=True)
class EventPipe:
    descriptor: int

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the launcher is gone, and the lifeline is about to say so
            os.write(self.descriptor, (redact(json.dumps({"kind": kind, **fields})) + "\n").encode())


class ConsoleRelay(logging.Handler):
    """Sends log messages on to the launcher's console."""

    def __init__(self, events: EventPipe) -> None:
        super().__init__(logging.INFO)
        self.events = events

    def emit(self, record: logging.LogRecord) -> None:
        self.events.send("message", level=record.levelno, text=record.getMessage())


def parse(line: bytes) -> Event:
    """Anything else, such as what a library printed while Python started, is kept for the launcher's log."""
    with contextlib.suppress(ValueError):
        if isinstance(event := json.loads(line), dict) and "kind" in event:
            return event
    return {"kind": "message", "level": logging.DEBUG, "text": line.decode(errors="replace").rstrip()}
