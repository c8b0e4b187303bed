"""Sets Python's garbage collector for a process that does nothing but serve."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000
"""Each step under way holds hundreds, which are freed without the collector as those steps end."""


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Keep the collector from searching, again and again, the modules and schemas loaded so far."""
    young, *older = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)  # At 0 it is switched off.
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        gc.unfreeze()
