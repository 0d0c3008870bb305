#include "ops/elementwise.h"

#include <cmath>
#include <functional>

#include "ops/broadcasting.h"
#include "ops/operators.h"

namespace narrowcast {
namespace {

template <class In, class Out, class Function>
Tensor map_one(Call& call, Function function) {
    return map_runs<In, Out, 1>(call, {&call.input(0)}, [&](const auto& runs, Out* out, int64_t count) {
        for (int64_t index = 0; index < count; ++index) out[index] = function(runs[0][index]);
    });
}

template <class In, class Out, class Function>
Tensor map_two(Call& call, const Tensor& left, const Tensor& right, Function function) {
    return map_runs<In, Out, 2>(call, {&left, &right}, [&](const auto& runs, Out* out, int64_t count) {
        for (int64_t index = 0; index < count; ++index) out[index] = function(runs[0][index], runs[1][index]);
    });
}

Tensor apply_to_integers(Call& call, Binary function, const Tensor& left, const Tensor& right) {
    std::atomic<bool> divided_by_zero{false};
    Tensor result = map_two<int64_t, int64_t>(call, left, right, [&](int64_t a, int64_t b) -> int64_t {
        switch (function) {
            case Binary::Add:
                return wrapping_add(a, b);
            case Binary::Sub:
                return uint64_t(a) - uint64_t(b);
            case Binary::Mul:
                return wrapping_multiply(a, b);
            case Binary::Min:
                return std::min(a, b);
            case Binary::Max:
                return std::max(a, b);
            case Binary::PRelu:
                return a < 0 ? wrapping_multiply(a, b) : a;
            case Binary::Div:
                break;
        }
        if (b == 0) divided_by_zero = true;
        return b == 0 || b == -1 ? wrapping_multiply(a, b) : a / b;  // The lowest integer over -1 would trap.
    });
    REQUIRE(!divided_by_zero, "an integer is divided by zero");
    return result;
}

template <Binary kFunction>
void arithmetic(Call& call) {
    const Tensor &left = call.input(0), &right = call.input(1);
    call.set_output(is_float(call.dtype()) ? apply(call, kFunction, left, right)
                                           : apply_to_integers(call, kFunction, left, right));
}

template <class Predicate>
void comparison(Call& call) {
    const Tensor &left = call.input(0), &right = call.input(1);
    call.set_output(is_float(left.dtype) ? map_two<float, int64_t>(call, left, right, Predicate())
                                         : map_two<int64_t, int64_t>(call, left, right, Predicate()));
}

void power(Call& call) {
    call.set_output(map_two<float, float>(call, call.input(0), call.input(1), [](float base, float exponent) {
        return exponent == 2 ? base * base : exponent == 3 ? base * base * base : std::pow(base, exponent);
    }));
}

// max(x, 0) + log(1 + e) with e = exp(-|x|). That logarithm is 2 atanh(e / (2 + e)), whose series is short.
void softplus(Call& call) {
    call.set_output(
        map_runs<float, float, 1>(call, {&call.input(0)}, [&](const auto& runs, float* out, int64_t count) {
            const float* x = runs[0];
            for (int64_t index = 0; index < count; ++index) out[index] = -std::abs(x[index]);
            call.kernels.unary({Unary::Exp}, out, out, count);
            for (int64_t index = 0; index < count; ++index) {
                const float ratio = out[index] / (2 + out[index]), square = ratio * ratio;
                float series = 0;
                for (int power = 13; power > 0; power -= 2) series = series * square + 2.0f / float(power);
                out[index] = std::max(x[index], 0.0f) + ratio * series;
            }
        }));
}

// What x86 gives where C++ leaves it undefined.
int64_t truncate(float value) { return std::abs(value) < 0x1p63f ? static_cast<int64_t>(value) : INT64_MIN; }

void cast(Call& call) {
    const Tensor& input = call.input(0);
    if (input.dtype == call.dtype()) return call.set_output(input);
    if (is_float(call.dtype())) return call.set_output(apply(call, Activation{}, input));
    if (!is_float(input.dtype)) return call.set_output(map_one<int64_t, int64_t>(call, std::identity()));
    const bool to_bool = call.dtype() == DType::Bool;
    call.set_output(map_one<float, int64_t>(call, [=](float x) { return to_bool ? x != 0 : truncate(x); }));
}

template <class T>
void choose(const uint8_t* flags, const std::array<const char*, 2>& sources, const Walk<3>& walk, char* to,
            int64_t count) {
    const T *chosen = reinterpret_cast<const T*>(sources[0]),
            *otherwise = reinterpret_cast<const T*>(sources[1]);
    const int64_t flag_step = walk.step(0), chosen_step = walk.step(1), otherwise_step = walk.step(2);
    for (int64_t index = 0; index < count; ++index)
        reinterpret_cast<T*>(to)[index] =
            flags[index * flag_step] ? chosen[index * chosen_step] : otherwise[index * otherwise_step];
}

void where(Call& call) {
    const Tensor &flags = call.input(0), &chosen = call.input(1), &otherwise = call.input(2);
    const int64_t size = size_of(call.dtype());
    const auto choose_run = size == 4   ? choose<uint32_t>
                            : size == 2 ? choose<uint16_t>
                            : size == 8 ? choose<uint64_t>
                                        : choose<uint8_t>;
    call.set_output(over_broadcast<3>(
        call, {&flags, &chosen, &otherwise}, [&](const Tensor& result, const Walk<3>& walk) {
            walk.each_patch(call, [&](const Walk<3>::Patch& patch) {
                for (int64_t run = 0; run < patch.runs; ++run) {
                    const auto at = [&](size_t operand) {
                        return patch.offsets[operand] + run * walk.run_step(operand);
                    };
                    choose_run(flags.as<uint8_t>() + at(0), {chosen.at(at(1)), otherwise.at(at(2))}, walk,
                               result.at(patch.position + run * patch.length), patch.length);
                }
            });
        }));
}

template <class In, class Out, auto kFunction>
void one_by_one(Call& call) {
    call.set_output(map_one<In, Out>(call, kFunction));
}

constexpr auto kAbs = [](int64_t x) { return x < 0 ? wrapping_multiply(x, -1) : x; };
constexpr auto kCeil = [](float x) { return std::ceil(x); };
constexpr auto kCos = [](float x) { return std::cos(x); };
constexpr auto kFloor = [](float x) { return std::floor(x); };
constexpr auto kIsNaN = [](float x) { return std::isnan(x); };
constexpr auto kLog = [](float x) { return std::log(x); };
constexpr auto kNot = [](int64_t x) { return x == 0; };
constexpr auto kSin = [](float x) { return std::sin(x); };

}  // namespace

Activation activation_of(const Call& call) {
    if (!call.has("function")) return {};
    return {static_cast<Unary>(call.integer("function")), call.number("alpha"), call.number("beta"),
            call.has("gates")};
}

Tensor apply(Call& call, Activation function, const Tensor& input) {
    return map_runs<float, float, 1>(call, {&input}, [&](const auto& runs, float* out, int64_t count) {
        call.kernels.unary(function, runs[0], out, count);
    });
}

Tensor apply(Call& call, Binary function, const Tensor& left, const Tensor& right) {
    return map_runs<float, float, 2>(call, {&left, &right}, [&](const auto& runs, float* out, int64_t count) {
        call.kernels.binary(function, runs[0], runs[1], out, count);
    });
}

OperatorTable elementwise_operators() {
    OperatorTable table = {
        {"abs", {one_by_one<int64_t, int64_t, kAbs>}},
        {"activation",
         {[](Call& call) { call.set_output(apply(call, activation_of(call), call.input(0))); }}},
        {"add", {arithmetic<Binary::Add>}},
        {"and", {comparison<std::logical_and<>>}},
        {"cast", {cast}},
        {"ceil", {one_by_one<float, float, kCeil>}},
        {"cos", {one_by_one<float, float, kCos>}},
        {"div", {arithmetic<Binary::Div>}},
        {"equal", {comparison<std::equal_to<>>}},
        {"floor", {one_by_one<float, float, kFloor>}},
        {"greater", {comparison<std::greater<>>}},
        {"greater_or_equal", {comparison<std::greater_equal<>>}},
        {"is_nan", {one_by_one<float, int64_t, kIsNaN>}},
        {"less", {comparison<std::less<>>}},
        {"less_or_equal", {comparison<std::less_equal<>>}},
        {"log", {one_by_one<float, float, kLog>}},
        {"max", {arithmetic<Binary::Max>}},
        {"min", {arithmetic<Binary::Min>}},
        {"mul", {arithmetic<Binary::Mul>}},
        {"not", {one_by_one<int64_t, int64_t, kNot>}},
        {"or", {comparison<std::logical_or<>>}},
        {"pow", {power}},
        {"prelu", {arithmetic<Binary::PRelu>}},
        {"sin", {one_by_one<float, float, kSin>}},
        {"softplus", {softplus}},
        {"sub", {arithmetic<Binary::Sub>}},
        {"where", {where}},
        {"xor", {comparison<std::not_equal_to<>>}},
    };
    for (auto& [name, op] : table) op.takes_channels_last = true;
    return table;
}

}  // namespace narrowcast
