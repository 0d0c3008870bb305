// Rounding to a model's own 256 steps, and the Add between three such roundings.
#pragma once

#include "simd/vec.h"

namespace narrowcast {
namespace {

// Ties go to even, and a NaN becomes the lowest, as in ONNX Runtime.
ALWAYS_INLINE Vec whole(Vec steps, float lowest) {
    constexpr float kRounder = 0x1.8p23f;
    return (at_most(at_least(splat(lowest), steps), splat(lowest + 255)) + kRounder) - kRounder;
}

// It multiplies by the step's inverse, as the integer operators do: divisions would be most of an Add's time.
// A step of zero stands for values that are rounded already.
class GridRounding {
  public:
    ALWAYS_INLINE explicit GridRounding(Grid grid) : grid_(grid), inverse_(grid.step ? 1 / grid.step : 0) {}

    ALWAYS_INLINE bool is_needed() const { return grid_.step != 0; }
    ALWAYS_INLINE Vec operator()(Vec x) const { return whole(x * inverse_, grid_.lowest) * grid_.step; }

  private:
    Grid grid_;
    float inverse_;
};

// From the grids of the two terms and of the sum. The second term may be rounded already.
class GridSum {
  public:
    ALWAYS_INLINE explicit GridSum(const Grid* grids) : left_(grids[0]), right_(grids[1]), sum_(grids[2]) {}

    ALWAYS_INLINE Vec operator()(Vec left, Vec right) const {
        return sum_(left_(left) + (right_.is_needed() ? right_(right) : right));
    }

  private:
    GridRounding left_, right_, sum_;
};

}  // namespace
}  // namespace narrowcast
