"""Connecting to a Dask scheduler, and leaving it without delay if it does not answer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client

from crl_core.errors import InputError

CONNECT_SECONDS = 15
CLOSE_SECONDS = 5


class _Client(Client):
    """Unless it counts as closed, a client that failed tries for 30 s to close when it is collected."""

    def start(self, **options: Any) -> None:
        try:
            # Dask's own limit does not cover something that takes the call and then says nothing.
            super().start(callback_timeout=CONNECT_SECONDS, **options)
        except BaseException:
            self.status = "closed"
            raise

    def leave(self) -> None:
        with suppress(OSError):
            self.close(timeout=CLOSE_SECONDS)
        self.status = "closed"


@contextmanager
def connected(target: Any) -> Iterator[Client]:
    """A client of the scheduler at an address, or of a cluster object."""
    try:
        client = _Client(target, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = f"no answer in {CONNECT_SECONDS} s" if isinstance(error, TimeoutError) else error
        raise InputError(
            f"Cannot reach a Dask scheduler at {target} ({reason}). Correct --scheduler, or leave it out."
        ) from None
    try:
        yield client
    finally:
        client.leave()
