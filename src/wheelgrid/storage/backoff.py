"""Retrying, more slowly each time."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.storage.buckets.base import TransientError

T = TypeVar("T")


@dataclass(frozen=True)
class Backoff:
    attempts: int = 7
    first_seconds: float = 0.5
    longest_seconds: float = 20
    sleep: Callable[[float], None] = time.sleep

    def pause(self, failures: int) -> None:
        # The random part keeps publishers that met once from meeting again.
        self.sleep(min(self.first_seconds * 2**failures, self.longest_seconds) * random.uniform(0.5, 1))

    def retry(self, purpose: str, action: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return action()
            except TransientError as error:
                if failures + 1 >= self.attempts:
                    raise InfrastructureError(
                        f"Could not {purpose} in {self.attempts} tries: {error}.",
                        "Check the endpoint and the network, then run it again; finished work is kept.",
                    ) from None
            self.pause(failures)
            failures += 1


PATIENT = Backoff()
