"""Loads and proves `engine=DeepSpeed`: transformers' class, sharded over several ranks."""

from rollserve.backends.transformers.forward import Forward
from rollserve.distributed.leader import LeaderRunner, TpGroup
from rollserve.distributed.messages import Build
from rollserve.distributed.runner_config import AutoTpRunnerConfig
from rollserve.loading.context import LoadContext
from rollserve.proof.backends.base import Proved
from rollserve.proof.backends.transformers import context_length
from rollserve.proof.batching import prove_batching
from rollserve.proof.error import relative_error, tolerance
from rollserve.proof.probes import make_probes, run_probes, uncached_logits
from rollserve.proof.record import Proof


class DeepSpeedBackend:
    """The DeepSpeed candidate. Its reference is the same model on one rank, before sharding."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._group: TpGroup | None = None

    def prove(self, proof: Proof) -> Proved:
        context, checkpoint = self._context, self._context.checkpoint
        tp_size, on_cpu = context.tp_size(), context.hardware.device.type == "cpu"
        with proof.step("load"):
            group = self._group = TpGroup(tp_size, context.settings, context.hardware)
            hardware = context.hardware.shared_by(group.num_local)
            size = checkpoint.num_parameters * hardware.torch_ops.dtype.itemsize
            context.reserve(size * group.num_local if on_cpu else size // tp_size)
            config = checkpoint.config
            folder = str(checkpoint.folder.absolute())
            runner_config = AutoTpRunnerConfig(
                folder, checkpoint.fingerprint, config, context.probe_tokens[-1]
            )
            whole = Forward(runner_config.load(checkpoint, hardware))
            max_model_len = context_length(context, whole)
        with proof.step("reference"):
            probes = make_probes(context.probe_tokens, max_model_len)
            expected = [uncached_logits(whole, probe) for probe in probes]
            with group.on_all_ranks(Build(runner_config)):
                own = runner_config.runner(whole.model, hardware)
            runner = LeaderRunner(own, group, hardware)
            max_model_len = context.allocate(runner, max_model_len)
            alone = [run_probes(runner, [probe])[0] for probe in probes]
            limit, name = tolerance(hardware.torch_ops.dtype), type(whole.model).__name__
            error = max(map(relative_error, alone, expected))
            proof.require(error, limit, f"{name} on {tp_size} ranks against itself whole")
        with proof.step("batching"):
            prove_batching(proof, runner, probes, alone, limit)
        vocab_size = expected[0].shape[1]
        return Proved(runner, vocab_size, max_model_len, whole.encoder_decoder, tp_size=tp_size)

    def close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
