import contextlib

import pytest

import fastops
from fastops._eager import offers


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    fastops.eager(False)


@pytest.fixture
def forced():
    """A context in which every call that can be is taken over. It gives their counts."""

    @contextlib.contextmanager
    def context():
        offers.taken.clear()
        with fastops.eager():
            yield offers.taken

    fastops.enable(force=True)
    return context
