// The host's part of a step of k-means++, so that many steps can be queued. It gives the bits of `decide` and
// `scale_for` in seeding/greedy.py and of `draw_targets` in numerics/random.py.
#pragma once
#include "prelude.cuh"

constexpr int FEW = 7;  // candidates
constexpr int MANY = 14;
constexpr int FINISHED = -1;

DEV u64 derived(u64 seed, u64 position) {
  u64 bits = seed + (position + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return (bits ^ bits >> 31) >> 1;
}

DEV u64 draw_target(u64 seed, int number, u64 total) {
  double uniform = ((derived(seed, number) >> 11) + 0.5) * 0x1p-52;
  return min((u64)(uniform * total), total - 1);
}

// As frexp gives it, for a positive value.
DEV int exponent_of(double value) {
  bool subnormal = value < 0x1p-1022;
  return (__double_as_longlong(subnormal ? value * 0x1p64 : value) >> 52) - 1022 - 64 * subnormal;
}

DEV double scale_for(double peak, i64 rows) {
  int room = min(52, 62 - exponent_of(rows));
  return peak ? ldexp(1.0, min(room - exponent_of(peak), 1023)) : 0;
}

struct Decision { int winner, wanted; };

DEV Decision decide(u64 total, const u64* gains, int candidates, double scale, double next_scale, u64 centres) {
  if (scale * 256 < next_scale) return {-1, 0};
  if (!total) return {-1, FINISHED};
  int winner = -1;
  u64 gain = 0;
  for (int candidate = 0; candidate < candidates; candidate++)
    if (gains[candidate] > gain + (gain >> 18)) winner = candidate, gain = gains[candidate];
  if (gain > total / 2) return {winner, 0};
  return {winner, gain && gain < total / (2 * centres) && centres < 400 ? FEW : MANY};
}
