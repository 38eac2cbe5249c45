"""A digest of all the code and the constants that a kernel can reach, wherever they are defined.

It is made of bytecode and values. So paths, file times, line numbers, comments and the code that the kernel
does not use have no part in it.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

# Code from these is known by its name alone. The caller adds their versions.
LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
PLAIN = type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype


def fingerprint(*roots: object) -> str:
    text, waiting = _described(roots)
    texts = [text]
    numbers: dict[int, int] = {}
    for named in waiting:  # it grows meanwhile, and holds each object, so that no other one takes its id
        if id(named) in numbers:
            texts.append(f"object {numbers[id(named)]} again")
            continue
        numbers[id(named)] = len(numbers)
        text, reached = (_described_once if isinstance(named, FunctionType | type) else _described)(named)
        texts.append(text)
        waiting += reached
    return _digest(texts)


def _described(whole: object) -> tuple[str, list[object]]:
    """A digest of what `whole` is made of, but for the named things in it, and those.

    Only they can lead back to themselves. Whether two equal tuples are one object is chance.
    """
    texts, named, waiting = [type(whole).__name__], [], list(_parts(whole))
    while waiting:
        value = waiting.pop()
        if isinstance(value, PLAIN):
            texts.append(repr(value))
        elif isinstance(value, FunctionType | type) or _is_our_instance(value):
            texts.append("named")
            named.append(value)
        else:
            parts = list(_parts(value))
            waiting += parts
            texts.append(f"{type(value).__name__} of {len(parts)}")
    return _digest(texts), named


_described_once = cache(_described)  # kernels share most of the code that they reach


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _parts(value: Any) -> Iterator[object]:
    """What a value is made of, as far as the compiler can see."""
    match value:
        case Dispatcher():
            yield from (value.py_func, value.targetoptions)
        case _Intrinsic():
            yield value._defn
        case FunctionType() if _is_ours(value.__globals__.get("__name__")):
            yield from _function_parts(value)
        case type() if _is_ours(value.__module__):
            yield from _class_parts(value)
        case CodeType():
            yield from (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names)
            yield from (value.co_varnames, value.co_argcount)
        case ModuleType():
            yield value.__name__
        case types.Type():
            yield from (str(value), type(value), getattr(value, "record", None))
            if isinstance(value, types.BaseTuple):  # a record's fields and methods are not in its name
                yield from (getattr(value, "instance_class", None), *value.types)
        case np.ndarray():
            yield from (value.dtype, value.shape, value.tobytes())
        case tuple() | list():
            yield from (type(value), *value)
        case set() | frozenset():
            yield from sorted(value, key=repr)
        case Mapping():
            yield from value.items()
        case property():
            yield from (value.fget, value.fset)
        case classmethod() | staticmethod() | MethodType():
            yield value.__func__
        case partial():
            yield from (value.func, value.args, value.keywords)
        case _ if _is_our_instance(value):
            yield from (type(value), object.__getstate__(value))
        case _ if type(value).__module__.startswith("llvmlite"):
            yield str(value)
        case _:
            yield from (getattr(value, "__name__", None), getattr(value, "__wrapped__", None))


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield from (function.__module__, function.__qualname__, function.__code__)
    yield from (function.__defaults__, function.__kwdefaults__)
    names = sorted(_names_in(function.__code__))
    # `eval` rather than a look-up, so that a lazy import is resolved.
    reached = [eval(name, function.__globals__) for name in names if name in function.__globals__]
    reached += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in reached:
        yield value
        if isinstance(value, ModuleType) and _is_ours(value.__name__):
            yield [getattr(value, name, None) for name in names]


def _names_in(code: CodeType) -> set[str]:
    """The globals and the attributes that the code uses, with the functions inside it."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType) and each.co_name != "__annotate__")
    return set(code.co_names).union(*map(_names_in, inner))


def _class_parts(cls: type) -> Iterator[object]:
    yield from (cls.__module__, cls.__qualname__, cls.__bases__)
    for name, member in sorted(vars(cls).items()):
        is_method = isinstance(member, FunctionType) and not name.startswith("__annotate")
        if is_method or not name.startswith("__"):
            yield name, member


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in LIBRARIES


def _is_our_instance(value: object) -> bool:
    return _is_ours(type(value).__module__) and not isinstance(value, tuple)
