// The tensor cores alone, so that the host can hold their rounding against the model that the filter trusts.
#include "tiles.cuh"

struct Factors {
  const u16* left;   // (TILE, depth)
  const u16* right;  // (TILE, depth)
  float* sums;       // (TILE, TILE) gains left times the transpose of right
  i64 depth;
};

struct Pair { Tile left, right; };

KERNEL(1) multiply(Factors factors) {
  SHARED(Pair, tiles, 32768);
  if (blockIdx.x) return;
  Products products;
  UNROLL for (int r = 0; r < OWN_ROWS; r++)
    UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
      products.at(r, i) = factors.sums[own_row(r) * TILE + own_column(i)];
  for (int column = 0; column < factors.depth; column += CHUNK) {
    start_filling(tiles.left, [&](int i) { return factors.left + own_line(i) * factors.depth + column; });
    start_filling(tiles.right, [&](int i) { return factors.right + own_line(i) * factors.depth + column; });
    group_copies();
    group_copies();  // an empty group, which makes that one older
    finish_older_copies();
    __syncthreads();
    products.add(tiles.left, tiles.right, [] {});
    __syncthreads();
  }
  UNROLL for (int r = 0; r < OWN_ROWS; r++)
    UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
      factors.sums[own_row(r) * TILE + own_column(i)] = products.at(r, i);
}
