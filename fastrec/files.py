"""Writing a file all or nothing."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

TEMP_DIRECTORY_NAME = ".fastrec-{}.tmp"


def check_writable(path: str | os.PathLike[str]) -> Path:
    """For failing before long work, not after it."""
    path = Path(path)
    if (path.exists() and not path.is_file()) or not os.access(path.absolute().parent, os.W_OK):
        raise ValueError(f"cannot write {path}: it must be a file in a folder that can be written")
    return path


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[bool]:
    """Yield whether an exclusive lock was acquired. The process's death also releases it."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        is_locked = False
        with contextlib.suppress(OSError):  # another writer has it, or the file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories of writers that were killed."""
    for directory in parent.glob(TEMP_DIRECTORY_NAME.format("[0-9a-f]" * 32)):
        with contextlib.suppress(OSError):
            # A writer locks its directory before it creates a file, so an empty one may be in use.
            if any(directory.iterdir()):
                with _lock_directory(directory) as is_locked:
                    if is_locked:
                        shutil.rmtree(directory)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary file that then replaces `path` in one step, or is removed on an error."""
    path = Path(path).resolve()
    temp_directory = path.with_name(TEMP_DIRECTORY_NAME.format(uuid.uuid4().hex))
    temp_path = temp_directory / "data.tmp"
    try:
        _remove_abandoned_directories(path.parent)
        temp_directory.mkdir()
        with _lock_directory(temp_directory):
            temp_path.touch()
            mode = (path if path.exists() else temp_path).stat().st_mode
            temp_path.chmod(mode | 0o600)
            yield temp_path
            with temp_path.open("r+b") as file:
                os.fsync(file.fileno())
            temp_path.chmod(mode)
            temp_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
