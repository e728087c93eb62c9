"""Sessions for a handler that keeps its own state. Each is a folder of pickles.

Every worker of a server sees the same folders, so a session outlives the worker that opened it.
"""

import pickle
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from rollserve import worker_state
from rollserve.artifacts.scratch import Scratch
from rollserve.config.settings import Settings

_ID = re.compile(r"[0-9a-f-]{36}")  # a caller names it, and it becomes a path
_EXPIRY = ".expiration_ts"
_SWEEP_SECONDS = 60


class Session:
    def __init__(
        self, session_id: str, session_root: str, expiration_ts: float | None = None
    ) -> None:
        self.session_id = session_id
        self.files_path = str(Path(session_root, session_id))
        self.expiration_ts: float | None = expiration_ts or self.get(_EXPIRY)

    def put(self, key: str, value: Any) -> None:
        unfinished = self._path(f".{uuid4()}")  # so that a worker's death leaves the old value
        unfinished.write_bytes(pickle.dumps(value))
        unfinished.replace(self._path(key))

    def get(self, key: str, d: Any = None) -> Any:
        path = self._path(key)
        return pickle.loads(path.read_bytes()) if path.is_file() else d

    def get_as_numpy(
        self, key: str, shape: Any, dtype: Any = np.float32, create: bool = False
    ) -> Any:
        """Returns an array whose changes are kept. With `create`, it is a new one of zeros."""
        return np.memmap(self._path(key), dtype, "w+" if create else "r+", shape=shape)

    def remove(self) -> bool:
        shutil.rmtree(self.files_path, ignore_errors=True)  # another worker may be doing so too
        return True

    def _path(self, key: str) -> Path:
        return Path(self.files_path, key.replace("/", "-"))


class SessionManager:
    """Opens, finds and closes sessions. Make it in the warm-up call, from that one's properties."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        settings = Settings.parse(
            {k: v for k, v in properties.items() if k.startswith("sessions_")}
        )
        self.expiration = settings.sessions_expiration
        shared = Scratch.parent and str(Path(Scratch.parent, "sessions"))
        self.sessions_path = settings.sessions_path or shared or tempfile.mkdtemp()
        Path(self.sessions_path).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._next_sweep = 0.0
        worker_state.has_session_manager = True

    @property
    def sessions(self) -> dict[str, Session]:
        names = (path.name for path in Path(self.sessions_path).iterdir())
        return {name: Session(name, self.sessions_path) for name in filter(_ID.fullmatch, names)}

    def create_session(self) -> Session:
        if time.monotonic() >= self._next_sweep:  # which reads every session
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            for expired in filter(_has_expired, self.sessions.values()):
                expired.remove()
        session = Session(str(uuid4()), self.sessions_path, time.time() + self.expiration)
        # It gets its name only once it is whole, as other workers are reading the folder.
        unfinished = Session(f".{session.session_id}", self.sessions_path)
        Path(unfinished.files_path).mkdir()
        unfinished.put(_EXPIRY, session.expiration_ts)
        Path(unfinished.files_path).rename(session.files_path)
        return session

    def get_session(self, session_id: str | None) -> Session | None:
        """Returns None for no id and for an expired session, and raises for an unknown one."""
        if not session_id or session_id == "NEW_SESSION":
            return None
        session = self._find(session_id)
        return None if _has_expired(session) else session

    def close_session(self, session_id: str | None) -> None:
        self._find(session_id or "").remove()

    def _find(self, session_id: str) -> Session:
        if not (_ID.fullmatch(session_id) and Path(self.sessions_path, session_id).is_dir()):
            raise ValueError(f"session not found: {session_id[:64]}")
        return Session(session_id, self.sessions_path)


def _has_expired(session: Session) -> bool:
    return time.time() > (session.expiration_ts or 0)
