"""What a worker process and the built-in handler tell each other.

A user's handler may stand between the two, so they cannot pass these as arguments.
"""

from typing import Literal

# The properties that the worker was started with, for a handler that loads its model late.
# Reading the folder and the environment again would lose the command line's, such as `--model-id`.
# Empty outside a worker.
properties: dict[str, str] = {}

# The kind of batch that the built-in handler has started, if any. It batches requests by itself,
# and takes over any other ranks, so the worker must then do neither.
built_in_batch: Literal["rolling", "dynamic"] | None = None

# Whether the user's code has made a SessionManager, and so opens and closes sessions itself.
has_session_manager = False
