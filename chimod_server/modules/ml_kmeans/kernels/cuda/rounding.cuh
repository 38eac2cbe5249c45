// Rows and centroids in half precision, each with its own factor of the error bound.
#pragma once
#include "records.cuh"

constexpr int CHUNK = 64;  // columns that the filter multiplies between two barriers
constexpr int TILE = 64;   // centroids that it scores at a time
constexpr int POINT_LANES = 8;

// Float32 scores stay finite for points within these squared lengths. A row beyond is left to float64. A
// centroid beyond scores FAR_SCORE, which is less than its true score for any row within.
constexpr double FAR_ROW = 0x1p80, FAR_CENTROID = 0x1p100;
constexpr float FAR_SCORE = 0x1p98f;
constexpr double TINY_SCORE = 0x1p-60;  // covers whatever underflows in float32

// Squared lengths of a point in the frame, of its halves, and of the difference.
struct Squares { double whole, kept, lost; };

// A group of POINT_LANES lanes rounds one point. Columns from `dims` on are zero.
DEV Squares round_point(const Frame& frame, const Real* point, int dims, double scale, int lane,
                        u16* halves) {
  Squares squares = {0, 0, 0};
  _Pragma("unroll 4")
  for (int pair = lane; pair < frame.chunks * CHUNK / 2; pair += POINT_LANES) {
    u32 both = 0;
    UNROLL for (int i = 0; i < 2; i++) {
      int column = 2 * pair + i;
      double value = column < dims ? (point[column] - frame.origin[column]) * scale : 0;
      u16 half = to_half(fminf(fmaxf((float)value, -65504.f), 65504.f));
      if (!(half & 0x7c00)) half = 0;  // the model of the tensor cores does not cover subnormals
      double kept = from_half(half);
      squares.whole += value * value;
      squares.kept += kept * kept;
      squares.lost = plus_square(squares.lost, value, kept);
      both |= (u32)half << 16 * i;
    }
    ((u32*)halves)[pair] = both;
  }
  return {group_sum(squares.whole, POINT_LANES), group_sum(squares.kept, POINT_LANES),
          group_sum(squares.lost, POINT_LANES)};
}

// By Cauchy and Schwarz, factor(a, b) * factor(c, d) is at least sqrt(a d) + sqrt(b c).
DEV float factor(const Frame& frame, double length_square, double error_square) {
  return sqrt(length_square / frame.balance + error_square * frame.balance) * (1 + 2 * frame.accumulation);
}

DEV void round_centroid(const Frame& frame, const Centroids& centroids, i64 label, int lane) {
  bool padding = label >= centroids.count;
  const Real* point = centroids.values + (padding ? 0 : label * centroids.dims);
  u16* halves = centroids.halves + label * frame.chunks * CHUNK;
  Squares squares = round_point(frame, point, padding ? 0 : centroids.dims, -frame.scale, lane, halves);
  if (lane) return;
  bool near = !padding && squares.whole <= FAR_CENTROID;
  double error = sqrt(squares.lost) + frame.accumulation * sqrt(squares.kept);
  double own_error = frame.accumulation * squares.whole / 2 + TINY_SCORE;
  centroids.terms[2 * label] = near ? squares.whole / 2 - own_error : FAR_SCORE;
  centroids.terms[2 * label + 1] = near ? factor(frame, squares.whole, error * error) : 0;
  centroids.slack[label] = near ? 2 * own_error : INF;
}
