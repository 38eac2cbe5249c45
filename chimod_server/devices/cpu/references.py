"""Records that a kernel reads where Python keeps them.

Numba copies a named tuple field by field, and each array in it as seven numbers or more, at every call. With
fifty arrays, that is most of the code to compile. A record that goes `by_reference` is just a pointer.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    register_model,
    typeof_impl,
    unbox,
)

WORD = ir.IntType(64)
# Offsets in bytes: of a tuple's items, and of the pointers in NumPy's `PyArrayObject`.
ITEMS = tuple.__basicsize__
DATA, SHAPE, STRIDES = (object.__basicsize__ + 8 * word for word in (0, 2, 3))


class Reference(types.Type):  # type: ignore[misc]
    """The type of such a record. Its value is the tuple's address, and a thread's number."""

    def __init__(self, record: Any, of_thread: bool = False) -> None:
        self.record, self.of_thread = record, of_thread
        super().__init__(f"{'part of' if of_thread else 'reference to'} {record}")

    @property
    def key(self) -> Any:
        return self.record, self.of_thread

    @property
    def mangling_args(self) -> Any:
        return self.record.instance_class.__name__, ()

    def type_of(self, field: str) -> Any:
        kind = self.record[self.record.fields.index(field)]
        if not isinstance(kind, types.Array):
            return kind
        return kind.copy(ndim=kind.ndim - self.of_thread) if kind.ndim else kind.dtype

    def read(self, context: Any, b: Any, value: Any, field: str) -> Any:
        place, kind = self.record.fields.index(field), self.type_of(field)
        address, thread = cgutils.unpack_tuple(b, value)
        member = _load(b, address, ITEMS + 8 * place)
        if isinstance(kind, Reference):
            return b.insert_value(value, member, 0)
        if isinstance(kind, types.BaseTuple) and not len(kind):
            return context.make_tuple(b, kind, [])
        data, stored = _load(b, member, DATA), context.get_data_type(self.record[place].dtype)
        if not isinstance(kind, types.Array):
            return context.unpack_value(b, kind, b.inttoptr(data, stored.as_pointer()))
        shape, strides = (
            [_load(b, numbers, 8 * axis) for axis in range(self.record[place].ndim)]
            for numbers in (_load(b, member, SHAPE), _load(b, member, STRIDES))
        )
        if self.of_thread:
            data, shape, strides = b.add(data, b.mul(thread, strides[0])), shape[1:], strides[1:]
        members = {
            "data": b.inttoptr(data, stored.as_pointer()),
            "itemsize": WORD(context.get_abi_sizeof(stored)),
            "nitems": reduce(b.mul, shape),
            "shape": cgutils.pack_array(b, shape),
            "strides": cgutils.pack_array(b, strides),
        }
        model, array = context.data_model_manager[kind], context.get_constant_null(kind)
        for name, item in members.items():
            array = model.set(b, array, item, name)
        return array


def _load(b: Any, address: Any, offset: int) -> Any:
    """A word that cannot change while the kernel runs, so that LLVM may keep it or read it again."""
    word = b.load(b.inttoptr(b.add(address, WORD(offset)), WORD.as_pointer()))
    word.set_metadata("invariant.load", b.module.add_metadata([]))
    return word


def by_reference[C: type](record: C) -> C:
    """For a named tuple of arrays, other such records and empty tuples. Kernels may only read its fields.

    A number is given as an array with no axes, and a kernel sees the number.
    """
    typeof_impl.register(record)(
        lambda value, _: Reference(types.NamedTuple(tuple(map(typeof, value)), record))
    )
    return record


def _thread_part(_: Any, record: Any, thread: Any) -> Any:
    """From a record of arrays whose first axis is the threads, the same record of one thread's parts."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.insert_value(values[0], values[1], 1)

    return Reference(record.record, of_thread=True)(record, types.int64), generate


thread_part: Callable[..., Any] = intrinsic(_thread_part)

register_model(Reference)(lambda manager, _: manager.lookup(types.UniTuple(types.int64, 2)))
lower_getattr_generic(Reference)(lambda context, b, kind, value, field: kind.read(context, b, value, field))


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = Reference

    def generic_resolve(self, kind: Reference, field: str) -> Any:
        return kind.type_of(field) if field in kind.record.fields else None


@unbox(Reference)  # type: ignore[untyped-decorator]
def _unbox(kind: Reference, record: Any, c: Any) -> Any:
    return NativeValue(cgutils.pack_array(c.builder, [c.builder.ptrtoint(record, WORD), WORD(0)]))
