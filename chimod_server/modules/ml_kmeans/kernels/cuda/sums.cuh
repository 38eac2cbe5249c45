// The kernels that keep the clusters' exact sums, and turn them into the next centroids.
#pragma once
#include "records.cuh"

// Take each moved row out of its old cluster's sums and add it to the new one's, by add(sum, part). `sums`
// holds the `width` columns from `first`; counts and weights go with column 0.
template <class Add>
DEV void move_columns(const Rows& rows, const State& state, const Work& work, const Sums& sums, int first,
                      int width, Add add) {
  int lanes = lanes_for(width);
  each_item(work.lengths[MOVED], lanes, [&](i64 item, int lane, bool live) {
    if (!live) return;
    int row = list_of(work, MOVED)[item], from = work.left[item], to = state.labels[row];
    double weight = rows.weights ? rows.weights[row] : 1;
    auto move = [&](double term, const double* magic, int limbs, i64 stride, u64* sum) {
      u64* old_sum = from < 0 ? nullptr : sum + from * stride * limbs;
      move_term(term, magic, limbs, stride, old_sum, sum + to * stride * limbs, add);
    };
    const Real* point = rows.values + row * rows.dims + first;
    for (int start = lane; sums.limbs && start < width; start += 4 * lanes) {
      Real values[4];  // all four loads are on their way before the first is needed
      UNROLL for (int i = 0; i < 4; i++) values[i] = start + i * lanes < width ? point[start + i * lanes] : 0;
      UNROLL for (int i = 0; i < 4; i++)
        move(weight * values[i], sums.magic, sums.limbs, width, sums.values + start + i * lanes);
    }
    if (lane || first) return;
    if (rows.weights) move(weight, sums.mass_magic, sums.mass_limbs, 1, sums.mass);
    add(sums.counts + to, 1);
    if (!sums.changed[to]) sums.changed[to] = 1;
    if (from < 0) return;
    add(sums.counts + from, ~0ull);
    if (!sums.changed[from]) sums.changed[from] = 1;
  });
}

DEV void report_lengths(const Work& work, const Report& report) {
  if (thread_number() < LISTS) report.lengths[thread_number()] += work.lengths[thread_number()];
}

// With many centroids, few rows meet at one sum.
KERNEL(1) move_rows(Rows rows, State state, Work work, Sums sums, Report report) {
  report_lengths(work, report);
  move_columns(rows, state, work, sums, 0, rows.dims, [](u64* sum, u64 part) { atomicAdd(sum, part); });
}

constexpr int BLOCK_SUMS = 3072;
struct BlockSums { u64 words[BLOCK_SUMS]; };

struct Slab {
  i64 clusters;
  i64 columns;  // whose sums fit in BlockSums, beside the counts and the weights
};

// Shared memory adds only 32 bits atomically, so the carry is sent on by hand.
DEV void add_shared(u64* sum, u64 part) {
  u32 low = part, before = atomicAdd((u32*)sum, low), high = (part >> 32) + (before + low < low);
  if (high) atomicAdd((u32*)sum + 1, high);
}

// With few centroids, a block gathers its rows' sums by itself, a slab of columns at a time.
KERNEL(1) gather_rows(Rows rows, State state, Work work, Sums sums, Report report, Slab slab) {
  SHARED(BlockSums, own, 24576);
  report_lengths(work, report);
  if (blockIdx.x * (THREADS / 32) >= work.lengths[MOVED]) return;
  int k = slab.clusters, masses = k * sums.mass_limbs;
  Sums local = sums;
  local.counts = own.words, local.mass = own.words + k, local.values = own.words + k + masses;
  for (int at = threadIdx.x; at < BLOCK_SUMS; at += THREADS) own.words[at] = 0;
  auto flush = [](u64* from, u64* to) {
    if (*from) atomicAdd(to, *from), *from = 0;
  };
  for (int first = 0; first < rows.dims; first += slab.columns) {
    int width = min(slab.columns, rows.dims - first);
    __syncthreads();  // the sums are zero
    move_columns(rows, state, work, local, first, width, [](u64* sum, u64 part) { add_shared(sum, part); });
    __syncthreads();  // the sums are whole
    for (int at = threadIdx.x; at < k * sums.limbs * width; at += THREADS)
      flush(local.values + at, sums.values + at / width * rows.dims + first + at % width);
  }
  for (int at = threadIdx.x; at < k; at += THREADS) flush(local.counts + at, sums.counts + at);
  for (int at = threadIdx.x; at < masses; at += THREADS) flush(local.mass + at, sums.mass + at);
}

// One iteration's share of a FusedLimits, in assigner.py one folder up.
struct Iteration {
  i64 first;     // if set: clusters that have not changed need their means too
  i64 last;      // if set: the host finishes it
  double shift;
  i64 filled;
  i64 unit;
  i64 most_unsure;  // beyond these, the host may want a better frame
  i64 most_crowded;
  u64* moves;    // gets the rows that moved, if the card finishes it
};

// Once a pass, when the card has summed all the rows. A cluster that weighs nothing keeps its centroid.
KERNEL(1) divide_sums(Centroids centroids, Sums sums, Report report, Iteration iteration) {
  if (*report.stopped) return;
  int dims = centroids.dims;
  for (u32 at = thread_number(); at < centroids.count * dims; at += thread_count()) {
    i64 label = at / dims;
    if (!iteration.first && !sums.changed[label]) continue;
    double mass = sums.counts[label];
    if (sums.mass_limbs)
      mass = quotient<double>(sums.mass + label * sums.mass_limbs, sums.mass_magic, sums.mass_limbs, 1, 1);
    if (mass == 0) continue;
    const u64* sum = sums.values + label * sums.limbs * dims + at % dims;
    Real mean = quotient<Real>(sum, sums.magic, sums.limbs, dims, mass);
    centroids.next[at] = mean;
    if (mean != mean) *report.undecided = 1;
  }
}

// Only if the limits ask for it: scale the means to unit length, and look for reasons to stop.
KERNEL(1) check_means(Centroids centroids, Sums sums, Report report, Iteration iteration) {
  if (*report.stopped) return;
  each_item(centroids.count, 32, [&](i64 label, int lane, bool) {
    Real* mean = centroids.next + label * centroids.dims;
    // The shuffle makes sure that every lane has read the mean before any overwrites it.
    double length = iteration.unit ? across(length_of(mean, centroids.dims), 1) : 1, square = 0;
    if (!length) *report.undecided = 1;
    for (int column = lane; column < centroids.dims; column += 32) {
      mean[column] = mean[column] / length;
      square = plus_square(square, mean[column], centroids.values[label * centroids.dims + column]);
    }
    square = group_sum(square, 32);
    if (lane) return;
    if (square) atomicAdd(report.shift, square);
    if (!sums.counts[label]) *report.empty = 1;
  });
}

// Let the next pass run from the means, or stop. Stopping when in doubt is safe: the host then decides.
KERNEL(1) finish_iteration(Report report, Iteration iteration) {
  if (thread_number() || *report.stopped) return;
  constexpr double ANY_ORDER = 1 - 1e-6;  // covers the rounding of the shift, here and on the host
  bool moving = report.lengths[MOVED] && *report.shift * ANY_ORDER > iteration.shift;
  bool unfinished = *report.undecided || (iteration.filled && *report.empty);
  bool slow = report.lengths[UNSURE] > iteration.most_unsure ||
              report.lengths[CROWDED] > iteration.most_crowded;
  if (iteration.last || !moving || unfinished || slow) {
    *report.stopped = 1;
    return;
  }
  *iteration.moves = report.lengths[MOVED];
  for (int list = 0; list < LISTS; list++) report.lengths[list] = 0;
  for (int which = 0; which < MAXIMA; which++) report.maxima[which] = 0;
  *report.empty = 0, *report.shift = 0;
}
