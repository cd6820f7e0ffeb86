"""The exceptions that the command line shows without a traceback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

LEAST_CAP, LARGEST_CAP = 1e-12, 1e12
"""float32 must hold a cap's square. Here because the config and `jaxntp.norms` may not import each other."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class Stopped(KeyboardInterrupt):
    """A signal stopped a run, which has been saved."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command resumes.")
        self.signal = signal


def require_cap(name: str, cap: float | None) -> None:
    if cap is not None and not LEAST_CAP <= cap <= LARGEST_CAP:
        raise UserError(f"{name} is {cap}; it must be from {LEAST_CAP:g} to {LARGEST_CAP:g}, or unset.")


@contextlib.contextmanager
def explaining_failures(less_memory: str | None = None) -> Iterator[None]:
    """A failure of the storage, or a lack of memory, is the user's to mend too. `less_memory` says how."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(str(error)) from error
    except (RuntimeError, ValueError, MemoryError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and not isinstance(error, MemoryError):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"out of memory ({cause}). {less_memory or 'Use a smaller model or shorter rows.'}") from error
