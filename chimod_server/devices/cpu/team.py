"""One call of a kernel on several cores, with no Python on any but the caller's.

In a kernel whose first parameter is `team`, `parallel_for(team, stop, step)` is `range(0, stop, step)` with
each value going to one thread. Helper threads enter the same kernel with the same arguments, but for `team`.
The caller's thread leaves the loop last, so what follows `if team.call: return` runs once, after all the
work. It never waits for a helper that has not come: one that sleeps or serves another job costs nothing.
"""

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

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.memory import address_of, aligned
from chimod_server.devices.cpu.thread_pool import CORES, thread_limit
from chimod_server.devices.cpu.vector import I8, I64, Code, Value, Variable, vector_code

SHORTEST_SHARE = 8e-6  # seconds of work that are worth another core
LARGEST = 128  # threads in a team
SPINS = 1500  # times that an idle helper offers its core to others, some 0.3 ms in all, before it sleeps

# A helper has a mailbox, and each member of a team has a queue in the call. These are offsets in bytes.
LINE = 128  # from one mailbox or queue to the next, so that none shares a cache line
CALL, ASLEEP, LOCK = 0, 8, 16
NEXT, END = 0, 8
TAKEN = 1  # added to the call on a mailbox once its helper has begun

_ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64])
_sched_yield = types.ExternalFunction("sched_yield", types.intc())
_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class Team(NamedTuple):
    thread: int = 0  # whose scratch space this thread uses
    size: int = 1  # threads; if several, they are the threads from 0
    call: int = 0  # in a helper, the call that it has joined
    mailboxes: int = 0


ALONE = Team()


class _Helpers:
    def __init__(self) -> None:
        self._mailboxes = aligned((CORES, LINE // 8), np.int64)
        self._starting = threading.Lock()
        self.teams = [ALONE]

    def grow(self, size: int) -> None:
        with self._starting:
            _serve(0, 0)  # compiles it here, where an error is seen and an exit waits for it
            for thread in range(len(self.teams), size):
                self._mailboxes[thread, LOCK // 8] = _new_lock()
                threading.Thread(target=self._help, args=(thread,), name="chimod-team", daemon=True).start()
                self.teams.append(Team(0, thread + 1, 0, address_of(self._mailboxes)))

    def _help(self, thread: int) -> None:
        _serve(address_of(self._mailboxes[thread]), thread)


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]  # a child has none of our threads


def team_for(seconds: float, most: int) -> Team:
    """For work that would take one core this long."""
    size = min(int(seconds / SHORTEST_SHARE), most, thread_limit.get(), LARGEST) or 1
    if size > len(_helpers.teams):
        _helpers.grow(size)
    return _helpers.teams[size - 1]


def _post(team: Team, call: int, stop: int, step: int) -> None:
    """Each member starts on a run of its own, so that it meets the same rows in every pass."""
    items = (stop + step - 1) // step
    for member in range(team.size):
        _swap(call + (member + 1) * LINE + NEXT, items * member // team.size * step)
        _swap(call + (member + 1) * LINE + END, items * (member + 1) // team.size * step)
    for member in range(1, min(team.size, items)):
        mailbox = team.mailboxes + member * LINE
        if _replace(mailbox + CALL, 0, call) and _swap(mailbox + ASLEEP, 0):
            _release(_read(mailbox + LOCK))


def _claim(team: Team, call: int, step: int) -> int:
    """The next value, or -1."""
    for other in range(team.size):
        queue = call + ((team.thread + other) % team.size + 1) * LINE
        if _read(queue + NEXT) < _read(queue + END):
            at: int = _add(queue + NEXT, step)
            if at < _read(queue + END):
                return at
    for member in range(1, 0 if team.call else team.size):
        mailbox = team.mailboxes + member * LINE
        _replace(mailbox + CALL, call, 0)
        while _read(mailbox + CALL) == call + TAKEN:
            _sched_yield()
    return -1


class _ParallelFor(types.SimpleIteratorType):  # type: ignore[misc]
    """The iterator that `parallel_for` returns: the arguments of `_claim`."""

    parts = types.Tuple([typeof(ALONE), types.int64, types.int64])

    def __init__(self) -> None:
        super().__init__("parallel_for", types.int64)

    @staticmethod
    def emit_next(context: Any, b: Any, signature: Any, values: Any, result: Any) -> None:
        claiming = types.int64(*_ParallelFor.parts)
        at = context.compile_internal(b, _claim, claiming, cgutils.unpack_tuple(b, values[0]))
        result.set_valid(b.icmp_signed(">=", at, I64(0)))
        result.yield_(at)


register_model(_ParallelFor)(lambda manager, _: manager.lookup(_ParallelFor.parts))


def _parallel_for(_: Any, team: Any, stop: Any, step: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        joined = Value(b, b.extract_value(values[0], Team._fields.index("call")))
        call = Variable(joined)
        with b.if_then(joined.equals(0).ir):
            call.value = _this_call(b)
            posting = types.void(team, types.int64, types.int64, types.int64)
            context.compile_internal(b, _post, posting, [values[0], call.value.ir, *values[1:]])
        return context.make_tuple(b, _ParallelFor.parts, [values[0], call.value.ir, values[2]])

    return _ParallelFor()(team, types.int64, types.int64), generate


parallel_for: Any = intrinsic(_parallel_for)
lower_builtin("iternext", _ParallelFor)(iternext_impl(RefType.UNTRACKED)(_ParallelFor.emit_next))


@kernel
def _serve(mailbox: int, thread: int) -> None:
    idle = 0
    if thread:
        _acquire(_read(mailbox + LOCK), 1)  # from now on, taking it again means sleeping until it is released
    while thread:
        call, idle = _read(mailbox + CALL), idle + 1
        if call and _replace(mailbox + CALL, call, call + TAKEN):
            _join(call, thread)
            _swap(mailbox + CALL, 0)
            idle = 0
        elif idle < SPINS:
            _sched_yield()
        else:
            _swap(mailbox + ASLEEP, 1)
            idle = 0
            if not (_read(mailbox + CALL) and _swap(mailbox + ASLEEP, 0)):
                _acquire(_read(mailbox + LOCK), 1)


def _this_call(b: Any) -> Value:
    """Room on the stack that begins with a way to repeat the call of the kernel that this is in."""
    function = b.function
    given = function.args[2:]  # after Numba's places for the result and for an exception
    assert given[0].name.startswith("arg.team")
    arguments = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, given))

    entry = ir.Function(b.module, _ENTRY, b.module.get_unique_name(f"{function.name}.join"))
    entry.linkage = "internal"
    inner, (call, thread) = ir.IRBuilder(entry.append_basic_block()), entry.args
    place = inner.load(inner.inttoptr(inner.add(call, I64(8)), arguments.type.as_pointer()))
    team_and_rest = cgutils.unpack_tuple(inner, inner.load(place))
    team_and_rest[Team._fields.index("thread")], team_and_rest[Team._fields.index("call")] = thread, call
    unused = [inner.alloca(each.type.pointee) for each in function.args[:2]]
    inner.call(function, unused + team_and_rest, attrs=("noinline",))
    inner.ret_void()

    room = cgutils.alloca_once(b, I8, (LARGEST + 1) * LINE)
    room.align = LINE
    head = cgutils.make_anonymous_struct(b, [entry, arguments])
    b.store(head, b.bitcast(room, head.type.as_pointer()))
    return Value(b, b.ptrtoint(room, I64))


@vector_code()
def _join(code: Code, call: Value, thread: Value) -> None:
    b = code.builder
    b.call(b.load(b.inttoptr(call.ir, _ENTRY.as_pointer().as_pointer())), [call.ir, thread.ir])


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
