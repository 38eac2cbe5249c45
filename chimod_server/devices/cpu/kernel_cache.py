"""Compiled kernels on disk: one file for each, named by a digest of all that its machine code depends on.

Numba's own cache looks only at the file that defines a kernel, trusts what it reads, and fails where it
cannot write. With this one, a file that is missing, damaged or unwritable only costs a compilation.
"""

import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
import numpy as np
from numba.core import serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from chimod_server.devices.cpu.compiler import loading_context
from chimod_server.devices.cpu.fingerprint import fingerprint

FORMAT = 2
SUFFIX = ".kernel"
MOST_BYTES = 256 << 20  # past this, the files that have gone unused for longest are deleted
CHECKSUM_BYTES = hashlib.sha256().digest_size
NUMBA_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT"


def cache_folder() -> Path:
    """Raises RuntimeError for a user who has no home."""
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "clio-ml", "kernels")


class KernelCache(NullCache):  # type: ignore[misc]
    """What one kernel's dispatcher asks before it compiles, and tells afterwards."""

    # If set, it is asked for what the disk lacks, with the kernel's module, its `_name` and its signature.
    compile_elsewhere: ClassVar[Callable[[str, str, Any], bytes | None] | None] = None
    _all: ClassVar[list[KernelCache]] = []

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._all.append(self)

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._name(signature)
        payload = _read(name)
        if payload is None and KernelCache.compile_elsewhere:
            payload = KernelCache.compile_elsewhere(self._dispatcher.py_func.__module__, name, signature)
        return payload and CompileResult._rebuild(loading_context(), *pickle.loads(payload))

    @classmethod
    def compiled_for_another(cls, name: str, signature: Any) -> bytes | None:
        """The answer to another process's `compile_elsewhere`; None if this one has no such kernel."""
        for cache in cls._all:
            if name.startswith(f"{cache._dispatcher.__name__}-") and cache._name(signature) == name:
                cache._dispatcher.compile(signature)
                return _payload(cache._dispatcher.overloads[tuple(signature)])
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if payload := _payload(compiled):
            with suppress(OSError, RuntimeError):
                _write(cache_folder() / self._name(signature), payload)
                _trim(cache_folder())

    def _name(self, signature: Any) -> str:
        dispatcher = self._dispatcher
        arguments, _ = sigutils.normalize_signature(signature)
        versions = (
            FORMAT,
            sys.implementation.cache_tag,
            numba.__version__,
            llvmlite.__version__,
            np.__version__,
        )
        settings = [repr(getattr(numba.config, name)) for name in NUMBA_SETTINGS]
        cpu = dispatcher.targetctx.codegen().magic_tuple()
        pipeline = dispatcher._compiler.pipeline_class
        digest = fingerprint(versions, settings, cpu, pipeline, dispatcher, tuple(arguments))
        return f"{dispatcher.__name__}-{digest[:32]}{SUFFIX}"


def _payload(compiled: Any) -> bytes | None:
    """None for code with addresses that hold in this process alone."""
    return None if compiled.library.has_dynamic_globals else bytes(serialize.dumps(compiled._reduce()))


def _read(name: str) -> bytes | None:
    try:
        path = cache_folder() / name
        content = path.read_bytes()
    except OSError, RuntimeError:
        return None
    checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as used
    return payload


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{uuid.uuid4().hex}{SUFFIX}")  # if a crash leaves it, `_trim` finds it
    try:
        draft.write_bytes(_checksum(path, payload) + payload)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    files = {path: path.stat() for path in folder.glob(f"*{SUFFIX}")}
    excess = sum(status.st_size for status in files.values()) - MOST_BYTES
    for path in sorted(files, key=lambda path: files[path].st_mtime):
        if excess <= 0:
            return
        path.unlink()
        excess -= files[path].st_size
