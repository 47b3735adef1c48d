"""Every installed operator's gradients, where plans repeat its CUDA steps."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.core import fast_path, use_backend
from samebits.core.plan import Plan
from samebits.core.suite import Results, installed_suites, tensors_of, upstream_gradients
from samebits.core.testing import assert_same_bits

pytestmark = pytest.mark.gpu

SUITES = [x for x in installed_suites() if any(case.differentiable for case in x.cases)]


@pytest.fixture(params=SUITES, ids=lambda suite: suite.operator.name)
def cases(request):
    with use_backend("cuda"):
        yield [case for case in request.param.cases if case.differentiable]


def zeroed(case, inputs):
    leaves = {name: torch.zeros_like(inputs[name]) for name in case.differentiable}
    return inputs | {name: x.requires_grad_() for name, x in leaves.items()}


def fill(case, targets, inputs):
    for name in case.differentiable:
        targets[name].data.copy_(inputs[name].detach())


def plainly(case, inputs):
    return case.evaluate(inputs)


def in_a_new_thread(case, inputs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(case.evaluate, inputs).result()


def on_a_side_stream(case, inputs):
    late = zeroed(case, inputs)
    upstream = upstream_gradients(tensors_of(case.run(**inputs)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)  # a launch on another stream would now read the zeros
        fill(case, late, inputs)
        outputs = tensors_of(case.run(**late))
        results = Results(outputs, case.gradients(late, outputs, upstream))
    torch.cuda.synchronize()
    return results


def checkpointed(case, inputs):
    return case.evaluate(inputs, lambda **x: checkpoint(case.run, use_reentrant=False, **x))


def offloaded(case, inputs):
    with torch.autograd.graph.save_on_cpu():
        return case.evaluate(inputs)


def in_a_cuda_graph(case, inputs):
    static, graph = zeroed(case, inputs), torch.cuda.CUDAGraph()
    upstream = upstream_gradients(tensors_of(case.run(**inputs)))
    with torch.cuda.graph(graph):
        outputs = tensors_of(case.run(**static))
        results = Results(outputs, case.gradients(static, outputs, upstream))
    fill(case, static, inputs)
    graph.replay()
    torch.cuda.synchronize()
    return results


def assert_plans_have_the_bits(case, way, device):
    """They are recorded on zeros, so they must read the later call's tensors."""
    inputs = case.inputs_on(device)
    fast_path.forget()
    expected = case.evaluate(inputs)
    for _ in range(2):
        case.evaluate(zeroed(case, inputs))
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        assert_same_bits(way(case, inputs), expected, label=case.name)
    return run.call_count


def test_every_case(cases, device):
    assert sum(assert_plans_have_the_bits(case, plainly, device) for case in cases)


@pytest.mark.parametrize(
    "way", [in_a_new_thread, on_a_side_stream, checkpointed, offloaded, in_a_cuda_graph]
)
def test_any_way_of_running(cases, way, device):
    planned = (case for case in cases if assert_plans_have_the_bits(case, plainly, device))
    assert assert_plans_have_the_bits(next(planned), way, device)
