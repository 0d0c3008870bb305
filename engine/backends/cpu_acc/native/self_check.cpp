#include "self_check.h"

#include <algorithm>
#include <cmath>

#include "byte_coding.h"
#include "ops/attention.h"

namespace narrowcast {
namespace {

using Floats = std::vector<float>;

constexpr DType kFloatTypes[] = {DType::Float32, DType::Float16, DType::BFloat16};

// Sixteenths, whose products and sums are exact in float32 in any order.
Floats pattern(int64_t count) {
    Floats values(count);
    for (int64_t index = 0; index < count; ++index) values[index] = float(index * index * 7 % 61 - 30) / 16;
    return values;
}

void append(Floats& results, const Floats& more) { results.insert(results.end(), more.begin(), more.end()); }

void exercise_rows(const Kernels& kernels, Floats& results) {
    constexpr int64_t kCount = 83;
    const Floats in = pattern(kCount + 2);
    Floats out(kCount), awkward = in;
    const auto keep = [&] { append(results, out); };
    for (float& value : awkward) value /= 3;
    std::ranges::copy(Floats{65520, 1e-7f, 3.4e38f, NAN, -INFINITY}, awkward.begin());
    for (const DType dtype : kFloatTypes) {
        Floats stored(kCount);
        results.push_back(kernels.narrow(dtype, awkward.data(), stored.data(), kCount));
        kernels.widen(dtype, stored.data(), out.data(), kCount), keep();
        results.push_back(kernels.round(dtype, awkward.data(), out.data(), kCount)), keep();
    }
    for (int kind = 0; kind <= static_cast<int>(Unary::Tanh); ++kind)
        kernels.unary({static_cast<Unary>(kind), 0.25f, 0.75f}, in.data(), out.data(), kCount), keep();
    for (int kind = 0; kind <= static_cast<int>(Binary::Max); ++kind)
        kernels.binary(static_cast<Binary>(kind), awkward.data(), in.data(), out.data(), kCount), keep();
    const int64_t offsets[] = {0, 2};
    for (const bool largest : {false, true})
        kernels.pool({largest, 2, DType::Float32, in.data(), offsets, 2, kCount, 1, 0, out.data()}), keep();
    kernels.layer_norm(in.data(), &in[1], &in[2], 1e-5f, out.data(), kCount), keep();
    kernels.softmax(in.data(), out.data(), kCount), keep();
    kernels.rms_norm(in.data(), &in[1], 1e-5f, out.data(), kCount), keep();
    kernels.rotate(in.data(), &in[1], &in[2], out.data(), kCount / 2), keep();
    results.push_back(kernels.sum(in.data(), kCount));
    kernels.to_grid(in.data(), {0.125f, -9}, 3, out.data(), kCount), keep();
    const Grid grids[] = {{0.25f, -3}, {0, 0}, {0.5f, -99}};
    kernels.add_on_grids(in.data(), &in[1], grids, -1, out.data(), kCount), keep();
    const Extent range = kernels.extent(in.data(), &in[2], kCount);
    append(results, {range.low, range.high});
    std::vector<uint8_t> bytes(kCount);
    for (const bool saturates : {false, true})
        results.push_back(kernels.to_bytes(in.data(), {&in[1], -1, true, saturates}, bytes.data(), kCount));
    results.insert(results.end(), bytes.begin(), bytes.end());
    Floats panel(19 * kPanelWidth);
    kernels.transpose_to_panel(pattern(13 * 19).data(), 19, 13, 19, panel.data());
    append(results, panel);
    const Floats matrix = pattern(19 * 19);
    for (const int64_t size : {2, 4}) {
        kernels.transpose(size, matrix.data(), 19, panel.data(), 16, 16, 19);
        if (size == 2) kernels.widen(DType::BFloat16, Floats(panel).data(), panel.data(), 16 * 19);
        append(results, panel);
    }
}

void exercise_windows(const Kernels& kernels, Floats& results) {
    constexpr int64_t kChannels = 22;
    const Floats values = pattern(48 * kPanelWidth);
    const float* lines[] = {&values[0], &values[90], &values[180], &values[270], &values[360], &values[450]};
    for (const int side : {2, 4}) {
        Floats planes(36 * kChannels), pixels(side * kMostFinishedRows * kPanelWidth);
        kernels.winograd_input(side, lines, 1, kChannels, planes.data(), kChannels);
        results.push_back(kernels.winograd_output(side, values.data(), kPanelWidth, 1, pixels.data()));
        append(results, planes);
        append(results, pixels);
    }

    const Floats image = pattern(1024);
    const float* rows[] = {&image[0], nullptr, &image[200]};
    Floats out(9 * 24);
    for (const int64_t group : {1, 4, 8})
        for (const int64_t width : {2, 3, 5, 7})
            for (const int64_t stride : {1, 2})
                for (const int64_t count : {8, 9}) {
                    kernels.depthwise({rows, 17, -1, group == 1 ? 3 : 1, width, stride, 1,
                                       group == 8 ? 16 : 24, group, image.data(), &image[5], -9, 9,
                                       out.data(), count});
                    append(results, out);
                }
}

void exercise_epilogues(const Kernels& kernels, Floats& results) {
    constexpr int64_t kRows = 3, kCount = kRows * kPanelWidth;
    const Floats in = pattern(kCount + 3);
    for (const DType dtype : kFloatTypes)
        for (const auto finish : {kernels.finish, kernels.finish_as_bytes}) {
            Floats sums = in, residual(kCount), out(kCount);
            std::vector<uint8_t> bytes(kCount + 1);  // The last tells whether one did not fit.
            const ByteOutput output{{&in[3], -100}, bytes.data(), true, kRows, &bytes.back()};
            kernels.narrow(dtype, &in[3], residual.data(), kCount);
            finish({.columns = kPanelWidth,
                    .blocks = {},
                    .row_scales = in.data(),
                    .column_scales = &in[1],
                    .bias = &in[2],
                    .residual = residual.data(),
                    .activation = {Unary::Clip, -2, 3},
                    .out = out.data(),
                    .dtype = dtype,
                    .out_stride = kPanelWidth,
                    .context = &output},
                   0, kRows, 0, sums.data());
            kernels.widen(dtype, out.data(), sums.data(), kCount);
            append(results, sums);
            results.insert(results.end(), bytes.begin(), bytes.end());
        }
}

void exercise_attention(const Kernels& kernels, decltype(Kernels::attend) attend, Floats& results) {
    constexpr int64_t kKeys = 19, kDepth = 5, kWidth = 35, kMostQueries = 41;
    const Floats values = pattern(kKeys * kWidth);
    Floats mask(kKeys), out(kMostQueries * kWidth);
    std::ranges::copy(Floats{-1, -INFINITY}, mask.end() - 2);
    const KeySpan span = kernels.key_span(mask.data(), kKeys);
    append(results, {float(span.clear), float(span.end)});
    const Rows rows{values.data(), DType::Float32, 7};
    Head head{rows,   rows,   rows,  {mask.data()}, &span,          0,     0, kKeys, kDepth,
              kWidth, 0.125f, false, out.data(),    DType::Float32, kWidth};
    Floats scratch(attention_scratch(head));
    for (const int64_t queries : {int64_t{3}, int64_t{7}, int64_t{13}, int64_t{20}, kMostQueries}) {
        head.queries = queries;
        attend(head, 0, 1, scratch.data());
        append(results, out);
    }
}

void exercise_cache(const Kernels& kernels, Floats& results) {
    constexpr int64_t kDepth = 5, kWidth = 80, kPage = kPageTokens * (kDepth + kWidth);
    const Floats values = pattern(kPage);
    Floats page(kPage), mixed(kMostCachedQueries * kWidth);
    for (const DType dtype : kFloatTypes) {
        kernels.narrow(dtype, values.data(), page.data(), kPage);
        const char* bytes = reinterpret_cast<const char*>(page.data());
        CachedSpan span{{bytes, bytes}, dtype, kDepth, kWidth, 0.125f};
        Gathered out[kMostCachedQueries];
        for (int r = 0; r < kMostCachedQueries; ++r) {
            span.query[r] = &values[r], span.first[r] = 58 + r, span.end[r] = 64 + r, span.queries = r + 1;
            out[r].mixed = &mixed[r * kWidth];
            kernels.attend_cached(span, out);
            append(results, {out[r].peak, out[r].total});
            for (int64_t index = 0; index < span.queries * kWidth; ++index)
                results.push_back(mixed[index] / out[index / kWidth].total);
        }
    }
}

}  // namespace

std::vector<float> exercise(const Kernels& kernels) {
    Floats results;
    exercise_rows(kernels, results);
    exercise_windows(kernels, results);
    exercise_epilogues(kernels, results);
    exercise_attention(kernels, kernels.attend, results);
    exercise_cache(kernels, results);
    return results;
}

bool attends_closely(const Kernels& kernels, const ProductKernel& kernel) {
    Floats exact, rounded;
    exercise_attention(kernels, kernels.attend, exact);
    exercise_attention(kernels, kernel.attend, rounded);
    return std::ranges::equal(exact, rounded, [](float a, float b) { return std::abs(a - b) < 5e-4f; });
}

bool agree(const std::vector<float>& left, const std::vector<float>& right) {
    return std::ranges::equal(left, right, [](float a, float b) {
        if (!std::isfinite(a)) return a == b || (std::isnan(a) && std::isnan(b));
        return std::abs(a - b) <= 1e-5f * (std::abs(a) + 0.1f);
    });
}

}  // namespace narrowcast
