#pragma once

#include "step.h"

namespace narrowcast {

// The grid in one of the step's inputs. If its step is zero, the one that spans the float32 `data` and zero.
Grid grid_for(const Call& call, size_t input, const Tensor& data);

// Kernels::add_on_grids, for float32 tensors that broadcast.
Tensor sum_on_grids(const Call& call, Tensor left, Tensor right, const Grid* grids, float floor);

}  // namespace narrowcast
