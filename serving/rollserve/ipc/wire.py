"""The messages between the front and a worker."""

import msgspec

from rollserve.errors import Cause
from rollserve.ipc.stats import CallProgress, EngineStats, Stage
from rollserve.report import Report

HEARTBEAT_SECONDS = 0.5


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    """The front's first message."""

    model_dir: str
    properties: dict[str, str]
    reports: list[Report]  # of earlier workers, so that this one repeats none of their failures
    adapters: list[dict[str, str]]  # the properties with which to register each
    is_restart: bool
    scratch: str  # a folder that the front removes when it stops


class Call(_Message):
    id: str
    properties: dict[str, str]
    content: list[tuple[str, bytes]]
    function: str | None = None  # of the handler's module, such as `register_adapter`
    arrived: float = 0.0  # by the monotonic clock
    resume_log: bytes = b""  # from the CallProgress of workers that died during it
    scheduled: list[str] = []  # the sequences that those had taken up
    # As they came, for the user's middleware. `properties` has the custom attributes mixed in.
    path: str = ""
    headers: dict[str, str] = {}
    client: tuple[str, int] | None = None


class Lockstep(_Message):
    """From rank 0 to the other ranks of a user's handler: make the call that it is making."""

    calls: list[Call]
    are_new: list[bool]
    is_step: bool


class Cancel(_Message):
    id: str


class Progress(_Message):
    """The start-up report, sent before and after each step that might kill the worker."""

    report: Report


class Ready(_Message):
    lost_adapters: list[str]  # which it could not load, and does without
    may_repeat: bool  # calls run none of the user's code, so making one again is harmless
    answers_ping: bool  # by a handler of the user's
    handler_has_sessions: bool  # it opens and closes them, so the front must not


class LoadFailed(_Message):
    reason: str
    out_of_memory: bool


class Heartbeat(_Message):
    """Shows that the worker is alive, and since when it has been busy with what."""

    sent: float = 0.0
    engines: list[EngineStats] = []
    handler_busy_since: float | None = None


class Reached(_Message):
    """A call has reached a stage. Sent before the stage begins, as that may kill the worker."""

    id: str
    stage: Stage
    sequence_id: str = ""


class Stepped(_Message):
    """The tokens of one step, for each call that had any."""

    progress: list[CallProgress]


class Head(_Message):
    """A reply's status, with its whole body or, if `more` is set, its first chunk."""

    id: str
    code: int
    headers: dict[str, str]
    data: bytes
    more: bool = False
    cause: Cause | None = None


class Part(_Message, gc=False):
    """A later chunk of a stream."""

    id: str
    data: bytes
    more: bool = True
    cause: Cause | None = None  # on the last, if the stream has ended in an error


CallUpdate = Reached | Stepped | Head | Part


class Updates(_Message):
    """The call updates of one engine step, in order."""

    messages: list[CallUpdate]


ToWorker = Load | Call | Lockstep | Cancel
ToFront = Progress | Ready | LoadFailed | Heartbeat | CallUpdate | Updates

to_worker: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
to_front: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)
