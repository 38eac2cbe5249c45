// The kernels that decide most rows from half-precision scores, and list the few candidates of the others.
#pragma once
#include "sweep.cuh"

// Only in the first pass, if the card has room to keep the halves.
KERNEL(1) round_rows(Rows rows, Frame frame, Rounded rounded) {
  each_item(rows.count, POINT_LANES, [&](i64 row, int lane, bool live) {
    u16* halves = rounded.halves + row * frame.chunks * CHUNK;
    const Real* point = rows.values + row * rows.dims;
    Squares squares = round_point(frame, point, rows.dims, frame.scale, 2, lane, halves);
    if (!live || lane) return;
    bool near = squares.whole <= FAR_ROW;
    rounded.squares[row] = near ? squares.whole : INF;
    rounded.factors[row] = near ? factor(frame, squares.kept, squares.lost) : 0;
  });
}

// Beside OPEN, each (MOST_SLICES, room): a row's two least scores in each slice.
struct Least {
  float* best;
  float* second;
  int* labels;  // whose the best is; anything if the second equals it
};

// A thread lays a row's scores out in groups of GROUP, and keeps the least of each group and of each place
// within a group. The second least score differs from the least in its group or in its place, so it shows
// among those minima. That costs two comparisons a score, where keeping the two least outright costs five.
struct LeastReader {
  static constexpr int GROUP = 8;
  const Least& least;
  i64 first;  // in `least`, of the item's first row
  int live;   // rows
  Nearest<float> groups[OWN_ROWS];
  float places[OWN_ROWS][GROUP];

  DEV LeastReader(const Least& out, i64 at, int rows) : least(out), first(at), live(rows) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      UNROLL for (int place = 0; place < GROUP; place++) places[r][place] = INF;
  }

  DEV void see(Products& scores, int first_label) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      UNROLL for (int group = 0; group < OWN_COLUMNS; group += GROUP) {
        float lowest = scores.at(r, group);
        UNROLL for (int place = 0; place < GROUP; place++) {
          places[r][place] = fminf(places[r][place], scores.at(r, group + place));
          if (place) lowest = fminf(lowest, scores.at(r, group + place));
        }
        groups[r].see_later(lowest, first_label + 4 * group);
      }
  }

  DEV void finish() {
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      Nearest<float> nearest;
      UNROLL for (int place = 0; place < GROUP; place++) nearest.see_later(places[r][place], place);
      nearest.second = fminf(nearest.second, groups[r].second);
      nearest.label = groups[r].label + own_column(nearest.label);
      nearest.merge_lanes(4);
      if (threadIdx.x % 4 || own_row(r) >= live) continue;
      least.best[first + own_row(r)] = nearest.best;
      least.second[first + own_row(r)] = nearest.second;
      least.labels[first + own_row(r)] = nearest.label;
    }
  }
};

KERNEL(2) filter(Frame frame, Centroids centroids, Rounded rounded, Work work, Slicing slicing, Least least) {
  SHARED(Stages, stages, 101376);
  Items items(slicing, centroids, work.lengths[OPEN]);
  sweep(stages, items, list_of(work, OPEN), frame.chunks, rounded, centroids, [&](const Item& item) {
    return LeastReader(least, item.slice * work.room + item.start, items.length - item.start);
  });
}

// What float64 rounding, in the reference and here, can add to or take from a score.
DEV double margin(const Frame& frame, double row_square, double score) {
  return frame.relative * (row_square + 2 * fabs(score)) + frame.underflow * frame.scale * frame.scale;
}

// A centroid that scores more than this is farther, by the reference, than one whose true score is `greatest`.
DEV float cut_above(const Frame& frame, double row_square, double greatest) {
  return __double2float_ru(greatest + margin(frame, row_square, greatest));
}

// The squared distance, in the data's own units, that a score stands for once a margin is added or taken.
DEV double square_of(const Frame& frame, double row_square, double score, int direction) {
  double in_frame = row_square + 2 * (score + direction * margin(frame, row_square, score));
  return in_frame / (frame.scale * frame.scale);
}

// Decide a row if no other centroid's least score reaches the greatest that the best one can have.
KERNEL(1) judge(Frame frame, Centroids centroids, Rounded rounded, State state, Work work, Slicing slicing,
                Least least, Report report) {
  Items items(slicing, centroids, work.lengths[OPEN]);
  for (i64 at = thread_number(); at < items.length; at += thread_count()) {
    Nearest<float> nearest;
    for (i64 part = at; part < items.slices * work.room; part += work.room) {
      nearest.see_later(least.best[part], least.labels[part]);
      nearest.second = fminf(nearest.second, least.second[part]);
    }
    int row = list_of(work, OPEN)[at];
    bool tied = nearest.second == nearest.best;
    double factor = tied ? largest(report, FACTOR) : centroids.terms[2 * nearest.label + 1];
    double slack = tied ? largest(report, SLACK) : centroids.slack[nearest.label];
    double square = rounded.squares[row], bound = rounded.factors[row] * factor;
    double greatest = nearest.best + 2 * bound + slack;
    float cut = cut_above(frame, square, greatest);
    if (nearest.second > cut) {
      decide(frame, state, work, row, nearest.label, square_of(frame, square, greatest, +1),
             square_of(frame, square, nearest.second, -1));
    } else if (cut < FAR_SCORE / 2) {  // so that padding is never a candidate
      u32 place = push(work, UNSURE, row);
      work.cuts[place] = cut, work.found[place] = 0;
    } else {
      push(work, CROWDED, row);
    }
  }
}

struct CandidateReader {
  const Work& work;
  int start;
  float cuts[OWN_ROWS];

  DEV CandidateReader(const Work& lists, int first, int length) : work(lists), start(first) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++)
      cuts[r] = start + own_row(r) < length ? work.cuts[start + own_row(r)] : -INF;
  }

  DEV void see(Products& scores, int first_label) {
    UNROLL for (int r = 0; r < OWN_ROWS; r++) {
      u32 close = 0;
      UNROLL for (int i = 0; i < OWN_COLUMNS; i++)
        if (scores.at(r, i) <= cuts[r]) close |= 1u << i;
      for (i64 at = start + own_row(r); close; close &= close - 1) {
        u32 place = atomicAdd(work.found + at, 1u);
        if (place >= work.most) break;
        work.candidates[at * work.most + place] = first_label + own_column(__ffs(close) - 1);
      }
    }
  }

  DEV void finish() {}
};

// Score the unsure rows again to learn their candidates.
KERNEL(2) shortlist(Frame frame, Centroids centroids, Rounded rounded, Work work, Slicing slicing) {
  SHARED(Stages, stages, 101376);
  Items items(slicing, centroids, work.lengths[UNSURE]);
  sweep(stages, items, list_of(work, UNSURE), frame.chunks, rounded, centroids,
        [&](const Item& item) { return CandidateReader(work, item.start, items.length); });
}

// Compare each unsure row with its candidates in float64.
KERNEL(1) recheck(Rows rows, Frame frame, Centroids centroids, Rounded rounded, State state, Work work) {
  constexpr int lanes = 2;  // as many as most rows have candidates
  each_item(work.lengths[UNSURE], lanes, [&](i64 at, int lane, bool live) {
    int row = list_of(work, UNSURE)[at], found = work.found[at];
    bool crowded = found > CANDIDATES;
    Nearest<double> nearest;
    for (int place = lane; place < found && !crowded; place += lanes) {
      int label = work.candidates[at * CANDIDATES + place];
      const Real* centroid = centroids.values + label * rows.dims;
      nearest.see(squared_distance(rows.values + row * rows.dims, centroid, rows.dims), label);
    }
    nearest.merge_lanes(lanes);
    if (!live || lane) return;
    double others = square_of(frame, rounded.squares[row], work.cuts[at], -1);
    if (crowded) push(work, CROWDED, row);
    else decide(frame, state, work, row, nearest.label, nearest.best, fmin(nearest.second, others));
  });
}
