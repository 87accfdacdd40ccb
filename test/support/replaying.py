import contextlib
import warnings

import pytest

from support import count


@contextlib.contextmanager
def replaying(calls):
    """Exactly so many calls in the block are replayed, and nothing warns."""
    before = count("calls_replayed")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_ort.jit")
        yield
    assert count("calls_replayed") - before == calls, count("not_replayed")


@contextlib.contextmanager
def refusing(reason):
    """No call in the block is replayed, and one warning gives the reason."""
    before = count("calls_replayed")
    with pytest.warns(UserWarning, match=f"torch_ort.jit cannot replay .*{reason}") as caught:
        yield
    assert len([x for x in caught if "torch_ort.jit" in str(x.message)]) == 1
    assert count("calls_replayed") == before
