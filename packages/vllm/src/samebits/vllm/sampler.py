"""vLLM's sampler, with samebits' draws and log-probs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample import logprob, prompt_logprob
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler

from samebits.logprob import sample, selected_logprob


def replace_prompt_scoring() -> None:
    """vLLM has no hook for the function that scores a prompt's tokens."""
    logprob.compute_token_logprobs = prompt_logprob.compute_token_logprobs = selected_logprob


class ExactSampler(Sampler):
    """Takes over a stock sampler's requests, penalties and choice of the tokens to report.

    vLLM divides the logits by the temperature, which rounds them. Here they stay undivided, and
    `selected_logprob` gets the temperature, as it does in the trainer.
    """

    def __init__(self, stock: Sampler) -> None:
        self.__dict__.update(vars(stock))
        stage, _, kind = stock.logprobs_mode.partition("_")
        self.reports_processed, self.reports_logits = stage == "processed", kind == "logits"
        self.logprobs_mode = f"{stage}_logits"  # so the base class only gathers

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        output = super().__call__(logits, input_batch)
        processed, requested = self._processed
        del self._processed  # the logits are large
        if (report := output.logprobs_tensors) is not None:
            temperature: Tensor | float = 1.0
            if self.reports_processed:  # a greedy request is scored at 1
                logits, temperature = processed, requested.where(requested != 0, 1)
            if self.reports_logits:
                scores = (report.logprobs.T / temperature).T
            else:
                scores = selected_logprob(logits, report.logprob_token_ids, temperature=temperature)
            # -inf also marks the columns that a request didn't ask for.
            report.logprobs.copy_(scores.masked_fill(report.logprobs.isneginf(), -torch.inf))
        return output

    def sample(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray[Any, Any],
        pos: Tensor,
        input_ids: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray[Any, Any],
        return_logprobs: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and the undivided logits of the distribution that they came from."""
        if self.may_mask_logits[idx_mapping_np].any():
            context = LogitsContext(
                expanded_idx_mapping=expanded_idx_mapping,
                idx_mapping=idx_mapping,
                idx_mapping_np=idx_mapping_np,
                expanded_local_pos=expanded_local_pos,
                input_ids=input_ids,
                pos=pos,
                seq_lens_upper_bound_np=seq_lens_upper_bound_np,
            )
            logits = logits.clone()
            for processor in self.logits_processors:
                logits = processor.apply(logits, context)
            self.thinking_budget_state.apply(logits, context)

        states, rows = self.sampling_states, expanded_idx_mapping
        temperature = states.temperature.gpu[rows]
        draw = {"seeds": states.seeds.gpu[rows], "positions": pos + 1, "temperature": temperature}
        if states.min_p.np[idx_mapping_np].any():  # vLLM applies it first, and `sample` last
            logits = _above(logits, sample(logits, **draw, min_p=states.min_p.gpu[rows]).cutoff)
        top_k, top_p, _ = states.get_top_k_top_p(rows, idx_mapping_np, logits.shape[-1])
        drawn = sample(logits, **draw, top_k=top_k, top_p=top_p)

        is_read = (return_logprobs and self.reports_processed) or self.return_sampling_mask
        if is_read and (top_k is not None or top_p is not None):
            logits = _above(logits, drawn.cutoff)
        self._processed = logits, temperature
        # A row with a NaN has no token. It keeps its NaN log-prob, but vLLM must embed something.
        return drawn.tokens.clamp(min=0), logits


def _above(logits: Tensor, cutoff: Tensor) -> Tensor:
    return logits.masked_fill(logits < cutoff[:, None], -torch.inf)
