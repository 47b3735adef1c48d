"""DTensor inputs, on four real processes over gloo."""

import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from samebits.core.testing import assert_same_bits, normal
from samebits.swiglu import packed_swiglu, silu, swiglu
from samebits.swiglu.benchmarks import GPT_OSS

RANKS = 4


def test_dtensors_on_four_ranks(tmp_path):
    """A new interpreter forks the ranks, which also shows that a fork after import works."""
    command = [sys.executable, __file__, str(tmp_path / "store")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


def evaluate(run, inputs, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = run(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def check(run, wholes, mesh, placements, result_placements=None):
    """The bits of the whole tensors, with nothing sent."""
    result_placements = result_placements or placements
    whole = run(*wholes)
    upstream = normal(whole.shape, 9, dtype=whole.dtype)
    inputs = [distribute_tensor(each, mesh, placements) for each in wholes]
    sharded_upstream = distribute_tensor(upstream, mesh, result_placements)
    with CommDebugMode() as communication:
        result, *grads = evaluate(run, inputs, sharded_upstream)
    assert communication.get_total_counts() == 0
    assert result.placements == tuple(result_placements)
    assert all(grad.placements == tuple(placements) for grad in grads)
    for actual, expected in zip((result, *grads), evaluate(run, wholes, upstream), strict=True):
        assert actual.shape == expected.shape
        shard = distribute_tensor(expected, mesh, actual.placements, src_data_rank=None)
        assert_same_bits(actual.to_local(), shard.to_local())


def check_separate(line, square):
    pair = [normal((2, 5, 22), seed, std=3.0, dtype=torch.bfloat16) for seed in (1, 2)]
    # No size is a multiple of 4, so shards are uneven or empty.
    for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
        check(swiglu, pair, line, [placement])
    check(partial(silu, out_dtype=torch.float32), pair[:1], line, [Shard(2)])
    check(partial(swiglu, rounding="eager", limit=3.0), pair, square, [Shard(1), Shard(2)])

    gate, up = (distribute_tensor(each, line, [Shard(2)]) for each in pair)
    compiled = torch.compile(swiglu, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(gate, up).full_tensor(), swiglu(*pair))


def check_packed(line, square):
    both = [normal((5, 48), 3, std=5.0)]
    interleaved = partial(packed_swiglu, interleaved=True, **GPT_OSS)
    each_half = _StridedShard(1, split_factor=2)
    check(packed_swiglu, both, line, [Shard(0)])
    check(packed_swiglu, both, line, [each_half], [Shard(1)])
    check(packed_swiglu, both, square, [Shard(0), each_half], [Shard(0), Shard(1)])
    check(packed_swiglu, both, square, [each_half, each_half], [Shard(1), Shard(1)])
    check(interleaved, both, line, [Shard(1)])
    check(interleaved, both, square, [Shard(1), Shard(1)])


def check_redistribution(line):
    gate, up = normal((6, 8), 4), normal((6, 8), 5)
    expected = evaluate(swiglu, [gate, up], torch.ones(6, 8))
    partial_sums = DTensor.from_local(gate * (dist.get_rank() == 1), line, [Partial()])
    for sharded_gate in (partial_sums, distribute_tensor(gate, line, [Shard(0)])):
        inputs = [sharded_gate, distribute_tensor(up, line, [Shard(1)])]
        result = swiglu(*(each.requires_grad_() for each in inputs))
        grads = torch.autograd.grad(result.sum(), inputs)
        assert_same_bits([each.full_tensor() for each in (result, *grads)], expected)


def check_errors(line, square):
    whole = normal((4, 24), 6)
    columns = distribute_tensor(whole, line, [Shard(1)])
    with pytest.raises(ValueError, match=r"gate_up's last dimension must be whole or .*Strided"):
        packed_swiglu(columns)
    with pytest.raises(ValueError, match="gate_up's last size must be a multiple of 8"):
        packed_swiglu(distribute_tensor(whole[:, :12], line, [Shard(1)]), interleaved=True)
    for inputs in ([columns, whole], [whole, columns]):
        with pytest.raises(TypeError, match="gate and up must both be DTensors"):
            swiglu(*inputs)
    with pytest.raises(ValueError, match="up must be on gate's device mesh"):
        swiglu(columns, distribute_tensor(whole, square, [Shard(0), Shard(1)]))


def run_rank(rank, store):
    torch.set_num_threads(1)  # after a fork, autograd's threads would race to rebuild torch's pool
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    line, square = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    check_separate(line, square)
    check_packed(line, square)
    check_redistribution(line)
    check_errors(line, square)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The compiler's imports are then paid once, and not by every rank.
    torch.compile(silu, backend="aot_eager")(torch.ones(1))
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
