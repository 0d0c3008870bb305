// Turns rows of sums into outputs: scales, bias, residual, activation, and rounding after each stage.
#pragma once

#include "simd/rows.h"

namespace narrowcast {
namespace {

// Shallow products spend as long here as in multiplying, so the usual cases have loops without choices.
enum class Stages { Bias, BiasWidened, BiasAndResidual, Scales, ScalesAndResidual, Any };

template <class Format, Stages kStages, int kWidth = kVectors>
bool finish_stages(const Product& product, int64_t first_row, int64_t rows, int64_t first_column,
                   float* sums) {
    using Stored = typename Format::Stored;
    constexpr bool kAny = kStages == Stages::Any;
    const int64_t left = product.columns - first_column, stride = product.out_stride;
    const int64_t origin = first_row * stride + first_column;
    constexpr bool kScaled = kStages == Stages::Scales || kStages == Stages::ScalesAndResidual;
    const float* row_scales = kAny || kScaled ? product.row_scales : nullptr;
    const auto* residual = static_cast<const Stored*>(product.residual);
    const bool has_residual =
        kAny ? residual != nullptr
             : kStages == Stages::BiasAndResidual || kStages == Stages::ScalesAndResidual;
    const bool widens = kAny ? product.widens : kStages == Stages::BiasWidened;
    void* out = product.out;
    // Clamping commutes with rounding, so it needs no stage of its own, unless a bound could overflow.
    const auto [kind, alpha, beta, gates] = product.activation;
    const auto is_tame = [](float bound) {
        return __builtin_fabsf(bound) <= 65504 || __builtin_isinf(bound);
    };
    const bool clips = kind == Unary::Clip && is_tame(alpha) && is_tame(beta);
    const bool has_function = gates || !(kind == Unary::Identity || kind == Unary::Relu || clips);
    const Vec floor = splat(clips ? alpha : kind == Unary::Relu ? 0 : -kInfinity);
    const Vec ceiling = splat(clips ? beta : kInfinity);
    Vec scales[kVectors], bias[kVectors];
    for (int v = 0; v < kVectors; ++v) {
        const int64_t column = first_column + v * kLanes;
        scales[v] = product.column_scales ? load(product.column_scales + column) : splat(1);
        bias[v] = product.bias ? load(product.bias + column) : -Vec{};
    }

    OverflowWatch<Format> watch;
    const auto each_vector = [&](auto body) __attribute__((always_inline)) {
        if (!kAny || left >= kPanelWidth) {
            for (int64_t r = 0; r < rows; ++r) for_tile<1, kWidth>(TILE_BODY(, v) { body(r, v, kLanes); });
        } else {
            for (int64_t r = 0; r < rows; ++r)
                for_vectors(left, VECTOR_BODY(c, lanes) { body(r, c / kLanes, lanes); });
        }
    };
#define EACH_VECTOR(...)                                              \
    each_vector([&](int64_t r, int v, [[maybe_unused]] int64_t lanes) \
                    __attribute__((always_inline)) { __VA_ARGS__; })
    const auto sum = [&](int64_t r, int v) { return sums + r * kPanelWidth + v * kLanes; };
    const auto place = [&](int64_t r, int v) { return origin + r * stride + v * kLanes; };
    const auto linear = [&](int64_t r, int v, int64_t lanes) __attribute__((always_inline)) {
        Vec x = load(sum(r, v));
        // Unfused, as a quantized model writes it: another last bit could tip its next layer's rounding.
        if (kScaled || row_scales)
            x = unfused(x * row_scales[first_row + r] * scales[v]) + bias[v];
        else
            x = kAny ? x * scales[v] + bias[v] : x + bias[v];
        if (has_residual)
            x = Format::round(watch.see(x, lanes)) +
                Format::widen(load<typename Format::Packed>(residual + place(r, v), lanes));
        return watch.see(x, lanes);
    };
    const auto write = [&](Vec x, int64_t r, int v, int64_t lanes) __attribute__((always_inline)) {
        if (widens)
            store(Format::round(x), static_cast<float*>(out) + place(r, v), lanes);
        else
            store(Format::narrow(x), static_cast<Stored*>(out) + place(r, v), lanes);
    };

    if (has_function) {
        alignas(64) float results[kMostFinishedRows * kPanelWidth];
        const auto result = [&](int64_t r, int v, int64_t lanes) __attribute__((always_inline)) {
            return watch.see(load(results + r * kPanelWidth + v * kLanes), lanes);
        };
        EACH_VECTOR(store(Format::round(linear(r, v, lanes)), sum(r, v)));
        unary(product.activation, sums, results, rows * kPanelWidth);
        if (gates)
            EACH_VECTOR(
                write(watch.see(load(sum(r, v)) * Format::round(result(r, v, lanes)), lanes), r, v, lanes));
        else
            EACH_VECTOR(write(result(r, v, lanes), r, v, lanes));
    } else {
        EACH_VECTOR(write(at_most(at_least(linear(r, v, lanes), floor), ceiling), r, v, lanes));
    }
#undef EACH_VECTOR
    return watch.overflowed();
}

// For outputs without scales that fill kWidth vectors.
template <class Format, int kWidth>
auto unscaled_stages(const Product& product) {
    if (!product.widens)
        return product.residual ? finish_stages<Format, Stages::BiasAndResidual, kWidth>
                                : finish_stages<Format, Stages::Bias, kWidth>;
    if constexpr (!__is_same(Format, Float32))
        if (!product.residual) return finish_stages<Format, Stages::BiasWidened, kWidth>;
    return finish_stages<Format, Stages::Any>;
}

bool finish(const Product& product, int64_t first_row, int64_t rows, int64_t first_column, float* sums) {
    const auto chosen = with_format(product.dtype, [&]<class Format>(Format) {
        const int64_t left = product.columns - first_column;
        if (!product.row_scales && !product.column_scales) {
            if (left >= kPanelWidth) return unscaled_stages<Format, kVectors>(product);
            if constexpr (kVectors == 2)  // Mobile networks have multiples of eight channels.
                if (left == kLanes) return unscaled_stages<Format, 1>(product);
        }
        if constexpr (!__is_same(Format, BFloat16))  // The int8 products write the other two.
            if (product.row_scales && left >= kPanelWidth && !product.widens)
                return product.residual ? finish_stages<Format, Stages::ScalesAndResidual>
                                        : finish_stages<Format, Stages::Scales>;
        return finish_stages<Format, Stages::Any>;
    });
    return chosen(product, first_row, rows, first_column, sums);
}

}  // namespace
}  // namespace narrowcast
