// Rows and centroids in half precision, each with its own factor of the error bound.
#pragma once
#include "records.cuh"
#include "tiles.cuh"

constexpr int POINT_LANES = 8;
constexpr float LARGEST_HALF = 65504;

// Float32 scores stay finite for points within these squared lengths. A row beyond is left to float64. A
// centroid beyond scores FAR_SCORE, which is less than its true score for any row within.
constexpr double FAR_ROW = 0x1p80, FAR_CENTROID = 0x1p100;
constexpr float FAR_SCORE = 0x1p98f;
constexpr double TINY_SCORE = 0x1p-60;  // covers whatever underflows in float32

// Squared lengths of a point in the frame, of its halves, and of the difference.
struct Squares { double whole, kept, lost; };

// Subnormal halves become zero: the model of the tensor cores does not cover them.
DEV u16 normal_half(double value) {
  u16 half = to_half(fminf(fmaxf((float)value, -LARGEST_HALF), LARGEST_HALF));
  return half & 0x7c00 ? half : 0;
}

// A group of POINT_LANES lanes rounds one point, and pads it with zeros.
//
// A narrow point has room for three copies of itself. Rows then hold (high, high, low) halves and centroids
// (high, low, high), so the product misses only low times low. `low_part` says which copy is the low one.
DEV Squares round_point(const Frame& frame, const Real* point, int dims, double scale, int low_part, int lane,
                        u16* halves) {
  Squares squares = {0, 0, 0};
  bool split = frame.parts > 1;
  _Pragma("unroll 4")
  for (int pair = lane; pair < frame.chunks * CHUNK / 2; pair += POINT_LANES) {
    u32 both = 0;
    UNROLL for (int i = 0; i < 2; i++) {
      int at = 2 * pair + i, part = split ? (at >= dims) + (at >= 2 * dims) : 0, column = at - part * dims;
      double value = column < dims ? (point[column] - frame.origin[column]) * scale : 0;
      u16 half = normal_half(value);
      double kept = from_half(half);
      if (split && fabs(value) < LARGEST_HALF) {
        u16 low = normal_half(value - kept);
        kept += from_half(low);
        if (part == low_part) half = low;
      } else if (part == low_part) {
        half = 0;
      }
      both |= (u32)half << 16 * i;
      if (part) continue;
      squares.whole += value * value;
      squares.kept += kept * kept;
      squares.lost = plus_square(squares.lost, value, kept);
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

DEV void round_centroid(const Frame& frame, const Centroids& centroids, const Report& report, i64 label,
                        int lane) {
  bool padding = label >= centroids.count;
  const Real* point = centroids.next + (padding ? 0 : label * centroids.dims);
  u16* halves = centroids.halves + label * frame.chunks * CHUNK;
  Squares squares = round_point(frame, point, padding ? 0 : centroids.dims, -frame.scale, 1, lane, halves);
  if (lane) return;
  bool near = !padding && squares.whole <= FAR_CENTROID;
  double error = sqrt(squares.lost) + frame.accumulation * sqrt(squares.kept);
  double own_error = frame.accumulation * squares.whole / 2 + TINY_SCORE;
  centroids.terms[2 * label] = near ? squares.whole / 2 - own_error : FAR_SCORE;
  centroids.terms[2 * label + 1] = near ? factor(frame, squares.whole, error * error) : 0;
  centroids.slack[label] = near ? 2 * own_error : INF;
  if (padding) return;
  note_maximum(report, FACTOR, centroids.terms[2 * label + 1]);
  note_maximum(report, SLACK, centroids.slack[label]);
}
