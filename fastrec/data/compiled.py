"""numba's compiler, as this package uses it."""

from collections.abc import Callable
from typing import Any, cast

import numba


def compiled[F: Callable[..., Any]](function: F) -> F:
    """Serial, because numba's own threads would load a second OpenMP runtime beside torch's."""
    try:
        return cast(F, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # no folder for the cache can be written
        return cast(F, numba.njit(function, nogil=True))
