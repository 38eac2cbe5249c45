// The tensor cores alone, so that the host can hold their rounding against the model that the filter trusts.
#include "prelude.cuh"

struct Products {
  const u16* left;   // (count, 16, depth)
  const u16* right;  // (count, 8, depth)
  float* sums;       // (count, 16, 8) gains left times the transpose of right
  i64 count;
  i64 depth;
};

KERNEL(1) multiply(Products products) {
  each_item(products.count, 32, [&](i64 item, int lane, bool) {
    int line = lane / 4, pair = lane % 4, pitch = products.depth / 2;
    const u32* left = (const u32*)products.left + (item * 16 + line) * pitch + pair;
    const u32* right = (const u32*)products.right + (item * 8 + line) * pitch + pair;
    float* sums = products.sums + (item * 16 + line) * 8 + 2 * pair;
    float c[] = {sums[0], sums[1], sums[64], sums[65]};
    for (int at = 0; at < pitch; at += 8) {
      u32 a[] = {left[at], left[8 * pitch + at], left[at + 4], left[8 * pitch + at + 4]};
      u32 b[] = {right[at], right[at + 4]};
      multiply_add(c, a, b);
    }
    sums[0] = c[0], sums[1] = c[1], sums[64] = c[2], sums[65] = c[3];
  });
}
