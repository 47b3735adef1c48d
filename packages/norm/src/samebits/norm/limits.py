"""What the Triton and CUDA backends share: their domain, and calls with no rows."""

from samebits.norm.calls import Gradients, Normalize, NormalizeGrad

MAX_WIDTH = 16384  # one block holds a row in its registers


def why_too_wide(call: Normalize | NormalizeGrad) -> str | None:
    width = call.x.shape[-1]
    return f"H is {width}, and the kernels take at most {MAX_WIDTH}" if width > MAX_WIDTH else None


def fill_gradients_without_rows(out: Gradients) -> None:
    for grad in (out.weight, out.bias):
        if grad is not None:
            grad.zero_()
