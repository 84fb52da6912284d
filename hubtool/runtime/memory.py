"""Running out of memory, in each of the forms that it takes, as one clear error."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from hubtool.runtime.errors import HubtoolError, InputError

# Libraries that raise an error of another kind: torch's allocator, C++, TensorFlow, the dynamic loader and threading.
_IN_OTHER_WORDS = re.compile(
    r"can't allocate memory|Cannot allocate memory|not enough memory|std::bad_alloc|OOM when allocating"
    r"|failed to map segment|can't start new thread"
)


class OutOfMemory(InputError):
    pass


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Looks at what led to the error too, since libraries wrap one in their own."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if not isinstance(error, HubtoolError) and _IN_OTHER_WORDS.search(str(error)):
            return True
        error = error.__context__
    return False


@contextmanager
def memory_for(doing: str, *, at_least: int = 0) -> Iterator[None]:
    """Names the true cause, also where the code inside took it for a fault of the input.

    Rust ends the whole process when it gets no memory, so before calling it, state what it may need as `at_least`.
    """
    try:
        bytes(at_least)  # reserved, never touched, and given back
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Memory ran out while {doing}. Free some, raise this process's limit, or use a larger machine."
        ) from None
