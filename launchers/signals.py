"""The first Ctrl-C or SIGTERM asks the run to save and stop. The second ends it at once."""

import signal
import time
from types import FrameType
from typing import Any

ECHO_SECONDS = 0.05  # `timeout` and `make` pass one signal on twice


class Stopped(BaseException):
    """Ends the command with exit code 128 + N."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def raise_on_signals() -> None:
    """For the time when nothing is running that could be saved."""

    def handle(number: int, _: FrameType | None) -> None:
        raise Stopped(number)

    for number in stop_signals():
        signal.signal(number, handle)


class StopRequests:
    """Inside `with`, signals are only noted."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.insistent = False
        self._since = 0.0
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopRequests":
        self._handlers = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.first is None:
            self.first, self._since = number, time.monotonic()
        elif number != signal.SIGHUP and time.monotonic() - self._since > ECHO_SECONDS:
            self.insistent = True
