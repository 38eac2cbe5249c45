// What every kernel starts from. `Real`, the type of the rows, is defined by the compiler call.
//
// A kernel's parameters are records: structs of pointers, i64 and double, which program.py reads from this
// text, as it does the bytes in SHARED. Every launch fills the card once, so a kernel strides over its work.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int THREADS = 128;

#define DEV __device__ __forceinline__
#define KERNEL(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)
#define SHARED(Type, name, bytes) static_assert(sizeof(Type) == bytes); Type& name = *(Type*)shared_memory()
#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000u)

#include "ptx.cuh"

// Consecutive rows on the card.
struct Rows {
  const Real* values;     // (count, dims)
  const double* weights;  // (count,), or null
  i64 count;
  i64 dims;
};

// Neighbouring values of a row, for one load. PACK of them are the most, if they divide the row.
template <int WIDTH>
struct __align__(WIDTH * sizeof(Real)) Columns { Real value[WIDTH]; };
constexpr int PACK = 16 / sizeof(Real);

DEV i64 thread_number() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
DEV i64 thread_count() { return (i64)gridDim.x * THREADS; }

// What the lane at this distance in a butterfly holds. The whole warp must call it.
template <class T>
DEV T across(T value, int distance) { return __shfl_xor_sync(0xffffffffu, value, distance); }

template <class T>
DEV T group_sum(T value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) value += across(value, distance);
  return value;
}

// Lanes to share a row, such that each takes about four of its values at a time.
DEV int lanes_for(int dims) {
  int lanes = 1;
  while (lanes < 32 && 4 * lanes < dims) lanes *= 2;
  return lanes;
}

// Give each item to a group of `lanes` lanes, a power of two up to 32: body(item, lane, live). Warps stay
// whole, so that the body may shuffle; their spare groups repeat the last item with `live` false.
template <class Body>
DEV void each_item(i64 count, int lanes, Body body) {
  int shift = __ffs(lanes) - 1;
  for (i64 thread = thread_number(); thread - threadIdx.x % 32 < count * lanes; thread += thread_count()) {
    i64 item = thread >> shift;
    body(item < count ? item : count - 1, (int)thread & (lanes - 1), item < count);
  }
}

// What numerics/normalize.py divides a point by. 0 if it is zero, or needs that file's rescaling.
DEV double length_of(const Real* point, int dims) {
  double square = 0;
  int nonzeros = 0;
  for (int column = 0; column < dims; column++) {
    square += (double)point[column] * point[column];
    nonzeros += point[column] != 0;
  }
  if (!(square >= 0x1p-900 && square < INF)) return 0;
  double gap = fabs(square - 1), slack = sizeof(Real) == 4 ? 0x1p-21 : 0;
  bool unit = gap <= slack || (gap < 0x1p-30 && gap <= (nonzeros + 4) * 0x1p-52);
  return unit ? 1 : sqrt(square);
}
