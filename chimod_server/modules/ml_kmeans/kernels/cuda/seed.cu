// One step of greedy k-means++. seeder.py, one folder up, defines its distances and its units.
#include "growth.cuh"

constexpr int POINTS = 16;  // a new centre, and the candidates for the next
constexpr int RUN = 1024;   // rows that share a subtotal

struct Trial {
  Real* points;  // (count, dims): a centre, and then candidates
  u64* count;    // 0 once there is nothing left to do
  double* scale;
  u64* outcome;  // (POINTS + 1,): the total, each candidate's gain, and last the bits of the peak
};

struct Seeding {
  Real* nearest;   // (all rows,)
  u64* units;      // (all rows,) of `nearest`
  u64* subtotals;  // of `units`
  i64 start;       // the first of the rows at hand
  i64 count;       // of all rows
};

// The row is read once for all the points, WIDTH columns to a load.
template <int WIDTH>
DEV void distances_to(const Real* row, const Real* points, int count, int dims, Real* distances) {
  for (int column = 0; column < dims; column += WIDTH) {
    Columns<WIDTH> ours = *(const Columns<WIDTH>*)(row + column);
    UNROLL for (int point = 0; point < POINTS; point++) {
      if (point >= count) break;
      Columns<WIDTH> theirs = *(const Columns<WIDTH>*)(points + point * dims + column);
      UNROLL for (int i = 0; i < WIDTH; i++) {
        Real gap = ours.value[i] - theirs.value[i];
        distances[point] = fma(gap, gap, distances[point]);
      }
    }
  }
}

DEV void add_warp(u64* total, u64 part) {
  part = group_sum(part, 32);
  if (part && threadIdx.x % 32 == 0) atomicAdd(total, part);
}

// Bring `nearest` up to date with the centre, and add up what each candidate would take off it.
KERNEL(4) try_points(Rows rows, Trial trial, Seeding seeding) {
  int count = *trial.count;
  if (!count) return;
  u64 sums[POINTS] = {};
  double peak = 0, scale = *trial.scale;
  each_item(rows.count, 1, [&](i64 row, int, bool live) {
    Real distances[POINTS] = {};
    const Real* values = rows.values + row * rows.dims;
    if (rows.dims % PACK) distances_to<1>(values, trial.points, count, rows.dims, distances);
    else distances_to<PACK>(values, trial.points, count, rows.dims, distances);

    i64 at = seeding.start + row;
    double weight = rows.weights ? rows.weights[row] : 1;
    Real nearest = live ? fmin(seeding.nearest[at], distances[0]) : 0;
    auto units_of = [&](Real distance) { return (u64)llrint(distance * weight * scale); };
    u64 units = units_of(nearest);
    if (live) seeding.nearest[at] = nearest, seeding.units[at] = units;
    peak = fmax(peak, nearest * weight);
    sums[0] += units;
    UNROLL for (int point = 1; point < POINTS; point++)
      if (point < count && distances[point] < nearest)
        sums[point] += units_of(nearest - distances[point]);

    i64 run = (seeding.start + row / 32 * 32) / RUN;  // a warp's rows lie in this run and the next
    add_warp(seeding.subtotals + run, at / RUN == run ? units : 0);
    add_warp(seeding.subtotals + run + 1, at / RUN == run ? 0 : units);
  });
  UNROLL for (int point = 0; point < POINTS; point++) add_warp(trial.outcome + point, sums[point]);
  for (int distance = 1; distance < 32; distance *= 2) peak = fmax(peak, across(peak, distance));
  if (threadIdx.x % 32 == 0) atomicMax(trial.outcome + POINTS, (u64)__double_as_longlong(peak));
}

// A warp finds the first value whose running sum exceeds `target`, which loses the values before it.
DEV i64 first_beyond(const u64* values, i64 count, u64& target) {
  int lane = threadIdx.x % 32;
  for (i64 start = 0; start < count; start += 32) {
    u64 value = start + lane < count ? values[start + lane] : 0, running = value, total = value;
    for (int distance = 1; distance < 32; distance *= 2) {
      u64 other = across(total, distance);
      running += lane & distance ? other : 0;
      total += other;
    }
    bool passed = running <= target;
    if (total > target) {
      target -= group_sum(passed ? value : 0, 32);
      return start + group_sum((int)passed, 32);
    }
    target -= total;
  }
  return count - 1;
}

struct Targets {
  u64* values;  // (count,) each is replaced by its row
  i64 count;
};

KERNEL(1) locate(Seeding seeding, Targets targets) {
  each_item(targets.count, 32, [&](i64 item, int lane, bool) {
    u64 target = targets.values[item];
    i64 start = RUN * first_beyond(seeding.subtotals, (seeding.count + RUN - 1) / RUN, target);
    i64 row = start + first_beyond(seeding.units + start, min(seeding.count - start, (i64)RUN), target);
    if (!lane) targets.values[item] = row;
  });
}

struct Growth {
  Real* centres;  // (k, dims)
  u64* found;     // centres so far
  u64* step;
  i64 k;
  i64 dims;
  i64 seed;
};

// After a trial, one block makes the winner a centre, and draws the targets of the next candidates.
KERNEL(1) choose_centre(Trial trial, Growth growth, Seeding seeding, Targets targets) {
  if (blockIdx.x || !*trial.count) return;
  u64 total = trial.outcome[0], found = *growth.found, step = *growth.step + 1;
  double next_scale = scale_for(__longlong_as_double(trial.outcome[POINTS]), seeding.count);
  Decision decision = decide(total, trial.outcome + 1, *trial.count - 1, *trial.scale, next_scale, found);
  __syncthreads();  // all have read what is overwritten below
  if (decision.winner >= 0) {
    const Real* winner = trial.points + (1 + decision.winner) * growth.dims;
    for (int column = threadIdx.x; column < growth.dims; column += THREADS)
      growth.centres[found * growth.dims + column] = trial.points[column] = winner[column];
    found++;
  }
  if (threadIdx.x <= POINTS) trial.outcome[threadIdx.x] = 0;
  if (threadIdx.x < targets.count)
    targets.values[threadIdx.x] = total ? draw_target(derived(growth.seed, step), threadIdx.x, total) : 0;
  if (threadIdx.x) return;
  *growth.found = found, *growth.step = step, *trial.scale = next_scale;
  *trial.count = decision.wanted == FINISHED || found == growth.k ? 0 : 1 + decision.wanted;
}

// The located rows that are among those at hand become the next candidates.
KERNEL(1) take_candidates(Rows rows, Trial trial, Seeding seeding, Targets targets) {
  for (int candidate = blockIdx.x; candidate + 1 < *trial.count; candidate += gridDim.x) {
    i64 row = targets.values[candidate] - seeding.start;
    if (row < 0 || row >= rows.count) continue;
    for (int column = threadIdx.x; column < rows.dims; column += THREADS)
      trial.points[(1 + candidate) * rows.dims + column] = rows.values[row * rows.dims + column];
  }
}
