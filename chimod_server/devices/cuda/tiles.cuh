// The product of two tiles of halves on the tensor cores, by a whole block.
#pragma once
#include "prelude.cuh"

constexpr int TILE = 128;  // lines in each tile
constexpr int CHUNK = 64;  // columns in a line
constexpr int PIECES = CHUNK / 8;  // of 16 bytes

// Lives in shared memory. A line's pieces are permuted by its number, so that a column meets every bank.
struct __align__(1024) Tile {
  u16 halves[TILE][PIECES][8];
  DEV u16* piece(int line, int number) { return halves[line][number ^ (line % 8)]; }
};

// Each thread holds the sums of OWN_ROWS lines of the left tile with OWN_COLUMNS lines of the right.
constexpr int STRIPS = 2;
constexpr int OWN_ROWS = 2 * STRIPS, OWN_COLUMNS = TILE / 4;
DEV int own_row(int r) { return r / 2 * 64 + threadIdx.x / 32 * 16 + r % 2 * 8 + threadIdx.x % 32 / 4; }
DEV int own_column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

struct Products {
  float sums[STRIPS][TILE / 2];
  DEV float& at(int r, int i) { return sums[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2]; }

  // Add left times the transpose of right. The threads call meanwhile() while the tensor cores work.
  template <class Meanwhile>
  DEV void add(Tile& left, Tile& right, Meanwhile meanwhile) {
#if WARPGROUPS
    u64 a = describe_lines(&left), b = describe_lines(&right);  // these count in pieces
    UNROLL for (int strip = 0; strip < STRIPS; strip++) pin_registers(sums[strip]);
    before_group_products();
    UNROLL for (int piece = 0; piece < PIECES; piece += 2)
      UNROLL for (int strip = 0; strip < STRIPS; strip++)
        group_multiply_add(sums[strip], a + strip * 64 * PIECES + piece, b + piece);
    commit_group_products();
    meanwhile();
    await_group_products();
    UNROLL for (int strip = 0; strip < STRIPS; strip++) pin_registers(sums[strip]);
#else
    meanwhile();
    int lane = threadIdx.x % 32, line = threadIdx.x / 32 * 16 + lane % 16;
    UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
      u32 a[STRIPS][4];
      UNROLL for (int strip = 0; strip < STRIPS; strip++)
        load_matrices(a[strip], left.piece(64 * strip + line, piece + lane / 16));
      UNROLL for (int n = 0; n < TILE / 8; n += 2) {
        u32 b[4];
        load_matrices(b, right.piece(8 * n + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          multiply_add(sums[strip] + 4 * n, a[strip], b);
          multiply_add(sums[strip] + 4 * n + 4, a[strip], b + 2);
        }
      }
    }
#endif
  }
};

// A thread copies one piece of OWN_LINES lines into a tile.
constexpr int OWN_LINES = TILE * PIECES / THREADS;
DEV int own_line(int i) { return threadIdx.x / PIECES + i * (THREADS / PIECES); }

// Start to fill a tile. line_of(i) points at the chunk that becomes own_line(i).
template <class LineOf>
DEV void start_filling(Tile& tile, LineOf line_of) {
  int piece = threadIdx.x % PIECES;
  u16* first = tile.piece(own_line(0), piece);  // the others are whole groups of eight lines further on
  UNROLL for (int i = 0; i < OWN_LINES; i++)
    start_copy(first + i * (THREADS / PIECES) * CHUNK, line_of(i) + piece * 8);
}
