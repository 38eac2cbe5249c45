// The arrays of one assigner, and the few steps that all its kernels share.
#pragma once
#include "exact.cuh"

// Where the filter stands, and how far it may err. docs/gpu.md derives the bound.
struct Frame {
  const double* origin;  // (dims,)
  double scale;          // a power of two
  i64 chunks;            // of CHUNK halves in a rounded point; 0 when there is no filter
  i64 parts;             // 3 if each value is split into two halves, for three products; otherwise 1
  double accumulation;   // relative error of a score, beyond the rounding of its inputs
  double balance;        // sets the two terms of the bound against each other
  double relative;       // error of a float64 squared distance, with room to spare
  double underflow;      // the same, absolute
};

struct Centroids {
  Real* values;        // (count, dims) those of this pass
  Real* before;        // those of the last
  Real* next;          // those of the next: the host's, or the means
  double* shifts;      // (count,) how far each has moved, at most
  u16* halves;         // (whole tiles, chunks, CHUNK) negated
  float* terms;        // (whole tiles, 2) the least half square, and the centroid's factor of the bound
  double* slack;       // (whole tiles,) twice the part of the bound that no row affects
  i64 count;
  i64 dims;
};

// The rows in the frame, as the tensor cores read them.
struct Rounded {
  u16* halves;      // (rows, chunks, CHUNK)
  double* squares;  // (rows,) squared length before rounding
  float* factors;   // (rows,) the row's factor of the bound
};

struct State {
  int* labels;    // (rows,) -1 at first
  double* upper;  // (rows,) the row's own centroid is no farther than this
  double* lower;  // (rows,) no other is nearer than this; 0 if nothing is known
};

// Each kernel hands the rows that it cannot finish to the next, in a list.
enum List { OPEN, UNSURE, CROWDED, MOVED, LISTS };

struct Work {
  u32* lengths;  // (LISTS,)
  int* rows;     // (LISTS, room)
  float* cuts;   // beside UNSURE: only a centroid that scores this or less can be the nearest
  u32* found;    // beside UNSURE: how many do
  int* candidates;  // beside UNSURE, (room, most): the first of those
  int* left;     // beside MOVED: the label that the row had
  i64 room;
  i64 most;
};
constexpr int CANDIDATES = 32;  // `most`, where only the nearest centroid is sought

// What the host reads when it waits. It is zero at the start of a pass.
struct Report {
  u64* lengths;      // (LISTS,) over the whole pass
  u64* maxima;       // (MAXIMA,) over the centroids, as the bits of doubles
  u64* undecided;    // not 0 if some mean is left for the host to work out
  u64* empty;        // not 0 if some cluster has no row
  double* shift;     // the squared distances from the centroids to the means, added in any order
  u64* stopped;      // not 0 once the host must look: the passes that are still queued then do nothing
};
enum Maximum { SHIFT, FACTOR, SLACK, MAXIMA };

// Doubles that are not negative order as their bits do.
DEV void note_maximum(const Report& report, Maximum which, double value) {
  u64 bits = __double_as_longlong(value);
  if (bits > report.maxima[which]) atomicMax(report.maxima + which, bits);
}
DEV double largest(const Report& report, Maximum which) { return __longlong_as_double(report.maxima[which]); }

struct Sums {
  u64* counts;  // (k,)
  u64* values;  // (k, limbs, dims)
  u64* mass;    // (k, mass_limbs)
  u32* changed;  // (k,) not 0 if the cluster has gained or lost a row in this pass
  const double* magic;
  const double* mass_magic;
  i64 limbs;
  i64 mass_limbs;
};

DEV int* list_of(const Work& work, List list) { return work.rows + list * work.room; }

DEV u32 push(const Work& work, List list, int row) {
  u32 slot = atomicAdd(work.lengths + list, 1u);
  list_of(work, list)[slot] = row;
  return slot;
}

// Bounds on a true distance from its computed square, or on a computed square's root from the true square.
DEV double above_square(const Frame& frame, double square) {
  return square * (1 + frame.relative) + frame.underflow;
}
DEV double below_square(const Frame& frame, double square) {
  return fmax(square * (1 - frame.relative) - frame.underflow, 0.0);
}
DEV double above(const Frame& frame, double square) { return sqrt(above_square(frame, square)); }
DEV double below(const Frame& frame, double square) { return sqrt(below_square(frame, square)); }

// Give a row its label, with squared distances that its own centroid is within and all others are beyond.
DEV void decide(const Frame& frame, const State& state, const Work& work, int row, int label, double within,
                double beyond) {
  state.upper[row] = above(frame, within);
  state.lower[row] = below(frame, beyond);
  int was = state.labels[row];
  if (was == label) return;
  state.labels[row] = label;
  work.left[push(work, MOVED, row)] = was;
}

// The two least values seen, and whose the least is. The lowest label wins a tie.
template <class T>
struct Nearest {
  T best = INF, second = INF;
  int label = 0;

  DEV void see(T value, int whose) {
    second = fmin(second, fmax(best, value));
    if (value < best || (value == best && whose < label)) best = value, label = whose;
  }

  // For labels that only ascend.
  DEV void see_later(T value, int whose) {
    second = fmin(second, fmax(best, value));
    if (value < best) label = whose;
    best = fmin(best, value);
  }

  DEV void merge_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      T other_second = across(second, distance), other_best = across(best, distance);
      see(other_best, across(label, distance));
      second = fmin(second, other_second);
    }
  }
};
