#include "ops/byte_images.h"

#include <cmath>
#include <limits>

namespace narrowcast {
namespace {

constexpr int64_t kSlack = 64, kShortestRun = 256;

int64_t scales_offset(const Shape& shape) { return round_up(volume(shape) + kSlack, 64); }

RowScale scale_for(Extent range) {
    const float step = (range.high - range.low) / 255.0f;
    if (!std::isfinite(step)) return {std::numeric_limits<float>::quiet_NaN(), 0};
    if (step < std::numeric_limits<float>::min()) return {0, 0};  // It would have no inverse.
    return {step, -int32_t(std::nearbyint(range.low / step))};
}

}  // namespace

void widen(Extent& range, Extent by) {
    if (!std::isnan(range.high)) range = {std::min(by.low, range.low), std::max(by.high, range.high)};
}

Tensor allocate_byte_images(const Call& call, const Shape& shape) {
    Tensor images =
        call.allocate(DType::UInt8, {scales_offset(shape) + shape[0] * int64_t(sizeof(RowScale))});
    images.shape = shape;
    images.channels_last = true;
    return images;
}

RowScale* scales_of(const Tensor& images) {
    return reinterpret_cast<RowScale*>(images.data + scales_offset(images.shape));
}

ImageQuantizer::ImageQuantizer(const Call& call, const Settings& settings, int64_t channels)
    : call_(call),
      run_(channels * divide_up(kShortestRun, channels)),
      bounds_{call.number(settings.low), call.number(settings.high)},
      clips_(call.number(settings.clips)),
      least_span_(call.number(settings.least_span)),
      multipliers_(call.allocate(DType::Float32, {run_})),
      factors_(call.allocate(DType::Float32, {run_})),
      expected_(scale_for(bounds_)) {
    if (call.has_input(settings.multipliers))
        for (int64_t first = 0; first < run_; first += channels)
            std::copy_n(call.input(settings.multipliers).as<float>(), channels,
                        multipliers_.as<float>() + first);
    else
        std::fill_n(multipliers_.as<float>(), run_, 1.0f);
    coding_ = coding_for(expected_, factors_);
}

ByteCoding ImageQuantizer::coding_for(RowScale scale, const Tensor& factors) const {
    const float inverse = scale.scale > 0 ? 1 / scale.scale : 0;
    std::transform(multipliers_.as<float>(), multipliers_.as<float>() + run_, factors.as<float>(),
                   [=](float multiplier) { return multiplier * inverse; });
    return {factors.as<float>(), float(-scale.zero_point), weights_kernel(call_).rows == DType::Int8, clips_};
}

template <class Body>
void ImageQuantizer::each_run(const DataReader& data, int64_t size, int64_t image, const Body& body) const {
    const Tensor scratch = call_.scratch_per_thread(run_);
    call_.parallel_ranges(divide_up(size, run_), run_ / 2, [&](int64_t first, int64_t end, int thread) {
        for (int64_t offset = first * run_; offset < end * run_; offset += run_) {
            const int64_t count = std::min(run_, size - offset);
            body(data.floats(image * size + offset, count, row_of(scratch, thread)), offset, count, thread);
        }
    });
}

bool ImageQuantizer::may_be_weak(const Tensor& images, int64_t image) const {
    if (clips_ || least_span_ == 0) return false;
    constexpr int64_t kBlock = 1024;
    const int64_t size = volume(images.shape, 1);
    const uint8_t* bytes = images.as<uint8_t>() + image * size;
    const uint8_t flip = coding_.is_signed ? 0x80 : 0;
    // Rounding may have added half a step at each end.
    const float most_steps = least_span_ / expected_.scale + 1;
    uint8_t low = uint8_t(expected_.zero_point), high = low;
    // Most images show their strength within the first few blocks.
    for (int64_t first = 0; first < size; first += kBlock) {
        for (int64_t index = first, end = std::min(first + kBlock, size); index < end; ++index) {
            const uint8_t byte = bytes[index] ^ flip;
            low = byte < low ? byte : low;
            high = byte > high ? byte : high;
        }
        if (float(high - low) > most_steps) return false;
    }
    return true;
}

void ImageQuantizer::quantize(const DataReader& data, const Tensor& images, int64_t image) const {
    const int64_t size = volume(images.shape, 1);
    uint8_t* out = images.as<uint8_t>() + image * size;
    const auto fits = [&](const ByteCoding& coding) {
        std::atomic<bool> all = true;
        each_run(data, size, image, [&](const float* values, int64_t offset, int64_t count, int) {
            if (!call_.kernels.to_bytes(values, coding, out + offset, count))
                all.store(false, std::memory_order_relaxed);
        });
        return all.load();
    };
    RowScale& scale = scales_of(images)[image] = expected_;
    const bool is_within_bounds = has_bounds() && fits(coding_);
    if (is_within_bounds && !may_be_weak(images, image)) return;

    struct alignas(64) Found : Extent {};
    std::vector<Found> found(call_.threads());
    each_run(data, size, image, [&](const float* values, int64_t, int64_t count, int thread) {
        widen(found[thread], call_.kernels.extent(values, multipliers_.as<float>(), count));
    });
    Extent range;
    for (const Extent part : found) widen(range, part);
    const bool is_weak = range.high - range.low < least_span_;
    if (is_within_bounds && !is_weak) return;
    if (!is_weak) widen(range, bounds_);
    scale = scale_for(range);
    const Tensor factors = call_.allocate(DType::Float32, {run_});
    ByteCoding coding = coding_for(scale, factors);
    coding.saturates = true;  // Both ends may round outwards.
    fits(coding);
}

}  // namespace narrowcast
