"""Scores DTensor logits where they lie."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from samebits.core.op import Op
from samebits.logprob.calls import Score, Scores
from samebits.logprob.shards.group import score_in_groups


def score_dtensor(
    op: Op[Score, Scores], call: Score, group: ProcessGroup | None, backend: str | None
) -> Scores:
    """The results are placed like the rows, and replicated where the vocabulary is cut."""
    logits, targets = call.logits, call.targets
    assert isinstance(logits, DTensor)
    assert targets is not None
    if group is not None:
        raise ValueError("group must be None for DTensor logits, whose mesh names the ranks")
    mesh = logits.device_mesh
    placements = [Replicate() if each.is_partial() else each for each in logits.placements]
    last = (logits.ndim - 1, -1)
    cuts = [at for at, each in enumerate(placements) if getattr(each, "dim", None) in last]
    if any(type(placements[at]) is not Shard for at in cuts):
        raise ValueError(f"logits' vocabulary must be whole or placed as Shard, got {placements}")
    row_placements = [Replicate() if at in cuts else each for at, each in enumerate(placements)]

    def local_rows(name: str, values: Tensor | None) -> Tensor | None:
        return None if values is None else _local(name, values, mesh, row_placements).contiguous()

    local = call._replace(
        logits=_local("logits", logits, mesh, placements),
        targets=local_rows("targets", targets),
        mask=local_rows("mask", call.mask),
        temperatures=local_rows("temperature", call.temperatures),
        inplace_backward=False,  # autograd couldn't tell that the DTensor was overwritten
    )
    if cuts:
        local = local._replace(vocab_offset=_offset(logits.shape[-1], mesh, cuts))
        scores = score_in_groups(local, [mesh.get_group(at) for at in cuts], backend)
    else:
        scores = op(local, backend)

    def placed(values: Tensor, shape: torch.Size) -> Tensor:
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(values, mesh, row_placements, shape=shape, stride=stride)

    entropy, logsumexp, sum_p_squared = (
        None if values is None else placed(values, logits.shape[:-1]) for values in scores[1:4]
    )
    return Scores(placed(scores.logprob, targets.shape), entropy, logsumexp, sum_p_squared, None)


def _local(name: str, tensor: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> Tensor:
    """A plain tensor is taken as whole on every rank."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} must be on logits' device mesh, {mesh}, got {tensor.device_mesh}")
    if tensor.placements != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()


def _offset(width: int, mesh: DeviceMesh, cuts: list[int]) -> int:
    """This rank's first id. Shard cuts as `torch.chunk` does."""
    offset = 0
    for at in cuts:
        chunk = -(-width // mesh.size(at))
        start = min(chunk * mesh.get_local_rank(at), width)
        offset, width = offset + start, min(chunk, width - start)
    return offset
