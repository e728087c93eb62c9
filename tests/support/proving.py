"""Start-up in this process, for tests that need the ladder and not the HTTP around it."""

from contextlib import contextmanager

import msgspec

from rollserve.config.settings import Settings
from rollserve.dispatch.start import start_engine


@contextmanager
def engine_for(folder, **properties):
    """Yields what start-up made, and its report as `/info` would give it."""
    started = start_engine(folder, Settings.parse(properties))
    try:
        yield started, msgspec.to_builtins(started.report)
    finally:
        started.engine.close()


def info_for(folder, **properties):
    with engine_for(folder, **properties) as (_, info):
        return info
