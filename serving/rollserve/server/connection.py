"""uvicorn's connection, which would keep a reply for ever for a client that does not read it."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rollserve.server.door import Visit


def impatient_connection(seconds: float) -> type[asyncio.Protocol]:
    class Connection(HttpToolsProtocol):
        _check: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._wait_for_less_than(self.transport.get_write_buffer_size())

        def resume_writing(self) -> None:
            self._stop_waiting()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        def _wait_for_less_than(self, unread: int) -> None:
            def check() -> None:
                if (now := self.transport.get_write_buffer_size()) < unread:
                    self._wait_for_less_than(now)
                    return
                if visit := dict(self.scope).get(Visit.KEY):
                    assert isinstance(visit, Visit)
                    visit.cause = "slow_client"
                self.transport.abort()

            self._check = self.loop.call_later(seconds, check)

        def _stop_waiting(self) -> None:
            if self._check:
                self._check.cancel()

    return Connection
