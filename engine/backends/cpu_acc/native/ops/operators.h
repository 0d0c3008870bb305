// Each file in this folder holds one family of operators and returns its table.
#pragma once

#include "step.h"

namespace narrowcast {

OperatorTable attention_operators();
OperatorTable convolution_operators();
OperatorTable elementwise_operators();
OperatorTable gather_operators();
OperatorTable matrix_operators();
OperatorTable movement_operators();
OperatorTable normalization_operators();
OperatorTable pooling_operators();
OperatorTable reduction_operators();
OperatorTable shape_operators();

constexpr OperatorTable (*kOperatorFamilies[])() = {
    attention_operators, convolution_operators, elementwise_operators,   gather_operators,
    matrix_operators,    movement_operators,    normalization_operators, pooling_operators,
    reduction_operators, shape_operators,
};

}  // namespace narrowcast
