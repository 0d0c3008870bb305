// The input of an int8 Conv: channels-last bytes, with one step for each image.
#pragma once

#include "byte_coding.h"
#include "ops/product.h"

namespace narrowcast {

// A NaN in either stays.
void widen(Extent& range, Extent by);

// The bytes, then room for a kernel to read past them, then the scales: one block, and so one tensor.
Tensor allocate_byte_images(const Call& call, const Shape& shape);
// A value is (its unsigned byte - zero_point) * scale.
RowScale* scales_of(const Tensor& images);

// Quantises as engine/ir/formats/int8_filters.py defines it, but for one liberty: the bounds' own step is
// kept for as long as every value rounds to within them.
class ImageQuantizer {
  public:
    // Where a step has the settings for its own data, and for that of the Conv after it.
    struct Settings {
        size_t multipliers;
        Key low, high, least_span, clips;
    };
    static constexpr Settings kOwn{kMultipliers, "low", "high", "least_span", "clips"};
    static constexpr Settings kNext{kNextMultipliers, "next_low", "next_high", "next_least_span",
                                    "next_clips"};

    ImageQuantizer(const Call& call, const Settings& settings, int64_t channels);

    bool has_bounds() const { return expected_.scale > 0; }
    bool clips() const { return clips_; }
    // For the bounds alone.
    RowScale expected_scale() const { return expected_; }
    const ByteCoding& expected_coding() const { return coding_; }

    // Whether an image that was written for the bounds uses so few steps that it may need a range of its own.
    bool may_be_weak(const Tensor& images, int64_t image) const;

    // Writes one image, and its scale, from channels-last data of the same shape.
    void quantize(const DataReader& data, const Tensor& images, int64_t image) const;

  private:
    ByteCoding coding_for(RowScale scale, const Tensor& factors) const;
    // Calls body(values, offset in the image, count, thread) for runs that each start at channel 0.
    template <class Body>
    void each_run(const DataReader& data, int64_t size, int64_t image, const Body& body) const;

    const Call& call_;
    int64_t run_;  // Whole pixels, over which the channels' numbers are repeated.
    Extent bounds_;
    bool clips_;
    float least_span_;
    Tensor multipliers_, factors_;
    RowScale expected_;
    ByteCoding coding_;
};

}  // namespace narrowcast
