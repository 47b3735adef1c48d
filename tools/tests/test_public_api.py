"""Programs written against a release keep working: a pinned line may only gain optional arguments.

After an addition, run `python tools/public_api.py > tools/tests/public_api.txt`.
"""

from pathlib import Path

from public_api import public_api


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()
