// The geometry that convolution and pooling share. One spatial dimension is treated as a height of 1.
#pragma once

#include "step.h"

namespace narrowcast {

struct WindowAxis {
    int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

    int64_t reach() const { return (kernel - 1) * dilation + 1; }
    int64_t padded() const { return before + in + after; }
    // Where in the input a tap of an output position falls; outside [0, in) is padding.
    int64_t source(int64_t position, int64_t tap) const {
        return position * stride + tap * dilation - before;
    }
    bool inside(int64_t place) const { return place >= 0 && place < in; }
};

enum class Padding { Explicit, SameUpper, SameLower };

struct Window {
    // From the step's "kernel_shape", "strides", "dilations", "pads", "padding", "ceil_mode" and any
    // "channels".
    Window(const Call& call, const Shape& input);

    Shape output_shape(int64_t output_channels) const;
    bool is_padded() const { return y.padded() != y.in || x.padded() != x.in; }
    int64_t pixels() const { return batch * y.out * x.out; }

    bool flat;
    int64_t batch, channels;
    WindowAxis y, x;
};

// Where each output pixel's window starts in the padded, channels-last image.
Tensor window_offsets(const Call& call, const Window& window);
// Where each tap lies within a window; only the first of each kernel row when `whole_rows`.
Shape tap_offsets(const Window& window, bool whole_rows);

}  // namespace narrowcast
