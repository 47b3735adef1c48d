"""`group=` and DTensor logits on real processes: eight over gloo, and one over NCCL."""

import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from samebits.core import use_backend
from samebits.core.check import error_against
from samebits.core.suite import Case, tensors_of, upstream_gradients
from samebits.core.testing import assert_batch_invariant, assert_same_bits, integers, normal
from samebits.logprob import (
    linear_logprob,
    linear_token_stats,
    log_softmax,
    selected_logprob,
    token_stats,
)
from samebits.logprob.cases import SUITE
from samebits.logprob.linear.cases import SUITE as LINEAR_SUITE
from samebits.logprob.shards.exchange import sum_in_rank_order

RANKS = 8
PACKAGE = Path(__file__).parents[1]
# Of 300 columns, by the number of ranks: uneven, empty, inside one group, and all padding.
CUTS = {1: [], 2: [150], 4: [64, 100, 231], 8: [0, 33, 40, 40, 128, 289, 295]}


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_eight_ranks_over_gloo(tmp_path):
    run(__file__, tmp_path / "store")


def test_the_torchrun_example(device):
    ranks = 2 if device.type == "cpu" else 1
    launcher = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = run(*launcher, *rendezvous, PACKAGE / "examples/sharded_vocabulary.py")
    assert f"{ranks} ranks on {device.type}: all 16 log-probs have the sampler's bits" in printed


def test_the_example_leaves_no_thread_to_abort_its_exit(monkeypatch):
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (one_rank | loopback | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    program = (
        "import pathlib, runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__'); "
        "print(*(x.read_text() for x in pathlib.Path('/proc/self/task').glob('*/comm')))"
    )
    assert "gloo" not in run("-c", program, PACKAGE / "examples/sharded_vocabulary.py")


@pytest.mark.gpu
def test_one_rank_over_nccl(kernels, device, tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        check_logits(dist.group.WORLD, device)
        check_head(dist.group.WORLD, device)
    finally:
        dist.destroy_process_group()


def own_ids(group):
    bounds = [0, *CUTS[group.size()], 300]
    return slice(*bounds[group.rank() : group.rank() + 2])


def logits_case(run):
    inputs = SUITE.case("every option bf16").inputs()
    inputs["logits"], inputs["vocab_size"] = inputs["logits"][..., :300], 290
    inputs["targets"] = inputs["targets"].fmod(290)
    return Case("logits", run, lambda: inputs, ("logits",))


def check_logits(group, device):
    ids = own_ids(group)
    for run, offset in ((token_stats, ids.start), (selected_logprob, None)):
        case = logits_case(run)
        inputs = case.inputs_on(device)
        whole = case.evaluate(inputs)
        inputs |= {"logits": inputs["logits"][..., ids], "group": group, "vocab_offset": offset}
        assert_same_bits(case.evaluate(inputs), whole._replace(grads=[whole.grads[0][..., ids]]))


def check_messages_sent(group):
    case, ids = logits_case(token_stats), own_ids(group)
    inputs = case.inputs_on(torch.device("cpu"))
    inputs |= {"logits": inputs["logits"][..., ids], "group": group}
    for offset, count in ((None, 2), (ids.start, 1)):
        with CommDebugMode() as forward:
            outputs = tensors_of(token_stats(**inputs, vocab_offset=offset))
        with CommDebugMode() as backward:
            case.gradients(inputs, outputs, upstream_gradients(outputs))
        assert (forward.get_total_counts(), backward.get_total_counts()) == (count, 0)


def check_head(group, device):
    case, ids = LINEAR_SUITE.case("every option bf16"), own_ids(group)
    inputs = case.inputs_on(device)
    whole = case.evaluate(inputs)
    inputs |= {"weight": inputs["weight"][ids], "bias": inputs["bias"][ids], "group": group}
    outputs, (hidden, *sliced) = case.evaluate(inputs)
    assert_same_bits((outputs, sliced), (whole.outputs, [grad[ids] for grad in whole.grads[1:]]))
    assert error_against(hidden, whole.grads[0], "relative") <= 2**-7
    everyone = [torch.empty_like(hidden) for _ in range(group.size())]
    dist.all_gather(everyone, hidden, group)
    assert_same_bits(everyone, [hidden] * group.size())


def check_head_is_invariant(group):
    ids = own_ids(group)
    weight = normal((300, 10), 1)[ids]  # float32, so that no rounding hides an order
    run = partial(linear_token_stats, group=group, vocab_offset=ids.start)
    hidden, targets = normal((3, 10), 2).requires_grad_(), integers((3,), 3, high=300)
    assert_batch_invariant(lambda rows, tokens: run(rows, weight, tokens), hidden, targets)
    (grad,) = torch.autograd.grad(run(hidden[:0], weight, targets[:0]).logprob.sum(), hidden)
    assert not grad.any()


def check_rank_order(group):
    addends = normal((group.size(), 3, 7), 4, std=100.0)
    total = sum_in_rank_order(addends[group.rank()], torch.float32, group, group.size())
    assert_same_bits(total, sum(addends[1:], addends[0]))


def check_compiled(group):
    def both(hidden, weight, logits, targets):
        options = {"group": group, "vocab_offset": start}
        fused = linear_logprob(hidden, weight, targets, **options)
        return fused, selected_logprob(logits, targets, **options)

    ids = own_ids(group)
    start, targets = ids.start, integers((3,), 3, high=300)
    floats = {"hidden": normal((3, 8), 1), "weight": normal((300, 8), 2)[ids].clone()}
    floats["logits"] = normal((3, 300), 4)[:, ids].clone()
    case = Case("both", both, lambda: floats | {"targets": targets}, tuple(floats))
    inputs = case.inputs_on(torch.device("cpu"))
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert_same_bits(case.evaluate(inputs, compiled), case.evaluate(inputs))


def check_dtensor(mesh, placements, gathers):
    case = logits_case(token_stats)
    inputs = case.inputs_on(torch.device("cpu"))
    whole = case.evaluate(inputs)
    inputs["logits"] = distribute_tensor(inputs["logits"].detach(), mesh, placements)
    inputs["logits"].requires_grad_()
    inputs["mask"] = distribute_tensor(inputs["mask"], mesh, [Replicate()] * mesh.ndim)
    with CommDebugMode() as communication:
        outputs = tensors_of(token_stats(**inputs))
    assert communication.get_total_counts() == gathers
    upstream = [
        distribute_tensor(grad, mesh, output.placements)
        for grad, output in zip(upstream_gradients(whole.outputs), outputs, strict=True)
    ]
    with CommDebugMode() as communication:
        (grad,) = case.gradients(inputs, outputs, upstream)
    assert communication.get_total_counts() == 0
    assert grad.placements == tuple(placements)
    assert_same_bits([x.full_tensor() for x in (*outputs, grad)], tensors_of(whole))


def check_dtensors():
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 4))
    check_dtensor(line, [Shard(2)], gathers=1)
    check_dtensor(grid, [Shard(0), Shard(2)], gathers=1)
    check_dtensor(grid, [Shard(2), Shard(2)], gathers=2)
    check_dtensor(grid, [Shard(1), Shard(0)], gathers=0)

    logits, targets = normal((2, 5), 1), torch.tensor([0, 4])
    expected = selected_logprob(logits, targets)
    narrow = distribute_tensor(logits, line, [Shard(1)])  # three ranks hold nothing
    addends = DTensor.from_local(logits * (dist.get_rank() == 1), line, [Partial()])
    for placed in (narrow, addends):
        assert_same_bits(selected_logprob(placed, targets).full_tensor(), expected)

    with pytest.raises(ValueError, match="group must be None for DTensor logits"):
        selected_logprob(narrow, targets, group=dist.group.WORLD)
    with pytest.raises(ValueError, match="targets must be on logits' device mesh"):
        selected_logprob(narrow, distribute_tensor(targets, grid, [Replicate()] * 2))
    with pytest.raises(TypeError, match="if every rank holds whole rows"):
        log_softmax(narrow)
    with pytest.raises(TypeError, match="weight must be a plain tensor, got a DTensor"):
        linear_logprob(logits, narrow, targets)
    strided = distribute_tensor(normal((2, 32), 2), line, [_StridedShard(1, split_factor=2)])
    with pytest.raises(ValueError, match="vocabulary must be whole or placed as Shard"):
        selected_logprob(strided, targets)


def check_every_rank_raises(group):
    logits = torch.zeros(1, 10)
    with pytest.raises(ValueError, match=r"targets must be in \[0, 80\)"):
        selected_logprob(logits, torch.tensor([80]), group=group)
    with pytest.raises(ValueError, match="check vocab_offset"):
        selected_logprob(logits, torch.tensor([0]), group=group, vocab_offset=0)
    with pytest.raises(ValueError, match="group must hold from 1 to"):
        selected_logprob(logits[:, :0], torch.tensor([0]), group=group)


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    cpu, groups = torch.device("cpu"), {size: dist.new_subgroups(size)[0] for size in CUTS}
    for group in groups.values():
        check_logits(group, cpu)
        check_head(group, cpu)
        check_rank_order(group)
    check_messages_sent(groups[4])
    check_head_is_invariant(groups[4])
    check_every_rank_raises(groups[8])
    if rank < 2:
        check_compiled(groups[2])
    elif rank < 4:  # messages are portable, so ranks may differ in their backend
        with use_backend("triton" if rank == 2 else "reference"):
            check_logits(groups[2], cpu)
    check_dtensors()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The compiler's imports are then paid once, and not by every rank.
    torch.compile(log_softmax, backend="aot_eager")(torch.ones(1))
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
