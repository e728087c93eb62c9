"""The proof's batching step: requests must get the same logits together as alone."""

from collections.abc import Callable, Sequence

from rollserve.engine.runner import Logits, Runner
from rollserve.errors import StartupError
from rollserve.proof.error import relative_error
from rollserve.proof.probes import Probe, run_probes
from rollserve.proof.record import Proof

# Under this token budget, the first probe's prefill takes two steps, and shares the second with
# the next probe.
CHUNKING_BUDGET = 24


def prove_batching(
    proof: Proof,
    runner: Runner,
    probes: Sequence[Probe],
    alone: Sequence[Logits],
    limit: float,
    error_of: Callable[[Logits, Logits], float] = relative_error,
) -> None:
    """Runs the probes in one batch, and compares their logits with those that each had `alone`."""
    if all((logits == logits[:, :1]).all() for logits in alone):  # any backend would match these
        raise StartupError(
            "The model gives every token the same logit, so its last weights are zeros, as "
            "in a half-written file. Download or copy it again."
        )
    together = run_probes(runner, probes, CHUNKING_BUDGET)
    error = max(map(error_of, together, alone))
    proof.require(error, limit, f"{len(probes)} requests together against each alone")
