#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace narrowcast {

// The instruction sets that this build has, this CPU runs and the self-check passes, fastest first.
std::vector<std::string> supported_isas();

const Kernels& kernels_for(const std::string& isa);

}  // namespace narrowcast
