"""The tests that every operator has, as a pytest class: `TestPromises = promise_tests(...)`."""

from collections.abc import Callable, Collection
from typing import Any

import pytest
import torch

from samebits.core.check import check_suite
from samebits.core.suite import Case, Suite
from samebits.core.testing import promises

Promise = Callable[[Case, torch.device], None]


def promise_tests(
    suite: Suite, *samples: str, without: Collection[Promise] = (), sanitize: bool = True
) -> type:
    """Every case as `samebits check` runs it, and the shared hard cases on the named samples.

    `sanitize` also gives the cases to compute-sanitizer, under which a long oracle would crawl.
    """

    def each(name: str, values: Any, *marks: Any) -> Any:
        kept = [pytest.param(value, marks=marks) for value in values if value not in without]
        return pytest.mark.parametrize(name, kept, ids=lambda x: getattr(x, "name", None))

    each_sample = each("case", map(suite.case, samples))

    class Tests:
        @each("case", suite.cases, *([pytest.mark.sanitize] if sanitize else []))
        def test_case(self, case: Case, backend: str, device: torch.device) -> None:
            report = check_suite(suite, backend, device, [case])
            assert report.passed, (report.ran, [x for x in report.findings if not x.passed])

        @each_sample
        @each("promise", promises.ON_ANY_DEVICE)
        def test_promise(
            self, promise: Promise, case: Case, backend: str, device: torch.device
        ) -> None:
            promise(case, device)

        @each_sample
        @each("promise", promises.UNDER_COMPILERS)
        def test_under_a_compiler(self, promise: Promise, case: Case, device: torch.device) -> None:
            """A compiler sees one opaque operator, whichever backend is behind it."""
            promise(case, device)

        @pytest.mark.gpu
        @each_sample
        @each("promise", promises.ON_A_GPU)
        def test_on_a_gpu(
            self, promise: Promise, case: Case, backend: str, device: torch.device
        ) -> None:
            promise(case, device)

    return Tests
