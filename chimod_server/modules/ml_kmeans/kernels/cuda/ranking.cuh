// Each row's few nearest centroids, in order.
//
// The centroids fall into disjoint sets, by slice and by their number modulo 32. The n-th least of those sets'
// minima is reached by n different centroids, so it bounds the n-th least score. `shortlist` then lists all
// that may lie within that bound, and they are ranked in float64.
#pragma once
#include "filter.cuh"

constexpr int MOST_RANKED = 128;  // candidates of one row

struct Ranking {
  float* minima;      // beside OPEN, (room, MOST_SLICES, 32)
  int* labels;        // (rows, top); the first is -1 if the row is left to the host
  double* distances;  // (rows, top)
  u64* left;          // not 0 if any row is
  i64 top;
};

struct MinimaReader {
  static constexpr int SETS = 8;  // for each lane of a quad
  float* first;  // of the item's first row
  int live;      // rows
  float minima[OWN_ROWS][SETS];

  DEV MinimaReader(float* out, int rows) : first(out), live(rows) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      UNROLL for (int set = 0; set < SETS; set++) minima[r][set] = INF;
  }

  DEV void see(Products& scores, int) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
        minima[r][i % SETS] = fminf(minima[r][i % SETS], scores.at(r, i));
  }

  DEV void finish() {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      UNROLL for (int set = 0; set < SETS; set++)
        if (own_row(r) < live) first[own_row(r) * MOST_SLICES * 32 + own_column(set)] = minima[r][set];
  }
};

KERNEL(2) find_minima(Frame frame, Centroids centroids, Rounded rounded, Work work, Slicing slicing,
                      Ranking ranking) {
  SHARED(Stages, stages, 101376);
  Items items(slicing, centroids, work.lengths[OPEN]);
  sweep(stages, items, list_of(work, OPEN), frame.chunks, rounded, centroids, [&](const Item& item) {
    float* first = ranking.minima + ((i64)item.start * MOST_SLICES + item.slice) * 32;
    return MinimaReader(first, items.length - item.start);
  });
}

// A warp holds COUNT values in each lane, and gives them up in order. The lowest label wins a tie.
template <class T, int COUNT>
struct Queue {
  T values[COUNT];
  int labels[COUNT];

  DEV Nearest<T> pop() {
    Nearest<T> least;
    UNROLL for (int i = 0; i < COUNT; i++) least.see(values[i], labels[i]);
    least.merge_lanes(32);
    UNROLL for (int i = 0; i < COUNT; i++)
      if (labels[i] == least.label) values[i] = INF;
    return least;
  }
};

KERNEL(1) cut_at_top(Frame frame, Centroids centroids, Rounded rounded, Work work, Slicing slicing,
                     Ranking ranking, Report report) {
  Items items(slicing, centroids, work.lengths[OPEN]);
  each_item(items.length, 32, [&](i64 at, int lane, bool) {
    Queue<float, MOST_SLICES> minima;
    UNROLL for (int slice = 0; slice < MOST_SLICES; slice++) {
      int set = minima.labels[slice] = 32 * slice + lane;
      minima.values[slice] = slice < items.slices ? ranking.minima[at * MOST_SLICES * 32 + set] : INF;
    }
    float last = INF;
    for (int place = 0; place < ranking.top; place++) last = minima.pop().best;
    if (lane) return;
    int row = list_of(work, OPEN)[at];
    double greatest = last + 2 * rounded.factors[row] * largest(report, FACTOR) + largest(report, SLACK);
    float cut = cut_above(frame, rounded.squares[row], greatest);
    u32 place = push(work, UNSURE, row);
    work.cuts[place] = cut < FAR_SCORE / 2 ? cut : -INF, work.found[place] = 0;
  });
}

KERNEL(1) rank_candidates(Rows rows, Centroids centroids, Work work, Ranking ranking) {
  each_item(work.lengths[UNSURE], 32, [&](i64 at, int lane, bool) {
    i64 row = list_of(work, UNSURE)[at], found = work.found[at];
    if (found < ranking.top || found > MOST_RANKED) {
      ranking.labels[row * ranking.top] = -1, *ranking.left = 1;
      return;
    }
    Queue<double, MOST_RANKED / 32> nearest;
    UNROLL for (int i = 0; i < MOST_RANKED / 32; i++) {
      bool listed = 32 * i + lane < found;
      int label = nearest.labels[i] = listed ? work.candidates[at * MOST_RANKED + 32 * i + lane] : -1;
      const Real* centroid = centroids.values + label * rows.dims;
      nearest.values[i] = listed ? squared_distance(rows.values + row * rows.dims, centroid, rows.dims) : INF;
    }
    for (i64 place = row * ranking.top; place < (row + 1) * ranking.top; place++) {
      Nearest<double> next = nearest.pop();
      if (!lane) ranking.labels[place] = next.label, ranking.distances[place] = next.best;
    }
  });
}
