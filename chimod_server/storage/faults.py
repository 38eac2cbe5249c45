"""The one place where the errors of files and of SQLite become ours."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from clio_client.errors import ClioError, ResourceError, StorageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def storing(what: str) -> Iterator[None]:
    """`what` completes "cannot ...". No message shows a path, since tenants read them."""
    try:
        yield
    except ClioError:
        raise
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise ResourceError(f"cannot {what}: no room on disk ({error.strerror})") from error
        raise StorageError(f"cannot {what}: {error.strerror}") from error
    except sqlite3.Error as error:
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise (ResourceError if full else StorageError)(f"cannot {what}: {error}") from error
