// Blocks score listed rows against every centroid on the tensor cores, a tile of each at a time.
//
// A centroid's true score is |c|^2 / 2 - x.c in the frame, which orders centroids as their distances do. The
// sums start from |c|^2 / 2 less the whole error bound, so what comes out is never above that.
#pragma once
#include "rounding.cuh"

constexpr int STAGES = 3;  // one is multiplied while two are filled
constexpr int MOST_SLICES = 8;

// The centroids are cut into slices, and neighbouring blocks take the same rows against one slice each.
// Wide rows, which a block reads again for each tile of centroids, then stay in the L2 cache between those
// reads; and a short list still fills the card.
struct Slicing {
  i64 least;   // slices
  i64 blocks;  // that fill the card
};

// A block's unit of work: a tile of a list's rows, against one slice.
struct Item { int start, slice, first_tile, end_tile; };

struct Items {
  int length, tiles, slices, count;

  DEV Items(const Slicing& slicing, const Centroids& centroids, int rows) : length(rows) {
    int batches = (rows + TILE - 1) / TILE;
    tiles = (centroids.count + TILE - 1) / TILE;
    slices = min(max((int)slicing.least, (int)slicing.blocks / max(batches, 1)), min(tiles, MOST_SLICES));
    count = batches * slices;
  }

  DEV Item operator[](int number) const {
    int slice = number % slices;
    return {number / slices * TILE, slice, slice * tiles / slices, (slice + 1) * tiles / slices};
  }

  // The spare lines of the last tile repeat the list's last row.
  DEV int place(const Item& item, int line) const { return min(item.start + line, length - 1); }
};

struct Stages {
  Tile rows[STAGES], centroids[STAGES];
  float terms[STAGES][2 * TILE];
};

DEV int next_stage(int stage) { return stage == STAGES - 1 ? 0 : stage + 1; }

// Rows that fit in the stages whole are fetched once for all the centroids of an item.
DEV bool rows_stay(int chunks) { return chunks <= STAGES; }

// Walks through a block's items ahead of the products, and fetches one chunk at each step.
struct Prefetcher {
  const Items& items;
  const int* list;
  int chunks, number = blockIdx.x, tile, end_tile, chunk = 0, stage = 0, row_stage = 0;
  bool with_rows;
  int rows[OWN_LINES];

  DEV Prefetcher(const Items& all, const int* listed, int width) : items(all), list(listed), chunks(width) {
    begin_item();
  }

  DEV void begin_item() {
    Item item = items[number];
    tile = item.first_tile, end_tile = item.end_tile, with_rows = true;
    UNROLL for (int i = 0; i < OWN_LINES; i++) rows[i] = list[items.place(item, own_line(i))];
  }

  DEV void step(Stages& stages, const Rounded& rounded, const Centroids& centroids) {
    if (number < items.count) {
      fetch(stages, rounded, centroids);
      advance();
    }
    group_copies();
  }

  DEV void fetch(Stages& stages, const Rounded& rounded, const Centroids& centroids) {
    int pitch = chunks * CHUNK;
    const u16* first = centroids.halves + (i64)tile * TILE * pitch + chunk * CHUNK;
    start_filling(stages.centroids[stage], [&](int i) { return first + own_line(i) * pitch; });
    if (!chunk && threadIdx.x < TILE / 2)
      start_copy(stages.terms[stage] + 4 * threadIdx.x, centroids.terms + 2 * TILE * tile + 4 * threadIdx.x);
    stage = next_stage(stage);
    if (!with_rows) return;
    const u16* column = rounded.halves + chunk * CHUNK;
    start_filling(stages.rows[row_stage], [&](int i) { return column + (i64)rows[i] * pitch; });
    row_stage = next_stage(row_stage);
  }

  DEV void advance() {
    if (++chunk < chunks) return;
    chunk = 0, with_rows = !rows_stay(chunks);
    if (++tile < end_tile) return;
    number += gridDim.x;
    if (number < items.count) begin_item();
  }
};

DEV void start_scores(Products& scores, const float* factors, const float* terms) {
  UNROLL for (int i = 0; i < OWN_COLUMNS; i += 2) {
    float4 pair = *(const float4*)(terms + 2 * own_column(i));
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      scores.at(r, i) = fmaf(-factors[r], pair.y, pair.x);
      scores.at(r, i + 1) = fmaf(-factors[r], pair.w, pair.z);
    }
  }
}

DEV void await_stage() {
  finish_older_copies();
  __syncthreads();  // this stage is full, and nobody still reads the last
}

// For each of the block's items, begin(item) makes a reader. That gets see(scores, first centroid) for each
// tile of centroids, and then finish().
template <class Begin>
DEV void sweep(Stages& stages, const Items& items, const int* list, int chunks, const Rounded& rounded,
               const Centroids& centroids, Begin begin) {
  if (blockIdx.x >= items.count) return;
  Prefetcher prefetcher(items, list, chunks);
  auto prefetch = [&] { prefetcher.step(stages, rounded, centroids); };
  _Pragma("unroll 1")
  for (int ahead = 1; ahead < STAGES; ahead++) prefetch();

  int stage = 0, row_stage = 0;
  for (int number = blockIdx.x; number < items.count; number += gridDim.x) {
    Item item = items[number];
    float factors[OWN_ROWS];
    UNROLL for (int r = 0; r < OWN_ROWS; r++) factors[r] = rounded.factors[list[items.place(item, own_row(r))]];
    auto reader = begin(item);
    int first_row_stage = row_stage;
    for (int tile = item.first_tile; tile < item.end_tile; tile++) {
      if (rows_stay(chunks)) row_stage = first_row_stage;
      Products scores;
      await_stage();
      start_scores(scores, factors, stages.terms[stage]);
      _Pragma("unroll 1")
      for (int chunk = 0; chunk < chunks; chunk++) {
        if (chunk) await_stage();
        scores.add(stages.rows[row_stage], stages.centroids[stage], prefetch);
        stage = next_stage(stage), row_stage = next_stage(row_stage);
      }
      reader.see(scores, tile * TILE);
    }
    reader.finish();
  }
}
