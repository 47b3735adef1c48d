"""The hooks that vLLM's model runner gives a model."""

import logging
from typing import Any

from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from samebits.vllm.sampler import ExactSampler, replace_prompt_scoring

_logger = logging.getLogger("samebits.vllm")


class ExactModelState(DefaultModelState):
    _has_announced = False

    def custom_sampler(self, sampler: Any) -> tuple[ExactSampler, None]:
        replace_prompt_scoring()
        return ExactSampler(sampler), None

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # The first step is a warm-up. Earlier hooks allocate in memory that sleep takes away.
        if not self._has_announced:
            self._has_announced = True
            self._announce()
        return super().prepare_inputs(*args, **kwargs)

    def _announce(self) -> None:
        fingerprint = self.model.fingerprint()
        if self.model.served.ranks.rank == 0:
            _logger.warning(  # TRL and verl hide the lower levels, and all of vLLM's own log
                "samebits is on. The model's fingerprint is %s: samebits.models.fingerprint(model) "
                "gives the trainer's",
                fingerprint,
            )


class ExactHybridModelState(ExactModelState, MambaHybridModelState):
    """vLLM's own handling of state pages, with the hooks above."""
