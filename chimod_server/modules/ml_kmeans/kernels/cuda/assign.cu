// One pass of Lloyd's loop over some rows. docs/gpu.md lists the kernels in the order that they run.
#include "filter.cuh"
#include "ranking.cuh"
#include "sums.cuh"

// Once a pass: take up the next centroids, and work out how far each has moved, and its halves.
KERNEL(1) prepare_centroids(Frame frame, Centroids centroids, Sums sums, Report report) {
  if (*report.stopped) return;
  each_item(centroids.count, 32, [&](i64 label, int lane, bool) {
    double square = 0;
    for (i64 at = label * centroids.dims + lane; at < (label + 1) * centroids.dims; at += 32) {
      Real before = centroids.values[at], now = centroids.next[at];
      centroids.before[at] = before, centroids.values[at] = now;
      square = plus_square(square, now, before);
    }
    double shift = above(frame, group_sum(square, 32));
    if (lane) return;
    centroids.shifts[label] = shift, sums.changed[label] = 0;
    note_maximum(report, SHIFT, shift);
  });
  if (!frame.chunks) return;
  each_item((centroids.count + TILE - 1) / TILE * TILE, POINT_LANES,
            [&](i64 label, int lane, bool) { round_centroid(frame, centroids, report, label, lane); });
}

// Move a row's bounds with the centroids. True if they still prove its label.
DEV bool is_proven(const Frame& frame, const Centroids& centroids, const State& state, const Report& report,
                   i64 row, double& upper, double& lower) {
  lower = (state.lower[row] - largest(report, SHIFT)) * (1 - frame.relative);
  if (!(lower > 0)) return false;
  upper = (state.upper[row] + centroids.shifts[state.labels[row]]) * (1 + frame.relative);
  return above_square(frame, upper * upper) < below_square(frame, lower * lower);
}

// List the rows whose label is not proven.
KERNEL(1) open_rows(Rows rows, Frame frame, Centroids centroids, State state, Work work, Report report) {
  if (*report.stopped) return;
  for (i64 row = thread_number(); row < rows.count; row += thread_count()) {
    double upper, lower;
    if (is_proven(frame, centroids, state, report, row, upper, lower))
      state.upper[row] = upper, state.lower[row] = lower;
    else
      push(work, frame.chunks ? OPEN : CROWDED, row);
  }
}

struct Marks {
  u8* open;  // (count,)
  i64 count;
};

// Tell the host which rows `open_rows` will list, so that it need send no others.
KERNEL(1) mark_rows(Frame frame, Centroids centroids, State state, Report report, Marks marks) {
  for (i64 row = thread_number(); row < marks.count; row += thread_count()) {
    double upper, lower;
    marks.open[row] = !*report.stopped && !is_proven(frame, centroids, state, report, row, upper, lower);
  }
}

// Compare with every centroid in float64: all open rows where there is no filter, else those it gave up on.
KERNEL(1) compare_all(Rows rows, Frame frame, Centroids centroids, State state, Work work) {
  i64 length = work.lengths[CROWDED];
  int lanes = 1;
  while (lanes < min(centroids.count, 32ll) && length * lanes < thread_count()) lanes *= 2;
  each_item(length, lanes, [&](i64 item, int lane, bool live) {
    int row = list_of(work, CROWDED)[item];
    const Real* point = rows.values + row * rows.dims;
    Nearest<double> nearest;
    for (int label = lane; label < centroids.count; label += lanes)
      nearest.see(squared_distance(point, centroids.values + label * rows.dims, rows.dims), label);
    nearest.merge_lanes(lanes);
    if (live && !lane) decide(frame, state, work, row, nearest.label, nearest.best, nearest.second);
  });
}

struct Output {
  double* distances;  // (rows,)
  u64* accumulator;   // of the objective
};

// Each row's squared distance to its own centroid, and the exact sum of those times the weights.
KERNEL(1) measure_rows(Rows rows, Centroids centroids, State state, Output output) {
  each_item(rows.count, 1, [&](i64 row, int, bool live) {
    const Real* centroid = centroids.values + state.labels[row] * rows.dims;
    double square = squared_distance(rows.values + row * rows.dims, centroid, rows.dims);
    if (live) output.distances[row] = square;
    accumulate(output.accumulator, !live ? 0 : rows.weights ? rows.weights[row] * square : square);
  });
}
