"""One call of a kernel on several cores, with no Python on any but the caller's.

In a kernel whose first parameter is `crew`, `for at in shared(crew, stop, step)` is `range(0, stop, step)`
with each value going to one thread. Helper threads enter the same kernel with the same arguments, but for
`crew`. The caller's thread leaves the loop last, so what follows `if crew.call: return` runs once, after all
the work. It never waits for a helper that has not come: one that sleeps or serves another job costs nothing.
"""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, register_model
from numba.np.arrayobj import populate_array

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import address_of, aligned
from chimod_server.devices.cpu.vector import I8, I64, Code, Value, Variable, vector_code
from chimod_server.devices.cpu.workers import CORES

SHORTEST_SHARE = 8e-6  # seconds of work that are worth another core
LARGEST = 128  # threads in a crew
SPINS = 1500  # times that an idle helper offers its core to others, some 0.3 ms in all, before it sleeps

# A helper has a desk, and each member of a crew has a queue in the call. These are offsets in bytes.
LINE = 128  # from one desk or queue to the next, so that none shares a cache line
CALL, ASLEEP, LOCK = 0, 8, 16
NEXT, END = 0, 8
TAKEN = 1  # added to the call on a desk once its helper has begun

_ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64])
_sched_yield = types.ExternalFunction("sched_yield", types.intc())
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class Crew(NamedTuple):
    worker: int = 0  # whose scratch space this thread uses
    size: int = 1  # threads; if several, they are the workers from 0
    call: int = 0  # in a helper, the call that it has joined
    desks: int = 0


ALONE = Crew()


class _Helpers:
    def __init__(self) -> None:
        self._desks = aligned((CORES, LINE // 8), np.int64)
        self._starting = threading.Lock()
        self.crews = [ALONE]

    def grow(self, size: int) -> None:
        with self._starting:
            _serve(0, 0)  # compiles it here, where an error is seen and an exit waits for it
            for worker in range(len(self.crews), size):
                self._desks[worker, LOCK // 8] = _new_lock()
                threading.Thread(target=self._help, args=(worker,), name="chimod-crew", daemon=True).start()
                self.crews.append(Crew(0, worker + 1, 0, address_of(self._desks)))

    def _help(self, worker: int) -> None:
        _serve(address_of(self._desks[worker]), worker)


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]  # a child has none of our threads


def crew_for(seconds: float, most: int) -> Crew:
    """For work that would take one core this long."""
    size = min(int(seconds / SHORTEST_SHARE), most, CORES, LARGEST) or 1
    if size > len(_helpers.crews):
        _helpers.grow(size)
    return _helpers.crews[size - 1]


def _post(crew: Crew, call: int, stop: int, step: int) -> None:
    """Each member starts on a run of its own, so that it meets the same rows in every pass."""
    items = (stop + step - 1) // step
    for member in range(crew.size):
        _swap(call + (member + 1) * LINE + NEXT, items * member // crew.size * step)
        _swap(call + (member + 1) * LINE + END, items * (member + 1) // crew.size * step)
    for member in range(1, min(crew.size, items)):
        desk = crew.desks + member * LINE
        if _replace(desk + CALL, 0, call) and _swap(desk + ASLEEP, 0):
            _release(_read(desk + LOCK))


def _claim(crew: Crew, call: int, step: int) -> int:
    """The next value, or -1."""
    for other in range(crew.size):
        queue = call + ((crew.worker + other) % crew.size + 1) * LINE
        if _read(queue + NEXT) < _read(queue + END):
            at: int = _add(queue + NEXT, step)
            if at < _read(queue + END):
                return at
    for member in range(1, 0 if crew.call else crew.size):
        desk = crew.desks + member * LINE
        _replace(desk + CALL, call, 0)
        while _read(desk + CALL) == call + TAKEN:
            _sched_yield()
    return -1


class _Shared(types.SimpleIteratorType):  # type: ignore[misc]
    """The iterator that `shared` returns: the arguments of `_claim`."""

    parts = types.Tuple([typeof(ALONE), types.int64, types.int64])

    def __init__(self) -> None:
        super().__init__("shared", types.int64)


register_model(_Shared)(lambda manager, _: manager.lookup(_Shared.parts))


def _shared(_: Any, crew: Any, stop: Any, step: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        joined = Value(b, b.extract_value(values[0], Crew._fields.index("call")))
        call = Variable(joined)
        with b.if_then(joined.equals(0).ir):
            call.value = _this_call(b)
            posting = types.void(crew, types.int64, types.int64, types.int64)
            context.compile_internal(b, _post, posting, [values[0], call.value.ir, *values[1:]])
        return context.make_tuple(b, _Shared.parts, [values[0], call.value.ir, values[2]])

    return _Shared()(crew, types.int64, types.int64), generate


def _next(context: Any, b: Any, signature: Any, values: Any, result: Any) -> None:
    at = context.compile_internal(b, _claim, types.int64(*_Shared.parts), cgutils.unpack_tuple(b, values[0]))
    result.set_valid(b.icmp_signed(">=", at, I64(0)))
    result.yield_(at)


shared: Any = intrinsic(_shared)
lower_builtin("iternext", _Shared)(iternext_impl(RefType.UNTRACKED)(_next))


@kernel
def _serve(desk: int, worker: int) -> None:
    idle = 0
    if worker:
        _acquire(_read(desk + LOCK), 1)  # from now on, taking it again means sleeping until it is released
    while worker:
        call, idle = _read(desk + CALL), idle + 1
        if call and _replace(desk + CALL, call, call + TAKEN):
            _join(call, worker)
            _swap(desk + CALL, 0)
            idle = 0
        elif idle < SPINS:
            _sched_yield()
        else:
            _swap(desk + ASLEEP, 1)
            idle = 0
            if not (_read(desk + CALL) and _swap(desk + ASLEEP, 0)):
                _acquire(_read(desk + LOCK), 1)


def _this_call(b: Any) -> Value:
    """Room on the stack that begins with a way to repeat the call of the kernel that this is in."""
    function = b.function
    given = function.args[2:]  # after Numba's places for the result and for an exception
    assert given[0].name.startswith("arg.crew")
    arguments = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, given))

    entry = ir.Function(b.module, _ENTRY, b.module.get_unique_name(f"{function.name}.join"))
    entry.linkage = "internal"
    inner, (call, worker) = ir.IRBuilder(entry.append_basic_block()), entry.args
    place = inner.load(inner.inttoptr(inner.add(call, I64(8)), arguments.type.as_pointer()))
    crew_and_rest = cgutils.unpack_tuple(inner, inner.load(place))
    crew_and_rest[Crew._fields.index("worker")], crew_and_rest[Crew._fields.index("call")] = worker, call
    unused = [inner.alloca(each.type.pointee) for each in function.args[:2]]
    inner.call(function, unused + crew_and_rest, attrs=("noinline",))
    inner.ret_void()

    room = cgutils.alloca_once(b, I8, (LARGEST + 1) * LINE)
    room.align = LINE
    head = cgutils.make_anonymous_struct(b, [entry, arguments])
    b.store(head, b.bitcast(room, head.type.as_pointer()))
    return Value(b, b.ptrtoint(room, I64))


@vector_code()
def _join(code: Code, call: Value, worker: Value) -> None:
    b = code.builder
    b.call(b.load(b.inttoptr(call.ir, _ENTRY.as_pointer().as_pointer())), [call.ir, worker.ir])


def _word(address: Value) -> Any:
    return address.builder.inttoptr(address.ir, I64.as_pointer())


@vector_code(types.int64)
def _read(code: Code, address: Value) -> Value:
    return address.made(code.builder.load_atomic(_word(address), "seq_cst", 8))


@vector_code(types.int64)
def _swap(code: Code, address: Value, new: Value) -> Value:
    return address.made(code.builder.atomic_rmw("xchg", _word(address), new.ir, "seq_cst"))


@vector_code(types.int64)
def _add(code: Code, address: Value, more: Value) -> Value:
    return address.made(code.builder.atomic_rmw("add", _word(address), more.ir, "seq_cst"))


@vector_code(types.boolean)
def _replace(code: Code, address: Value, old: Value, new: Value) -> Value:
    outcome = code.builder.cmpxchg(_word(address), old.ir, new.ir, "seq_cst")
    return address.made(code.builder.extract_value(outcome, 1))


def _share_of(_: Any, record: Any, worker: Any) -> Any:
    """From a named tuple of arrays whose first axis is the workers, the same tuple of one worker's parts."""
    kinds = [kind.copy(ndim=kind.ndim - 1) for kind in record]
    result = types.BaseTuple.from_types(kinds, record.instance_class)

    def generate(context: Any, b: Any, _: Any, values: Any) -> Any:
        parts = []
        for whole_kind, kind, value in zip(record, kinds, cgutils.unpack_tuple(b, values[0]), strict=True):
            whole, mine = (
                context.make_array(whole_kind)(context, b, value),
                context.make_array(kind)(context, b),
            )
            shape, strides = (cgutils.unpack_tuple(b, each) for each in (whole.shape, whole.strides))
            data = cgutils.pointer_add(b, whole.data, b.mul(strides[0], values[1]))
            populate_array(mine, data, shape[1:], strides[1:], whole.itemsize, None)
            parts.append(mine._getvalue())
        return context.make_tuple(b, result, parts)

    return result(record, types.int64), generate


share_of: Any = intrinsic(_share_of)
