"""Writes an operator's golden hashes from its CPU reference.

New cases are added. A hash may change or go only together with the contract's number.
"""

import argparse
import json

import torch

from samebits.core import use_backend
from samebits.core.check import hashes_of
from samebits.core.suite import Suite, installed_suites


def write_golden(suite: Suite) -> None:
    if suite.golden is None:
        raise SystemExit(f"{suite.operator.name} isn't portable, so it has no golden hashes")
    with use_backend("reference"):
        cases = {
            case.name: hashes_of(case.evaluate(case.inputs_on(torch.device("cpu"))))
            for case in suite.cases
        }
    contract = suite.operator.contract
    if suite.golden.exists():
        old = json.loads(suite.golden.read_text())
        changed = [name for name, hashes in old["cases"].items() if cases.get(name) != hashes]
        if changed and contract <= old["contract"]:
            raise SystemExit(f"bits changed under contract {contract}: {', '.join(changed)}")
    suite.golden.write_text(json.dumps({"contract": contract, "cases": cases}, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator")
    write_golden(*installed_suites([parser.parse_args().operator]))
