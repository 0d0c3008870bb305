// Each file in this folder holds one family of operators and returns its table.
#pragma once

#include "step.h"

namespace narrowcast {

OperatorTable attention_operators();
OperatorTable byte_convolution_operators();
OperatorTable byte_pooling_operators();
OperatorTable channel_operators();
OperatorTable control_flow_operators();
OperatorTable convolution_operators();
OperatorTable decoding_operators();
OperatorTable elementwise_operators();
OperatorTable gather_operators();
OperatorTable matrix_operators();
OperatorTable movement_operators();
OperatorTable normalization_operators();
OperatorTable pooling_operators();
OperatorTable quantizer_operators();
OperatorTable random_operators();
OperatorTable recurrent_operators();
OperatorTable reduction_operators();
OperatorTable depthwise_operators();
OperatorTable resize_operators();
OperatorTable transposed_convolution_operators();
OperatorTable shape_operators();

constexpr OperatorTable (*kOperatorFamilies[])() = {
    attention_operators,    byte_convolution_operators,
    byte_pooling_operators, channel_operators,
    convolution_operators,  elementwise_operators,
    gather_operators,       matrix_operators,
    movement_operators,     normalization_operators,
    pooling_operators,      quantizer_operators,
    reduction_operators,    depthwise_operators,
    resize_operators,       transposed_convolution_operators,
    shape_operators,        control_flow_operators,
    random_operators,       recurrent_operators,
    decoding_operators,
};

}  // namespace narrowcast
