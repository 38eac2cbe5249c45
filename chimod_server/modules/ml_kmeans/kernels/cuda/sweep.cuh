// A block scores a batch of rows against every centroid on the tensor cores, a tile at a time.
//
// A centroid's true score is |c|^2 / 2 - x.c in the frame, which orders centroids as their distances do. The
// accumulators start from |c|^2 / 2 less the whole error bound, so what comes out is never above that.
#pragma once
#include "rounding.cuh"

constexpr int PIECES = CHUNK / 8;  // of 16 bytes
constexpr int OWN_COLUMNS = TILE / 4;

// One chunk of one point. Pieces are permuted by the line's number, so that a column meets every bank.
struct __align__(16) Line { u16 halves[PIECES][8]; };
DEV u16* piece_of(Line* lines, int line, int piece) { return lines[line].halves[piece ^ (line % 8)]; }

// The centroid within a tile of this thread's i-th score. The four lanes of a quad share each row.
DEV int own_column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Lives in shared memory. Each warp takes STRIPS strips of 16 rows.
template <int STRIPS>
struct Batch {
  static constexpr int ROWS = THREADS / 32 * 16 * STRIPS, OWN_ROWS = 2 * STRIPS;
  typedef float Scores[STRIPS][TILE / 8][4];

  Line row_lines[2][ROWS], centroid_lines[2][TILE];  // one stage is multiplied while the other is filled
  int rows[ROWS];

  static DEV int warp_slot() { return threadIdx.x / 32 * 16 * STRIPS; }
  static DEV int own_slot(int r) { return warp_slot() + r * 8 + threadIdx.x % 32 / 4; }
  static DEV float& score_of(Scores& scores, int r, int i) { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  // Take the rows of a list from `start`. Spare slots repeat its last row.
  DEV void take(const int* list, i64 start, i64 length) {
    __syncthreads();  // the last batch is finished with
    for (int slot = threadIdx.x; slot < ROWS; slot += THREADS)
      rows[slot] = list[min(start + slot, length - 1)];
    __syncthreads();  // every thread sees the new rows
  }

  DEV void fetch(const u16* row_halves, const u16* centroid_halves, int chunks, int tile, int chunk,
                 int stage) {
    int first = threadIdx.x / PIECES, piece = threadIdx.x % PIECES, pitch = chunks * CHUNK;
    int column = chunk * CHUNK + piece * 8;
    UNROLL for (int skip = 0; skip < TILE; skip += THREADS / PIECES)
      start_copy(piece_of(centroid_lines[stage] + skip, first, piece),
                 centroid_halves + (i64)(tile + skip + first) * pitch + column);
    if (tile > 0 && chunks <= 2) return;  // the two stages hold these rows whole
    UNROLL for (int skip = 0; skip < ROWS; skip += THREADS / PIECES)
      start_copy(piece_of(row_lines[stage] + skip, first, piece),
                 row_halves + (i64)rows[skip + first] * pitch + column);
  }

  static DEV void multiply(Scores& scores, Line* row_chunk, Line* centroid_chunk) {
    int lane = threadIdx.x % 32;
    UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
      u32 a[STRIPS][4];
      UNROLL for (int strip = 0; strip < STRIPS; strip++)
        load_matrices(a[strip], piece_of(row_chunk + warp_slot() + 16 * strip, lane % 16, piece + lane / 16));
      UNROLL for (int n = 0; n < TILE / 8; n += 2) {
        u32 b[4];
        load_matrices(b, piece_of(centroid_chunk + 8 * n, lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          multiply_add(scores[strip][n], a[strip], b);
          multiply_add(scores[strip][n + 1], a[strip], b + 2);
        }
      }
    }
  }

  // Call visit(scores, first centroid) for each tile.
  template <class Visit>
  DEV void sweep(const Frame& frame, const Rounded& rounded, const Centroids& centroids, Visit visit) {
    int chunks = frame.chunks, k = centroids.count, stage = 0;
    fetch(rounded.halves, centroids.halves, chunks, 0, 0, stage);
    float factors[OWN_ROWS];
    UNROLL for (int r = 0; r < OWN_ROWS; r++) factors[r] = rounded.factors[rows[own_slot(r)]];

    for (int tile = 0; tile < k; tile += TILE) {
      Scores scores;
      UNROLL for (int i = 0; i < OWN_COLUMNS; i += 2) {
        float4 terms = *(const float4*)(centroids.terms + 2 * (tile + own_column(i)));
        UNROLL for (int r = 0; r < OWN_ROWS; r++) {
          score_of(scores, r, i) = fmaf(-factors[r], terms.y, terms.x);
          score_of(scores, r, i + 1) = fmaf(-factors[r], terms.w, terms.z);
        }
      }
      _Pragma("unroll 1")
      for (int chunk = 0; chunk < chunks; chunk++, stage ^= 1) {
        finish_copies();
        __syncthreads();  // this stage is full, and nobody still reads the other
        bool last = chunk + 1 == chunks;
        int next = last ? tile + TILE : tile;
        if (next < k) fetch(rounded.halves, centroids.halves, chunks, next, last ? 0 : chunk + 1, stage ^ 1);
        multiply(scores, row_lines[chunks == 1 ? 0 : stage], centroid_lines[stage]);
      }
      visit(scores, tile);
    }
  }
};
