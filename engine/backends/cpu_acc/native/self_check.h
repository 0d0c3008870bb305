#pragma once

#include <vector>

#include "product_kernel.h"

namespace narrowcast {

// What every function of a table gives for fixed inputs of awkward sizes.
std::vector<float> exercise(const Kernels& kernels);

// Whether two such results are the same, but for the order of sums and for fused multiply-adds.
bool agree(const std::vector<float>& left, const std::vector<float>& right);

// Whether a kernel's int16 attention gives what the float32 one does, but for its rounding.
bool attends_closely(const Kernels& kernels, const ProductKernel& kernel);

// Whether each of a kernel's functions gives what plain loops do, on inputs whose sums are exact.
bool multiplies_exactly(const Kernels& kernels, const ProductKernel& kernel);

// The seconds that a kernel takes over a fixed product, which is small enough to stay in the caches.
double time_product(const Kernels& kernels, const ProductKernel& kernel);
// Likewise over an int8 Conv of about this depth, with the work of turning its sums into bytes.
double time_convolution(const Kernels& kernels, const ProductKernel& kernel, int64_t depth);

}  // namespace narrowcast
