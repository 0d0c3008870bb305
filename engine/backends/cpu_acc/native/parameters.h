// The names by which Python gives a step its settings. An operator that needs a new one adds it here.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace narrowcast {

// clang-format off
inline constexpr std::string_view kParameterNames[] = {
    "allowzero", "alpha", "asymmetric", "axes", "axis", "backwards", "beta", "block", "blocksize", "captures",
    "carried", "ceil_mode", "channels", "channels_first", "clips", "columns", "coordinates",
    "count_include_pad", "counter_ranks", "depth", "dilations", "end", "ends", "ends_residual", "epsilon",
    "even_rows", "flattens", "floor", "function", "gates", "group", "high", "k", "keepdims", "kernel",
    "kernel_shape", "key_order", "least_span", "linear_before_reset", "low", "mean", "members", "next_clips",
    "next_high", "next_least_span", "next_low", "noop_with_empty_axes", "num_outputs", "output_order",
    "output_padding", "padding", "pads", "perm", "query_order", "reflects", "round_through", "rounding",
    "scale", "scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions",
    "split", "spread", "stacked", "start", "starts", "steps", "strides", "transposed", "upper", "value_order",
    "wanted", "widens_from", "window", "zeroes_nan",
};
// clang-format on

// One of those names. Any other would read as absent, so it fails to compile, or is refused from Python.
class Key {
  public:
    consteval Key(const char* name) : index_(index_of(name)) {}
    Key(const std::string& name) : index_(index_of(name)) {}

    bool operator==(const Key&) const = default;
    std::string name() const { return std::string(kParameterNames[index_]); }

  private:
    static constexpr size_t index_of(std::string_view name) {
        for (size_t index = 0; index < std::size(kParameterNames); ++index)
            if (kParameterNames[index] == name) return index;
        throw std::invalid_argument("no native operator reads a parameter " + std::string(name));
    }

    size_t index_;
};

}  // namespace narrowcast
