// Rounding to a model's own 256 steps.
#pragma once

#include "simd/grid_sum.h"

namespace narrowcast {
namespace {

void to_grid(const float* in, Grid grid, float factor, float* out, int64_t count) {
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            store(whole(load(in + i, lanes) / grid.step, grid.lowest) * factor, out + i, lanes);
        });
}

// The floor is zero or minus infinity, so it may come after the rounding.
void add_on_grids(const float* left, const float* right, const Grid* grids, float floor, float* out,
                  int64_t count) {
    const GridSum add(grids);
    for_vectors(
        count, VECTOR_BODY(i, lanes) {
            store(at_least(add(load(left + i, lanes), load(right + i, lanes)), splat(floor)), out + i, lanes);
        });
}

}  // namespace
}  // namespace narrowcast
