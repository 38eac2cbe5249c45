// The arithmetic that defines the answer: float64 distances, and sums with no rounding (see limbs.py).
#pragma once
#include "prelude.cuh"

DEV double plus_square(double total, double a, double b) { return total + (a - b) * (a - b); }

// In column order. The compiler is told not to fuse a product with its sum.
DEV double squared_distance(const Real* a, const Real* b, int dims) {
  double total = 0;
  if (dims % PACK) {
    for (int column = 0; column < dims; column++) total = plus_square(total, a[column], b[column]);
    return total;
  }
  _Pragma("unroll 4")
  for (int i = 0; i < dims / PACK; i++) {
    Columns<PACK> left = ((const Columns<PACK>*)a)[i], right = ((const Columns<PACK>*)b)[i];
    UNROLL for (int j = 0; j < PACK; j++) total = plus_square(total, left.value[j], right.value[j]);
  }
  return total;
}

// Split a value into limbs, and move those from one sum to another by add(sum, part). `from` may be null.
template <class Add>
DEV void move_term(double value, const double* magic, int limbs, i64 stride, u64* from, u64* to, Add add) {
  for (int limb = limbs - 1; limb >= 0 && value != 0; limb--) {
    double shifted = value + magic[limb];
    u64 part = __double_as_longlong(shifted) - __double_as_longlong(magic[limb]);
    value -= shifted - magic[limb];
    if (!part) continue;
    add(to + limb * stride, part);
    if (from) add(from + limb * stride, 0 - part);
  }
}

// A sum over a divisor, rounded to float64 and then to T, as in quotients.py. NaN where twice float64's
// precision cannot decide.
template <class T>
DEV T quotient(const u64* sum, const double* magic, int limbs, i64 stride, double divisor) {
  double high = 0, low = 0, size = 0;
  for (int limb = 0; limb < limbs; limb++) {
    double unit = magic[limb] / 0x1.8p52;
    i64 whole = sum[limb * stride];
    UNROLL for (int piece = 0; piece < 2; piece++) {  // each fits a double
      double term = (piece ? whole & 2047 : whole & -2048) * unit, total = high + term, moved = total - high;
      low += (high - (total - moved)) + (term - moved);
      size += fabs(term);
      high = total;
    }
  }
  double first = high / divisor, rest = (fma(first, -divisor, high) + low) / divisor;
  double doubt = size ? (size * 0x1p-80 + 1e-300) / divisor + 1e-300 : 0;
  T least = first + (rest - doubt), most = first + (rest + doubt);
  return __double_as_longlong(least) == __double_as_longlong(most) ? most : (T)(INF - INF);
}

// Add each lane's value, which is not negative, to an accumulator. The whole warp must call it.
DEV void accumulate(u64* accumulator, double value) {
  u64 bits = __double_as_longlong(value) & ~(1ull << 63);
  int exponent = bits >> 52, place = max(exponent - 1, 0), first = place / 32, shift = place % 32;
  u64 mantissa = bits % (1ull << 52) + (exponent ? 1ull << 52 : 0);
  u64 low = (u32)(mantissa << shift), high = mantissa >> (32 - shift);

  int from = mantissa ? first : 1 << 20, to = mantissa ? first + 2 : 0;
  for (int distance = 1; distance < 32; distance *= 2) {
    from = min(from, across(from, distance));
    to = max(to, across(to, distance));
  }
  for (int digit = from; digit <= to; digit++) {
    u64 part = digit == first ? low : digit == first + 1 ? (u32)high : digit == first + 2 ? high >> 32 : 0;
    part = group_sum(part, 32);
    if (part && threadIdx.x % 32 == 0) atomicAdd(accumulator + digit, part);
  }
}
