// Rows of any stored type and layout on the card: checked where they lie, or widened to Real.
#include "prelude.cuh"

enum Stored { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT8, UINT8 };  // as TYPES in tensors.py

struct Tensor {
  i64 address;
  i64 stored;
  i64 count;
  i64 dims;
  i64 row_stride;  // in values
  i64 column_stride;
};

// Calls body(read), where read(row, column) is the value. Each type so gets a loop with no branch in it.
template <class Body>
DEV void with_reader(const Tensor& tensor, Body body) {
  auto reading = [&](auto* values, auto widen) {
    body([&](i64 row, int column) {
      return (Real)widen(values[row * tensor.row_stride + column * tensor.column_stride]);
    });
  };
  auto same = [](auto value) { return value; };
  switch (tensor.stored) {
    case FLOAT32: return reading((const float*)tensor.address, same);
    case FLOAT64: return reading((const double*)tensor.address, same);
    case FLOAT16: return reading((const u16*)tensor.address, [](u16 bits) { return from_half(bits); });
    case BFLOAT16:
      return reading((const u16*)tensor.address, [](u32 bits) { return __uint_as_float(bits << 16); });
    case INT8: return reading((const signed char*)tensor.address, same);
    case UINT8: return reading((const u8*)tensor.address, same);
  }
}

// Each starts at zero and only grows, so the smallest value and the first row are kept as complements.
struct Magnitudes {
  u64* largest;   // the bits of a double
  u64* smallest;  // that is not zero
  u64* bad_row;   // with a NaN or an infinity
};

DEV void warp_maximum(u64* to, u64 value) {
  for (int distance = 1; distance < 32; distance *= 2) value = max(value, across(value, distance));
  if (threadIdx.x % 32 == 0 && value) atomicMax(to, value);
}

KERNEL(1) measure_magnitudes(Tensor tensor, Magnitudes found) {
  Real largest = 0, smallest = INF;
  u64 bad_row = 0;
  int lanes = lanes_for(tensor.dims), dims = tensor.dims;
  with_reader(tensor, [&](auto read) {
    each_item(tensor.count, lanes, [&](i64 row, int lane, bool) {
      for (int start = lane; start < dims; start += 4 * lanes)
        UNROLL for (int i = 0; i < 4; i++) {
          Real size = fabs(read(row, min(start + i * lanes, dims - 1)));
          largest = fmax(largest, size);
          smallest = size ? fmin(smallest, size) : smallest;
          if (!(size < INF)) bad_row = max(bad_row, ~(u64)row);
        }
    });
  });
  warp_maximum(found.largest, __double_as_longlong(largest));
  warp_maximum(found.smallest, ~__double_as_longlong(smallest));
  warp_maximum(found.bad_row, bad_row);
}

// Row taken[i] of the tensor becomes row placed[i] of `values`. A null list stands for 0, 1, 2...
struct Widened {
  Real* values;
  const u64* taken;
  const u64* placed;
  i64 count;
};

KERNEL(1) widen(Tensor tensor, Widened out) {
  int lanes = lanes_for(tensor.dims), dims = tensor.dims;
  with_reader(tensor, [&](auto read) {
    each_item(out.count, lanes, [&](i64 item, int lane, bool) {
      i64 row = out.taken ? out.taken[item] : item;
      Real* target = out.values + (out.placed ? out.placed[item] : item) * dims;
      for (int start = lane; start < dims; start += 4 * lanes) {
        Real values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = read(row, min(start + i * lanes, dims - 1));
        UNROLL for (int i = 0; i < 4; i++)
          if (start + i * lanes < dims) target[start + i * lanes] = values[i];
      }
    });
  });
}

struct Units {
  Real* values;     // (count, dims)
  double* lengths;  // (count,)
  u64* failed;      // not 0 if some row is left for the host to scale, or to refuse
  i64 count;
  i64 dims;
};

KERNEL(1) measure_lengths(Units units) {
  for (i64 row = thread_number(); row < units.count; row += thread_count())
    if (!(units.lengths[row] = length_of(units.values + row * units.dims, units.dims))) *units.failed = 1;
}

KERNEL(1) divide_by_lengths(Units units) {
  int lanes = lanes_for(units.dims);
  each_item(units.count, lanes, [&](i64 row, int lane, bool live) {
    Real* point = units.values + row * units.dims;
    for (int column = lane; live && column < units.dims; column += lanes) point[column] /= units.lengths[row];
  });
}

struct Scaling {
  Real* values;  // (count,)
  i64 count;
  i64 root;      // if set, square roots are taken first
  double factor;
};

KERNEL(1) rescale(Scaling scaling) {
  for (i64 at = thread_number(); at < scaling.count; at += thread_count())
    scaling.values[at] = (scaling.root ? sqrt(scaling.values[at]) : scaling.values[at]) * scaling.factor;
}
