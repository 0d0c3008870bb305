// How an image's floats become the bytes that an int8 Conv reads.
//
// Like kernels.h, this is compiled with each instruction set's flags, and so holds no functions.
#pragma once

#include <cstdint>

namespace narrowcast {

// Adding it rounds to even, and leaves the integer in the low bits.
constexpr float kByteRounder = 0x1.8p23f;

// A byte is round(value * its channel's factor) - lowest. A value fits if that is from 0 to 255.
struct ByteCoding {
    const float* factors = nullptr;
    float lowest = 0;
    bool is_signed = false;  // It is then stored less 128.
    bool saturates = false;  // Then only a NaN does not fit.
};

// For ProductKernel::convolve, and the context of Kernels::finish_as_bytes.
struct ByteOutput {
    ByteCoding coding;
    uint8_t* bytes;  // Laid out as the product's `out`. Null if only floats are wanted.
    bool keeps_floats;
    int64_t rows_per_image;
    uint8_t*
        misfits;  // One for each image. It is set if a value of that image, or of a neighbour, did not fit.
    // So many of an image's first rows have only zeros in their first tap, and of its last in their last. It
    // takes a zero point of zero.
    int64_t top_rows = 0, bottom_rows = 0;
};

// Of values and zero. It is NaN if one of them is not finite.
struct Extent {
    float low = 0, high = 0;
};

}  // namespace narrowcast
