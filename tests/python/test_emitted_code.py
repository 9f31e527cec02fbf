"""What Fata emits changes only on purpose."""

import pytest
from emitted_code import CASES, hashes, read_stored, without_comments


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_stored_hashes(build_dir, case):
    """If the change is meant, run tests/python/emitted_code.py, and bench/gate.py on a GPU."""
    assert hashes(build_dir, case).split() == read_stored()[case].split()


def test_only_comments_and_layout_are_ignored():
    assert without_comments(b"a = 1; // One.\n/* Two\n */ b") == without_comments(b"a=1;b")
    assert without_comments(b"a = 1;") != without_comments(b"a = 2;")
