"""The hashes that pin an operator's bits, in its golden.json.

`contract` is the number that they belong to. `cases` holds the reference's, which a portable
operator's kernels share. A tensor-core operator's kernels have their own under `kernels`, for each
target that has been recorded, such as "cuda sm_90" or "triton 3.6 sm_90".
"""

import json

import torch

from samebits.core.qualification import installed_version
from samebits.core.suite import Suite

Hashes = dict[str, dict[str, str]]  # by case, and then "forward" or "backward"


def expected_hashes(suite: Suite, backend: str, device: torch.device) -> Hashes | None:
    """None where nothing is pinned. Another contract's hashes match nothing."""
    if suite.golden is None:
        return None
    golden = json.loads(suite.golden.read_text())
    if golden["contract"] != suite.operator.contract:
        return {}
    if suite.portable or backend == "reference":
        return golden["cases"]
    return golden.get("kernels", {}).get(target_name(backend, device))


def target_name(backend: str, device: torch.device) -> str:
    """Triton lays out a product's sums, so its version counts. nvcc keeps the order written."""
    if backend == "triton":
        backend += " " + ".".join(str(installed_version("triton")).split(".")[:2])
    if device.type != "cuda":
        return f"{backend} {device.type}"
    return "{} sm_{}{}".format(backend, *torch.cuda.get_device_capability(device))
