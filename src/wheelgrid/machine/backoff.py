"""Retrying and waiting, in a way that is announced and that an interrupt ends."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from wheelgrid.base.errors import StoppedError
from wheelgrid.machine.waiting import Waiter

T = TypeVar("T")
_TICK_SECONDS = 0.2
_TICKS_BETWEEN_NOTICES = 150


@dataclass(frozen=True)
class Backoff:
    attempts: int = 7
    first_seconds: float = 0.5
    longest_seconds: float = 20
    stop: threading.Event = field(default_factory=threading.Event)

    def delay(self, failures: int) -> float:
        """Returns the seconds to wait. The random part keeps clients that met once from meeting again."""
        return min(self.first_seconds * 2.0**failures, self.longest_seconds) * random.uniform(0.5, 1)

    def sleep(self, seconds: float) -> None:
        """Sleeps, or raises StoppedError as soon as the run is interrupted."""
        Waiter(self.stop).sleep(seconds)

    def retry(
        self,
        action: Callable[[], T],
        retryable: Callable[[BaseException], bool],
        announce: Callable[[BaseException, float], object],
    ) -> T:
        """Calls `action` until it succeeds, or raises its last error. `announce` gets each error and the delay."""
        import tenacity

        def before_sleep(state: tenacity.RetryCallState) -> None:
            self.sleep(0)
            if state.outcome and (error := state.outcome.exception()):
                announce(error, state.upcoming_sleep)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(retryable),
            stop=tenacity.stop_after_attempt(self.attempts),
            wait=lambda state: self.delay(state.attempt_number - 1),
            sleep=self.sleep,
            before_sleep=before_sleep,
            reraise=True,
        )(action)


def in_background(action: Callable[[], T]) -> Future[T]:
    """Starts `action` in a thread that nothing has to wait for, unlike those of a pool."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def watch(action: Callable[[], T], stop: threading.Event, announce: Callable[[float], object]) -> T:
    """Returns the result of a blocking call, and gives `announce` the seconds so far twice a minute.

    An interrupt abandons the call, which must have a timeout of its own.
    """
    future = in_background(action)
    for tick in count(1):
        if wait([future], _TICK_SECONDS).done:
            break
        if stop.is_set():
            raise StoppedError
        if tick % _TICKS_BETWEEN_NOTICES == 0:
            announce(tick * _TICK_SECONDS)
    return future.result()
