#pragma once

#include <vector>

#include "kernels.h"

namespace narrowcast {

// What every kernel of a table gives for fixed inputs of awkward sizes.
std::vector<float> exercise(const Kernels& kernels);

// Whether two such results are the same, but for the order of sums and for fused multiply-adds.
bool agree(const std::vector<float>& left, const std::vector<float>& right);

}  // namespace narrowcast
