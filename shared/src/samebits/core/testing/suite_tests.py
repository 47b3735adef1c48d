"""The tests that every operator has, as a pytest class: `TestPromises = promise_tests(...)`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pytest
import torch

from samebits.core.check import check_suite
from samebits.core.suite import Case, Suite
from samebits.core.testing import promises

Promise = Callable[[Case, torch.device], None]


def promise_tests(
    suite: Suite,
    *samples: str,
    without: Collection[Promise] = (),
    sanitize: bool = True,
    fast: Collection[str] = (),
    with_out: Collection[str] = (),
    floats: Mapping[str, Mapping[str, float]] | None = None,
) -> type:
    """Every case as `samebits check` runs it, and the shared hard cases on the named samples.

    Args:
        sanitize: also give the cases to compute-sanitizer, under which a long oracle would crawl.
        fast: cases that the fast path must serve.
        with_out: cases whose function takes `out=`.
        floats: for some cases, values of the float options that torch.compile mustn't fix.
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

        if fast:

            @pytest.mark.gpu
            @pytest.mark.sanitize
            @each("case", map(suite.case, fast))
            def test_the_fast_path(self, case: Case, device: torch.device) -> None:
                promises.a_third_call_skips_the_checks(case, device)

        if with_out:

            @each("case", map(suite.case, with_out))
            @each("promise", promises.WITH_OUT)
            def test_out(
                self, promise: Promise, case: Case, backend: str, device: torch.device
            ) -> None:
                promise(case, device)

        if floats:

            @pytest.mark.parametrize(("name", "options"), floats.items(), ids=list(floats))
            def test_float_options(
                self, name: str, options: Mapping[str, float], device: torch.device
            ) -> None:
                promises.a_dozen_values_compile_at_most_twice(suite.case(name), device, **options)

    return Tests
