"""Reading single rows of a file from inside a kernel, each verified by a checksum of its own."""

from typing import Any

import numpy as np

from chimod_server.devices.cpu.jit import kernel
from chimod_server.devices.cpu.vector import I8, I32, I64, Buffer, Code, Value, Variable, called, vector_code
from clio_client.contract.blocks import Array

CHECKSUM = np.dtype(np.int32)  # never zero, which stands for none
NO_FAULT = -1
GAP_BYTES = 12 << 10  # copying so many costs as much as another system call
WORDS, CHAINS = 8, 4  # in a vector; and vectors that are mixed side by side, to hide a product's latency
MIXER = 0x2C1B3C6D  # odd, so that a product with it can be undone


def _mixed(state: Value) -> Value:
    """One to one, so that a change to any one word always changes the checksum."""
    product = state * MIXER
    return product ^ product >> 15


def _checksum(code: Code, row: Buffer) -> Value:
    words = Buffer(code, code.builder.bitcast(row.pointer, I32.as_pointer()), I32, [], [code.index(4)])
    count, step = row.shape[0] * (row.item_bytes // 4), WORDS * CHAINS
    state = Variable(_mixed(code.counting(WORDS) + 1))
    with code.when(~(count < step)):
        chains = [Variable(state.value + chain) for chain in range(CHAINS)]
        with code.loop(0, count & -step, step) as at:
            for number, chain in enumerate(chains):
                chain.value = _mixed(chain.value ^ words.load(at + number * WORDS, WORDS))
        for chain in chains:
            state.value = _mixed(state.value) + chain.value
    rest = words.after(count & -step)
    for at, mask in code.masked_strips(count & step - 1, WORDS):
        state.value = _mixed(state.value ^ rest.load(at, WORDS, mask))
    total = _mixed(state.value).total()
    return total.equals(0).where(total.like(1), total)


@vector_code()
def _write_checksums(code: Code, rows: Buffer, out: Buffer) -> None:
    with code.loop(0, out.shape[0]) as row:
        out.store(row, _checksum(code, rows[row]))


@kernel
def write_checksums(rows: Array, out: Array) -> None:
    _write_checksums(rows, out)


def read_rows(code: Code, deferred: Any, first: Value, out: Buffer, picks: Buffer, count: Value) -> None:
    """The part of `load_rows` for rows in a file. Near neighbours come in one read.

    A read that fails leaves rows that do not match, so it needs no check of its own. Such a row is reported
    and becomes zeros, which a kernel can safely go on with.
    """
    row_bytes, every = out.strides[0], count.equals(out.shape[0])
    done = Variable(code.index(0))

    def read(start: Value, stop: Value) -> None:
        into = count.made(code.builder.bitcast(out[start].pointer, I8.as_pointer()))
        at = deferred.offset + (first + start) * row_bytes
        done.value += called("pread", count, deferred.file.to(I32), into, (stop - start) * row_bytes, at).max(
            0
        )

    with code.either(every) as (whole, some):
        with whole:
            read(code.index(0), count)
        with some:
            start = Variable(picks.load(0).to(I64))
            with code.loop(0, count) as i:
                stop, following = picks.load(i).to(I64) + 1, picks.load(i + 1).to(I64)
                with code.when(count.equals(i + 1) | ~((following - stop) * row_bytes < GAP_BYTES)):
                    read(start.value, stop)
                    start.value = following
    code.builder.atomic_rmw("add", deferred.bytes_read.pointer, done.value.ir, "monotonic")
    with code.loop(0, count) as i:
        row = every.where(i, picks.load((~every).where(i, 0)).to(I64))
        with code.when(~_checksum(code, out[row]).equals(deferred.checksums.load(first + row))):
            deferred.fault.store(0, first + row)
            with code.loop(0, out.shape[1]) as column:
                out[row].store(column, code.constant(out.kind, 0))
