import contextlib

import pytest

import fastops
from fastops._eager import offers


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    fastops.eager(False)


class _Taken:
    """The calls that have been taken over since it was made or cleared."""

    def __init__(self):
        self.clear()

    def clear(self):
        self._before = offers.taken()

    def __pos__(self):
        return offers.taken() - self._before

    def __getitem__(self, name):
        return (+self)[name]


@pytest.fixture
def forced():
    """A context in which every call that can be is taken over. It gives their counts."""

    @contextlib.contextmanager
    def context():
        with fastops.eager():
            yield _Taken()

    fastops.enable(force=True)
    return context
