"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

AnyPath = str | os.PathLike[str]


def is_stream(path: AnyPath) -> bool:
    """Whether `path` is a pipe, a device or /dev/stdout, which must not be replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return is_special or os.path.dirname(os.path.abspath(path)) in ("/dev", "/dev/fd")


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only if the block ends without an error."""
    if is_stream(path):
        with open(path, "ab") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".jaxsvm-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
