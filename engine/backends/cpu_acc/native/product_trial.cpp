// Runs a product kernel on made-up numbers, to check it or to time it.
#include <array>
#include <chrono>
#include <cmath>

#include "byte_coding.h"
#include "multiply.h"
#include "self_check.h"
#include "tensor.h"

namespace narrowcast {
namespace {

struct alignas(64) CacheLine {
    char bytes[64];
};

enum class Form {
    Even,     // Values spread evenly over a row's range.
    Peaked,   // Most of a row is small beside its ends, as in real activations.
    Windows,  // A convolution's: rows and taps at offsets, with one zero point.
};
constexpr int64_t kTaps = 3;

// Whole numbers that every format holds, and whose sums are exact in float32 in any order.
class Trial {
  public:
    Trial(const Kernels& kernels, const ProductKernel& kernel, int64_t rows, int64_t depth, int64_t columns,
          Form form)
        : kernels_(kernels),
          depth_(depth),
          columns_(columns),
          out_(rows * columns),
          scales_(rows),
          zero_points_(rows) {
        const int choices = 1 << kernel.weight_bits;
        for (int64_t index = 0; index < depth * columns; ++index)
            weights_.push_back(float(draw(choices) - choices / 2));
        for (int64_t k = 1; k < depth; k += 2) {
            // A kernel may treat blocks with small pairs in another way, so the first is one.
            const auto largest = float(k < kByteBlock ? 128 : kernel.largest_pair);
            for (float* second = &weights_[k * columns]; second < weights_.data() + (k + 1) * columns;
                 ++second)
                *second = std::clamp(*second + second[-columns], -largest, largest) - second[-columns];
        }
        product_.depth = depth;
        product_.out = out_.data();
        product_.out_stride = columns;
        pack(kernel);
        if (kernel.widen_panel) scale_blocks();
        if (kernel.scales_blocks) scale_panels();

        const int64_t lines = divide_up(kernel.row_bytes(depth), sizeof(CacheLine));
        rows_.resize((rows + kMostTileRows) * lines);
        product_.rows = rows_.data();
        product_.row_stride = lines * sizeof(CacheLine) / 4;
        for (int64_t row = 0; row < rows; ++row) {
            // Each row reaches both ends of its range, so that its scale is exactly 1.
            const bool asymmetric = row % 2 && form != Form::Windows && !kernel.scales_blocks;
            const int low = asymmetric ? -30 - int(row % 100) : -127, high = asymmetric ? low + 255 : 127;
            for (int64_t k = 0; k < depth; ++k)
                values_.push_back(float(form == Form::Peaked ? draw(41) - 20 : low + draw(high - low)));
            float* values = &values_[row * depth];
            values[row % depth] = float(low);
            values[(row + 5) % depth] = float(high);
            for (int64_t k = 0; kernel.scales_blocks && k < depth; ++k)
                values[k] = (k % kScaledBlock ? values[k] : 127) * float(1 + (row + k / kScaledBlock) % 2);
            if (form == Form::Windows) {
                write_window(values, row);
            } else if (kernel.quantize_row) {
                const RowScale found = kernel.quantize_row({values, depth, asymmetric}, &rows_[row * lines]);
                scales_[row] = found.scale;
                zero_points_[row] = found.zero_point;
                product_.row_scales = scales_.data();
                product_.zero_points = zero_points_.data();
            } else {
                kernels.narrow(kernel.rows, values, &rows_[row * lines], depth);
            }
        }
        if (form == Form::Windows) point_at_windows();
    }

    void multiply(int64_t rows, int64_t columns) {
        product_.columns = columns;
        multiply_rows(kernels_, product_, rows);
    }

    std::vector<float> plain_sums() const {
        std::vector<float> sums(out_.size());
        for (size_t row = 0; row < scales_.size(); ++row)
            for (int64_t k = 0; k < depth_; ++k)
                for (int64_t column = 0; column < columns_; ++column)
                    sums[row * columns_ + column] +=
                        values_[row * depth_ + k] * weights_[k * columns_ + column];
        return sums;
    }

    bool gives(const std::vector<float>& sums, int64_t rows, int64_t columns) {
        std::fill_n(out_.begin(), rows * columns_, 0.5f);
        multiply(rows, columns);
        for (int64_t first = 0; first < rows * columns_; first += columns_)
            if (!std::equal(&sums[first], &sums[first] + columns, &out_[first])) return false;
        return true;
    }

    // Each output, and its byte: where all bytes fit, where some do not, and where those saturate.
    bool convolves(const std::vector<float>& sums, int64_t rows, int64_t columns) {
        std::vector<float> scales, factors;
        for (int64_t column = 0; column < columns_; ++column) {
            scales.push_back(column % 3 ? 0x1p-10f : 0x1p-9f);
            factors.push_back(column % 5 ? 1 : 0.5f);
        }
        Product product = product_;
        product.columns = columns;
        product.column_scales = scales.data();
        product.bias = values_.data();
        product.residual = weights_.data();
        product.activation = {Unary::Clip, -90, 110};
        for (const auto& [lowest, saturates] : {std::pair(-100.0f, false), {0, false}, {0, true}}) {
            std::vector<uint8_t> bytes(out_.size());
            const ByteOutput output{
                {factors.data(), lowest, false, saturates}, bytes.data(), true, rows, nullptr};
            std::ranges::fill(out_, NAN);
            const bool fitted = product.kernel->convolve(product, output, 0, rows, 0);
            if (fitted != (lowest < 0 || saturates)) return false;
            for (int64_t index = 0; index < rows * columns_; ++index) {
                const int64_t column = index % kConvTileColumns;
                if (column >= columns) {
                    if (!std::isnan(out_[index]) || bytes[index]) return false;
                    continue;
                }
                const float x = std::clamp(sums[index] * scales[column] + values_[column] + weights_[index],
                                           -90.0f, 110.0f);
                const float byte = std::max(std::nearbyint(x * factors[column]) - lowest, 0.0f);
                if (out_[index] != x || (fitted && bytes[index] != byte)) return false;
            }
        }
        return true;
    }

    // As an int8 Conv runs between two others: to the next one's bytes, through a Relu.
    auto convolution(int64_t rows) {
        return [this, rows, ones = std::vector<float>(columns_, 1), bytes = std::vector<uint8_t>(out_.size()),
                misfits = std::vector<uint8_t>(1)]() mutable {
            const ByteOutput output{{ones.data(), 0, false, true}, bytes.data(), false, rows, misfits.data()};
            Product product = product_;
            product.columns = columns_;
            product.column_scales = product.bias = ones.data();
            product.activation = {Unary::Relu};
            if (product.kernel->convolve) return product.kernel->convolve(product, output, 0, rows, 0);
            product.finish = kernels_.finish_as_bytes;
            product.context = &output;
            return multiply_rows(kernels_, product, rows);
        };
    }

    // The first panel, taken as 3x3 filters.
    bool transforms_filters(int side) const {
        constexpr int kChannels = 2;
        constexpr float kG[6][3] = {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {1, 2, 4}, {1, -2, 4}, {0, 0, 1}};
        const auto g = [&](int row) { return kG[row > side ? 5 : row]; };
        for (int row = 0; row < side + 2; ++row) {
            float out[6 * kChannels][kPanelWidth] = {};
            product_.kernel->winograd_filters(side, panels_[0].bytes, kChannels, row, out[0],
                                              kChannels * kPanelWidth);
            if (side == 4 && product_.kernel->winograd_tile) {
                float inputs[6][kWinogradTilePatches][kChannels],
                    sums[6][kWinogradTilePatches][kPanelWidth] = {};
                for (int i = 0; i < 6 * kWinogradTilePatches * kChannels; ++i)
                    inputs[i % 6][i / 6 / kChannels][i / 6 % kChannels] = float(i % 7 - 3);
                product_.kernel->winograd_tile({panels_[0].bytes, kChannels, row, inputs[0][0],
                                                kWinogradTilePatches * kChannels, sums[0][0],
                                                kWinogradTilePatches * kPanelWidth});
                for (int plane = 0; plane < 6; ++plane)
                    for (int patch = 0; patch < kWinogradTilePatches; ++patch)
                        for (int column = 0; column < kPanelWidth; ++column)
                            if (sums[plane][patch][column] !=
                                inputs[plane][patch][0] * out[kChannels * plane][column] +
                                    inputs[plane][patch][1] * out[kChannels * plane + 1][column])
                                return false;
            }
            for (int line = 0; line < (side + 2) * kChannels; ++line)
                for (int column = 0; column < kPanelWidth; ++column) {
                    for (int tap = 0; tap < 9; ++tap)
                        out[line][column] -=
                            g(row)[tap / 3] * g(line / kChannels)[tap % 3] *
                            weights_[(tap * kChannels + line % kChannels) * columns_ + column];
                    if (out[line][column] != 0) return false;
                }
        }
        return true;
    }

    bool reads_columns() const {
        std::vector<float> found(depth_);
        for (int column = 0; column < kPanelWidth; ++column) {
            product_.kernel->read_column(panels_[0].bytes, depth_, column, found.data());
            for (int64_t k = 0; k < depth_; ++k)
                if (found[k] != weights_[k * columns_ + column]) return false;
        }
        return true;
    }

  private:
    // Doubles some of the float16 scales at the start of each panel.
    void scale_panels() {
        constexpr uint16_t kTwo = 0x4000;
        for (int64_t k = 0; k < depth_; ++k)
            for (int64_t column = k / kScaledBlock; column < columns_; column += 3) {
                char* panel =
                    reinterpret_cast<char*>(panels_.data()) + column / kPanelWidth * product_.panel_bytes;
                reinterpret_cast<uint16_t*>(panel)[k / kScaledBlock * kPanelWidth + column % kPanelWidth] =
                    kTwo;
                weights_[k * columns_ + column] *= 2;
            }
    }

    // The panels keep the integers, and `weights_` become what those stand for.
    void scale_blocks() {
        constexpr int64_t kBlock = 32, kEntry = 2 * kPanelWidth;
        const int64_t blocks = divide_up(depth_, kBlock);
        for (int64_t index = 0; index < columns_ / kPanelWidth * blocks * kEntry; ++index)
            table_.push_back(float(1 + draw(2)));
        product_.blocks = {table_.data(), kBlock, true};
        for (int64_t k = 0; k < depth_; ++k)
            for (int64_t column = 0; column < columns_; ++column) {
                const float* scale =
                    &table_[(column / kPanelWidth * blocks + k / kBlock) * kEntry + column % kPanelWidth];
                weights_[k * columns_ + column] =
                    weights_[k * columns_ + column] * *scale + scale[kPanelWidth];
            }
    }

    // Rows lie in reverse order, and so do the taps of each. The second sixteen are not evenly spaced.
    void write_window(const float* values, int64_t row) {
        const DType dtype = product_.kernel->rows;
        const int64_t run = depth_ / kTaps, words = run * size_of(dtype) / 4;
        row_offsets_.push_back((std::ssize(scales_) - 1 - (row / 16 == 1 ? row ^ 1 : row)) *
                               product_.row_stride);
        product_.zero_point = is_float(dtype) ? 0 : dtype == DType::Int8 ? -1 : 127;
        for (int64_t tap = 0; tap < kTaps; ++tap, values += run) {
            tap_offsets_[tap] = (kTaps - 1 - tap) * words;
            char* out = reinterpret_cast<char*>(rows_.data()) + 4 * (row_offsets_[row] + tap_offsets_[tap]);
            if (is_float(dtype))
                kernels_.narrow(dtype, values, out, run);
            else
                std::transform(values, values + run, out,
                               [&](float x) { return int(x) + product_.zero_point; });
        }
    }

    void point_at_windows() {
        product_.row_offsets = row_offsets_.data();
        product_.tap_offsets = tap_offsets_;
        product_.taps = kTaps;
        product_.depth = depth_ / kTaps;
        if (!product_.kernel->measure_blocks) return;
        lengths_.resize(rows_.size() * sizeof(CacheLine) / kByteBlock);
        product_.kernel->measure_blocks(static_cast<const uint8_t*>(product_.rows), std::ssize(lengths_),
                                        product_.zero_point, lengths_.data());
        product_.block_lengths = lengths_.data();
    }

    int draw(int choices) {
        seed_ = seed_ * 1664525 + 1013904223;
        return int((seed_ >> 16) * choices >> 16);
    }

    void pack(const ProductKernel& kernel) {
        std::vector<float> stored(weights_.size());
        if (is_float(kernel.weights))
            kernels_.narrow(kernel.weights, weights_.data(), stored.data(), std::ssize(stored));
        else
            std::copy(weights_.begin(), weights_.end(), reinterpret_cast<int8_t*>(stored.data()));
        panels_.resize(packed_bytes(kernel, depth_, columns_) / sizeof(CacheLine) + 1);
        pack_weights(kernel, {stored.data(), depth_, columns_, columns_, 1}, panels_.data());
        use_panels(product_, kernel, panels_.data(), depth_);
    }

    const Kernels& kernels_;
    int64_t depth_, columns_;
    uint32_t seed_ = 1;
    std::vector<float> weights_, values_, out_, scales_, table_;
    std::vector<int32_t> zero_points_, lengths_;
    std::vector<int64_t> row_offsets_;
    int64_t tap_offsets_[kTaps];
    std::vector<CacheLine> panels_, rows_;
    Product product_;
};

bool multiplies_windows(const Kernels& kernels, const ProductKernel& kernel) {
    // Each tap is an odd number of words, unless it must be whole blocks.
    constexpr int64_t kRows = 22;  // Tall and short tiles of every width.
    Trial trial(kernels, kernel, kRows, kTaps * (kernel.measure_blocks ? kByteBlock : 28),
                kernel.convolve ? kConvTileColumns : kPanelWidth, Form::Windows);
    const std::vector<float> sums = trial.plain_sums();
    for (int64_t columns = kPanelWidth; kernel.convolve && columns <= kConvTileColumns;
         columns += kPanelWidth)
        if (!trial.convolves(sums, kRows, columns) || !trial.convolves(sums, 3, columns)) return false;
    return trial.gives(sums, kRows, kPanelWidth) &&
           (!kernel.winograd_filters || (trial.transforms_filters(2) && trial.transforms_filters(4)));
}

// A kernel that loads many rows at once has other ways for those that are evenly spaced, and for long taps.
bool multiplies_many_windows(const Kernels& kernels, const ProductKernel& kernel) {
    constexpr int64_t kRows = 37, kColumns = 2 * kPanelWidth;
    return std::ranges::all_of(std::array{64, 200, 576}, [&](int64_t tap) {
        Trial trial(kernels, kernel, kRows, kTaps * tap, kColumns, Form::Windows);
        const std::vector<float> sums = trial.plain_sums();
        return trial.gives(sums, kRows, kColumns) && trial.gives(sums, 16, kPanelWidth);
    });
}

// Other work can only lengthen a run, and wide units take some runs to wake.
double best_seconds(auto work) {
    using Clock = std::chrono::steady_clock;
    auto best = Clock::duration::max();
    for (int run = 0; run < 12; ++run) {
        const auto start = Clock::now();
        work();
        best = std::min(best, Clock::now() - start);
    }
    return std::chrono::duration<double>(best).count();
}

}  // namespace

bool multiplies_exactly(const Kernels& kernels, const ProductKernel& kernel) {
    if (kernel.attend && !attends_closely(kernels, kernel)) return false;
    // Odd, and more than any kernel multiplies at once.
    constexpr int64_t kDepth = 83;
    const int64_t tallest = std::max(kernel.tiles[0].tallest, kernel.tiles[1].tallest);
    const int64_t panels = strips_of(kernel, kMostTilePanels * kPanelWidth).size(0);
    // Only for so many rows is a panel widened first.
    const int64_t most_rows = kernel.widen_panel ? 2 * tallest + 1 : tallest;
    for (const Form form : {Form::Even, Form::Peaked}) {
        Trial trial(kernels, kernel, most_rows, kDepth, panels * kPanelWidth, form);
        const std::vector<float> sums = trial.plain_sums();
        for (int64_t columns = kPanelWidth / 2; columns <= panels * kPanelWidth; columns += kPanelWidth / 2)
            for (int64_t rows = 1; rows <= tallest; ++rows)
                if (!trial.gives(sums, rows, columns - 1) ||
                    (kernel.multiply_panel && !trial.gives(sums, rows, columns)))
                    return false;
        if (!trial.gives(sums, most_rows, panels * kPanelWidth)) return false;
        if (kernel.read_column && !trial.reads_columns()) return false;
        if (!kernel.quantize_row) break;
    }
    if (!kernel.reads_windows) return true;
    return multiplies_windows(kernels, kernel) &&
           (kernel.tiles[0].row_multiple == 1 || multiplies_many_windows(kernels, kernel));
}

double time_product(const Kernels& kernels, const ProductKernel& kernel) {
    constexpr int64_t kRows = 32, kDepth = 512, kColumns = 96;
    Trial trial(kernels, kernel, kRows, kDepth, kColumns, Form::Peaked);
    return best_seconds([&] { trial.multiply(kRows, kColumns); });
}

double time_convolution(const Kernels& kernels, const ProductKernel& kernel, int64_t depth) {
    constexpr int64_t kRows = 48;
    REQUIRE(kernel.reads_windows && kernel.quantize_row && depth > 0, "it is no kernel for an int8 Conv");
    Trial trial(kernels, kernel, kRows, round_up(depth, kTaps * 64), kConvTileColumns, Form::Windows);
    return best_seconds(trial.convolution(kRows));
}

}  // namespace narrowcast
