"""Runs a call on each rank's shard of DTensor inputs."""

import math

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from samebits.core.op import Op
from samebits.swiglu.calls import Activate, Activation


def run_on_shards(op: Op[Activate, Activation], call: Activate, backend: str | None) -> DTensor:
    """The result is placed like the gate. Only partial sums, and an up placed otherwise, move."""
    gate, up = call.gate, call.up
    if not isinstance(gate, DTensor) or not (up is None or isinstance(up, DTensor)):
        raise TypeError(
            "gate and up must both be DTensors or both plain tensors, "
            f"got {type(gate).__name__} and {type(up).__name__}"
        )
    mesh = gate.device_mesh
    if up is not None and up.device_mesh != mesh:
        raise ValueError(f"up must be on gate's device mesh, {mesh}, got {up.device_mesh}")

    placements = tuple(Replicate() if each.is_partial() else each for each in gate.placements)
    shape, result_placements = gate.shape, placements
    if call.packed:
        shape = torch.Size((*shape[:-1], shape[-1] // 2))
        result_placements = _unpacked_placements(gate, placements, call.interleaved)

    local_up = None if up is None else _shard(up, placements)
    result = op(Activate(_shard(gate, placements), local_up, *call[2:]), backend).result
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(result, mesh, result_placements, shape=shape, stride=stride)


def _shard(tensor: DTensor, placements: tuple[Placement, ...]) -> torch.Tensor:
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()


def _unpacked_placements(
    gate_up: DTensor, placements: tuple[Placement, ...], interleaved: bool
) -> tuple[Placement, ...]:
    """The result's placements, provided that every shard holds the up of each of its gates."""
    last = gate_up.ndim - 1
    cuts = [at for at, each in enumerate(placements) if getattr(each, "dim", None) in (last, -1)]
    cuts = [at for at in cuts if gate_up.device_mesh.size(at) > 1]
    shards = math.prod([gate_up.device_mesh.size(at) for at in cuts])
    if gate_up.shape[-1] % (2 * shards):
        raise ValueError(
            f"gate_up's last size must be a multiple of {2 * shards} to give each of its {shards} "
            f"shards whole pairs, got {gate_up.shape[-1]}"
        )
    if interleaved:
        wanted, pieces = "Shard(-1)", 1
    else:
        wanted, pieces = "_StridedShard(-1, split_factor=2), which cuts each half,", 2
    if any(getattr(placements[at], "split_factor", 1) != pieces for at in cuts):
        raise ValueError(
            f"gate_up's last dimension must be whole or placed as {wanted} so that each gate is "
            f"beside its up, got {placements}; if each rank packed its own gates and ups, pass "
            "gate_up.to_local()"
        )
    return tuple(Shard(last) if at in cuts else each for at, each in enumerate(placements))
