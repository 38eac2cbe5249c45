// One pass of Lloyd's loop over some rows. The kernels run in this order, each on what the last left over.
#include "sweep.cuh"

// Once a pass: how far each centroid has moved, and its halves.
KERNEL(1) prepare_centroids(Frame frame, Centroids centroids, Report report) {
  each_item(centroids.count, POINT_LANES, [&](i64 label, int lane, bool live) {
    double square = 0;
    for (i64 at = label * centroids.dims + lane; at < (label + 1) * centroids.dims; at += POINT_LANES)
      square = plus_square(square, centroids.values[at], centroids.before[at]);
    double shift = above(frame, group_sum(square, POINT_LANES));
    if (!live || lane) return;
    centroids.shifts[label] = shift;
    atomicMax(report.largest_shift, (u64)__double_as_longlong(shift));  // these order as their bits do
  });
  if (!frame.chunks) return;
  each_item((centroids.count + TILE - 1) / TILE * TILE, POINT_LANES,
            [&](i64 label, int lane, bool) { round_centroid(frame, centroids, label, lane); });
}

// Move each row's bounds with the centroids, and list the rows whose label they no longer prove.
KERNEL(1) open_rows(Rows rows, Frame frame, Centroids centroids, State state, Work work, Report report) {
  double largest_shift = __longlong_as_double(*report.largest_shift);
  for (i64 row = thread_number(); row < rows.count; row += thread_count()) {
    double lower = (state.lower[row] - largest_shift) * (1 - frame.relative);
    if (lower > 0) {
      double upper = (state.upper[row] + centroids.shifts[state.labels[row]]) * (1 + frame.relative);
      if (above(frame, upper * upper) < below(frame, lower * lower)) {
        state.upper[row] = upper;
        state.lower[row] = lower;
        continue;
      }
    }
    push(work, frame.chunks ? OPEN : CROWDED, row);
  }
}

// Only in the first pass, if the card has room to keep the halves.
KERNEL(1) round_rows(Rows rows, Frame frame, Rounded rounded) {
  each_item(rows.count, POINT_LANES, [&](i64 row, int lane, bool live) {
    u16* halves = rounded.halves + row * frame.chunks * CHUNK;
    Squares squares = round_point(frame, rows.values + row * rows.dims, rows.dims, frame.scale, lane, halves);
    if (!live || lane) return;
    bool near = squares.whole <= FAR_ROW;
    rounded.squares[row] = near ? squares.whole : INF;
    rounded.factors[row] = near ? factor(frame, squares.kept, squares.lost) : 0;
  });
}

// What float64 rounding, in the reference and here, can add to or take from a score.
DEV double margin(const Frame& frame, double row_square, double score) {
  return frame.relative * (row_square + 2 * fabs(score)) + frame.underflow * frame.scale * frame.scale;
}

// The squared distance, in the data's own units, that a score stands for once a margin is added or taken.
DEV double square_of(const Frame& frame, double row_square, double score, int direction) {
  double in_frame = row_square + 2 * (score + direction * margin(frame, row_square, score));
  return in_frame / frame.scale / frame.scale;
}

// Decide a row if no other centroid's least score reaches the greatest that the best one can have.
DEV void judge(const Frame& frame, const Centroids& centroids, const Rounded& rounded, const State& state,
               const Work& work, int row, const Nearest<float>& nearest) {
  double square = rounded.squares[row];
  double bound = (double)rounded.factors[row] * centroids.terms[2 * nearest.label + 1];
  double greatest = nearest.best + 2 * bound + centroids.slack[nearest.label];
  float cut = __double2float_ru(greatest + margin(frame, square, greatest));
  if (nearest.second > cut)
    decide(frame, state, work, row, nearest.label, square_of(frame, square, greatest, +1),
           square_of(frame, square, nearest.second, -1));
  else if (cut < FAR_SCORE / 2)  // so that padding is never a candidate
    work.cuts[push(work, UNSURE, row)] = cut;
  else
    push(work, CROWDED, row);
}

typedef Batch<4> Wide;  // 64 rows a warp use each centroid fragment four times

// Find each open row's two least scores.
KERNEL(2) filter(Frame frame, Centroids centroids, Rounded rounded, State state, Work work) {
  SHARED(Wide, batch, 82944);
  i64 length = work.lengths[OPEN];
  for (i64 start = (i64)blockIdx.x * Wide::ROWS; start < length; start += (i64)gridDim.x * Wide::ROWS) {
    batch.take(list_of(work, OPEN), start, length);
    Nearest<float> nearest[Wide::OWN_ROWS];
    batch.sweep(frame, rounded, centroids, [&](Wide::Scores& scores, int tile) {
      UNROLL for (int r = 0; r < Wide::OWN_ROWS; r++) {
        float before = nearest[r].best;
        UNROLL for (int i = 0; i < OWN_COLUMNS; i++) {
          // The score's last four bits carry its column, which saves a comparison and a move.
          float score = __uint_as_float(and_or(__float_as_uint(Wide::score_of(scores, r, i)), ~15u, i));
          nearest[r].second = fminf(nearest[r].second, fmaxf(nearest[r].best, score));
          nearest[r].best = fminf(nearest[r].best, score);
        }
        if (nearest[r].best < before) nearest[r].label = tile;
      }
    });
    UNROLL for (int first = 0; first < Wide::OWN_ROWS; first += 4) {
      Nearest<float> mine;  // the lanes of a quad judge one row each
      UNROLL for (int r = first; r < first + 4; r++) {
        nearest[r].label += own_column(__float_as_uint(nearest[r].best) % OWN_COLUMNS);
        nearest[r].merge_lanes(4);
        if (r % 4 == threadIdx.x % 4) mine = nearest[r];
      }
      int slot = Wide::own_slot(first + threadIdx.x % 4);
      if (start + slot < length) judge(frame, centroids, rounded, state, work, batch.rows[slot], mine);
    }
  }
}

typedef Batch<2> Narrow;  // a row for each thread
constexpr int CANDIDATES = 32;

struct Shortlists {
  Narrow batch;
  int labels[CANDIDATES][Narrow::ROWS];
  int lengths[Narrow::ROWS];
  float rest[Narrow::ROWS];  // the least score of a centroid that is not listed
};

DEV void shortlist(Shortlists& lists, const Frame& frame, const Centroids& centroids, const Rounded& rounded,
                   const float* cuts, i64 live) {
  float cut[Narrow::OWN_ROWS], rest[Narrow::OWN_ROWS];
  UNROLL for (int r = 0; r < Narrow::OWN_ROWS; r++) {
    cut[r] = Narrow::own_slot(r) < live ? cuts[Narrow::own_slot(r)] : -INF;
    rest[r] = INF;
  }
  lists.batch.sweep(frame, rounded, centroids, [&](Narrow::Scores& scores, int tile) {
    UNROLL for (int r = 0; r < Narrow::OWN_ROWS; r++) {
      u32 close = 0;
      UNROLL for (int i = 0; i < OWN_COLUMNS; i++) {
        float score = Narrow::score_of(scores, r, i);
        if (score <= cut[r]) close |= 1 << i;
        else rest[r] = fminf(rest[r], score);
      }
      for (int slot = Narrow::own_slot(r); close; close &= close - 1) {
        int place = atomicAdd(lists.lengths + slot, 1);
        if (place < CANDIDATES) lists.labels[place][slot] = tile + own_column(__ffs(close) - 1);
      }
    }
  });
  UNROLL for (int r = 0; r < Narrow::OWN_ROWS; r++) {
    for (int distance = 1; distance < 4; distance *= 2) rest[r] = fminf(rest[r], across(rest[r], distance));
    if (threadIdx.x % 4 == 0) lists.rest[Narrow::own_slot(r)] = rest[r];
  }
}

// Score the unsure rows again to learn their few candidates, and compare only those in float64.
KERNEL(3) recheck(Rows rows, Frame frame, Centroids centroids, Rounded rounded, State state, Work work) {
  SHARED(Shortlists, lists, 67072);
  i64 length = work.lengths[UNSURE];
  int slot = threadIdx.x;
  for (i64 start = (i64)blockIdx.x * Narrow::ROWS; start < length; start += (i64)gridDim.x * Narrow::ROWS) {
    lists.lengths[slot] = 0;
    lists.batch.take(list_of(work, UNSURE), start, length);
    shortlist(lists, frame, centroids, rounded, work.cuts + start, length - start);
    __syncthreads();  // the lists are complete
    if (start + slot >= length) continue;
    int row = lists.batch.rows[slot];
    if (lists.lengths[slot] > CANDIDATES) {
      push(work, CROWDED, row);
      continue;
    }
    Nearest<double> nearest;
    for (int place = 0; place < lists.lengths[slot]; place++) {
      int label = lists.labels[place][slot];
      const Real* centroid = centroids.values + label * rows.dims;
      nearest.see(squared_distance(rows.values + row * rows.dims, centroid, rows.dims), label);
    }
    double rest = square_of(frame, rounded.squares[row], fminf(lists.rest[slot], FAR_SCORE), -1);
    decide(frame, state, work, row, nearest.label, nearest.best, fmin(nearest.second, rest));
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

// Take each moved row out of its old cluster's sums and add it to the new one's.
KERNEL(1) move_rows(Rows rows, State state, Work work, Sums sums, Report report) {
  if (thread_number() < LISTS) report.lengths[thread_number()] += work.lengths[thread_number()];
  int lanes = 1;
  while (lanes < min(rows.dims, 32ll)) lanes *= 2;
  each_item(work.lengths[MOVED], lanes, [&](i64 item, int lane, bool live) {
    if (!live) return;
    int row = list_of(work, MOVED)[item], from = work.left[item], to = state.labels[row];
    double weight = rows.weights ? rows.weights[row] : 1;
    auto move = [&](double term, const double* magic, int limbs, i64 width, u64* sum) {
      u64* old_sum = from < 0 ? nullptr : sum + from * width * limbs;
      move_term(term, magic, limbs, width, old_sum, sum + to * width * limbs);
    };
    const Real* point = rows.values + row * rows.dims;
    for (int column = lane; column < rows.dims; column += lanes)
      move(weight * point[column], sums.magic, sums.limbs, rows.dims, sums.values + column);
    if (lane) return;
    if (rows.weights) move(weight, sums.mass_magic, sums.mass_limbs, 1, sums.mass);
    atomicAdd(sums.counts + to, 1ull);
    report.changed[to] = 1;
    if (from < 0) return;
    atomicAdd(sums.counts + from, ~0ull);
    report.changed[from] = 1;
  });
}

// Once a pass, when the card has summed all the rows. A cluster that weighs nothing is left alone.
KERNEL(1) divide_sums(Centroids centroids, Sums sums, Report report) {
  i64 dims = centroids.dims;
  for (i64 at = thread_number(); at < centroids.count * dims; at += thread_count()) {
    i64 label = at / dims;
    double mass = sums.counts[label];
    if (sums.mass_limbs)
      mass = quotient<double>(sums.mass + label * sums.mass_limbs, sums.mass_magic, sums.mass_limbs, 1, 1);
    if (mass == 0) continue;
    const u64* sum = sums.values + label * sums.limbs * dims + at % dims;
    Real mean = quotient<Real>(sum, sums.magic, sums.limbs, dims, mass);
    sums.means[at] = mean;
    if (mean != mean) *report.doubts = 1;
  }
}

struct Output {
  double* values;
};

// Each row's squared distance to its own centroid, and the exact sum of those times the weights.
KERNEL(1) measure_rows(Rows rows, Centroids centroids, State state, Report report, Output distances) {
  each_item(rows.count, 1, [&](i64 row, int, bool live) {
    const Real* centroid = centroids.values + state.labels[row] * rows.dims;
    double square = squared_distance(rows.values + row * rows.dims, centroid, rows.dims);
    if (live) distances.values[row] = square;
    accumulate(report.accumulator, !live ? 0 : rows.weights ? rows.weights[row] * square : square);
  });
}
