#pragma once

#include "step.h"

namespace narrowcast {

// The step's "function", "alpha" and "beta"; the identity when it has none.
Activation activation_of(const Call& call);

// Both give a float tensor of the step's dtype.
Tensor apply(Call& call, Activation function, const Tensor& input);
Tensor apply(Call& call, Binary function, const Tensor& left, const Tensor& right);

}  // namespace narrowcast
