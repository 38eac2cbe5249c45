// One step of greedy k-means++. seeder.py, one folder up, defines its distances and its units.
#include "prelude.cuh"

constexpr int POINTS = 16;  // a new centre, and the candidates for the next
constexpr int RUN = 1024;   // rows that share a subtotal

struct Trial {
  const Real* points;  // (count, dims): a centre, and then candidates
  i64 count;
  double scale;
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
DEV void distances_to(const Real* row, const Trial& trial, int dims, Real* distances) {
  for (int column = 0; column < dims; column += WIDTH) {
    Columns<WIDTH> ours = *(const Columns<WIDTH>*)(row + column);
    UNROLL for (int point = 0; point < POINTS; point++) {
      if (point >= trial.count) break;
      Columns<WIDTH> theirs = *(const Columns<WIDTH>*)(trial.points + point * dims + column);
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
  u64 sums[POINTS] = {};
  double peak = 0;
  each_item(rows.count, 1, [&](i64 row, int, bool live) {
    Real distances[POINTS] = {};
    if (rows.dims % PACK) distances_to<1>(rows.values + row * rows.dims, trial, rows.dims, distances);
    else distances_to<PACK>(rows.values + row * rows.dims, trial, rows.dims, distances);

    i64 at = seeding.start + row;
    double weight = rows.weights ? rows.weights[row] : 1;
    Real nearest = live ? fmin(seeding.nearest[at], distances[0]) : 0;
    auto units_of = [&](Real distance) { return (u64)llrint(distance * weight * trial.scale); };
    u64 units = units_of(nearest);
    if (live) seeding.nearest[at] = nearest, seeding.units[at] = units;
    peak = fmax(peak, nearest * weight);
    sums[0] += units;
    UNROLL for (int point = 1; point < POINTS; point++)
      if (point < trial.count && distances[point] < nearest)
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
