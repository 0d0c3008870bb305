// LSTM, GRU and RNN. One product takes the inputs of many steps, and each step adds the product of its state.
// The state stays in float32 from the first step to the last.
#include "ops/operators.h"
#include "ops/product.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

// ONNX's inputs, then the recurrent weights of a GRU's candidate. Weights are [direction, bytes of panels].
enum Input : size_t { kX, kW, kR, kB, kLengths, kFirstHidden, kFirstCell, kPeepholes, kCandidateR };
enum class Cell { Rnn, Gru, Lstm };

// The gates of about this many rows are computed ahead, so that they are still in the cache when they are
// read.
constexpr int64_t kRowsAhead = 128;

template <Cell kCell>
class Recurrence {
  public:
    explicit Recurrence(Call& call)
        : call_(call),
          kernels_(call.kernels),
          kernel_(weights_kernel(call)),
          depth_(call.integer("depth")),
          hidden_(call.integer("columns")),
          width_(kGates * hidden_),
          directions_(std::ssize(call.integers("backwards"))) {
        const Shape& shape = call.input(kX).shape;
        REQUIRE(shape.size() == 3 && shape[2] == depth_, "its input has the shape " + describe(shape) +
                                                             ", and must be [steps, batch, " +
                                                             std::to_string(depth_) + "]");
        steps_ = shape[0], batch_ = shape[1];
        x_ = as_float32(call, call.input(kX));
        bias_ = floats(kB, {directions_, 2 * width_}, "bias");
        h_ = floats(kFirstHidden, {directions_, batch_, hidden_}, "first hidden state");
        if (kCell == Cell::Lstm) c_ = floats(kFirstCell, h_.shape, "first cell state");
        if (call.has_input(kPeepholes))
            peepholes_ = floats(kPeepholes, {directions_, 3 * hidden_}, "peepholes");
        if (call.has_input(kLengths)) read_lengths();
        if (call.wants_output(0)) y_ = call.allocate(call.dtype(), {steps_, directions_, batch_, hidden_});
    }

    void run() {
        if (steps_ > 0 && batch_ > 0) {
            const int64_t ahead = std::min(steps_, divide_up(kRowsAhead, batch_));
            from_x_ = call_.allocate(DType::Float32, {ahead * batch_, width_});
            gates_ = call_.allocate(DType::Float32, {batch_, width_});
            for (direction_ = 0; direction_ < directions_; ++direction_) run_direction(ahead);
        }
        std::vector<Tensor> results{y_, last(h_)};
        if (kCell == Cell::Lstm) results.push_back(last(c_));
        call_.set_wanted_outputs(std::move(results));
    }

  private:
    static constexpr int64_t kGates = kCell == Cell::Lstm ? 4 : kCell == Cell::Gru ? 3 : 1;

    // A float32 copy, or zeros. A product may read a panel past the end.
    Tensor floats(Input input, const Shape& shape, const char* role) const {
        const int64_t given = call_.has_input(input) ? volume(shape) : 0;
        REQUIRE(!call_.has_input(input) || call_.input(input).shape == shape,
                std::string("its ") + role + " has the shape " + describe(call_.input(input).shape) +
                    ", and must be " + describe(shape));
        Tensor copy = call_.allocate(DType::Float32, {volume(shape) + kPanelWidth});
        if (given) kernels_.widen(call_.input(input).dtype, call_.input(input).data, copy.as<float>(), given);
        std::fill(copy.as<float>() + given, copy.as<float>() + copy.size(), 0.0f);
        copy.shape = shape;
        return copy;
    }

    void read_lengths() {
        const Tensor& given = call_.input(kLengths);
        REQUIRE(given.shape == Shape{batch_}, "its sequence lengths have the shape " + describe(given.shape) +
                                                  ", and must be " + describe({batch_}));
        lengths_ = given.integers();
        for (const int64_t length : lengths_)
            REQUIRE(length >= 0 && length <= steps_, "a sequence length of " + std::to_string(length) +
                                                         " does not suit " + std::to_string(steps_) +
                                                         " steps");
    }

    // As in ONNX Runtime, a sequence whose length is given as zero ends in a state of zeros.
    Tensor last(const Tensor& state) const {
        for (int64_t row = 0; row < directions_ * std::ssize(lengths_); ++row)
            if (lengths_[row % batch_] == 0) std::fill_n(row_of(state, row), hidden_, 0.0f);
        if (call_.dtype() == DType::Float32) return state;
        const Tensor narrow = call_.allocate(call_.dtype(), state.shape);
        write(call_, state.as<float>(), narrow, 0, state.size());
        return narrow;
    }

    void run_direction(int64_t ahead) {
        const bool backwards = call_.integers("backwards")[direction_];
        for (int64_t done = 0; done < steps_; done += ahead) {
            const int64_t count = std::min(ahead, steps_ - done);
            const int64_t first = backwards ? steps_ - done - count : done;
            Product product = product_of(kW, x_.as<float>() + first * batch_ * depth_, depth_, 0, width_);
            product.bias -= width_;
            product.out = from_x_.data;
            multiply_in_parallel(call_, {&product, 1}, count * batch_);
            for (int64_t index = 0; index < count; ++index) {
                call_.stop_if_cancelled();
                const int64_t place = backwards ? count - 1 - index : index;
                step(first + place, row_of(from_x_, place * batch_));
            }
        }
    }

    // Writes some columns of the gates, with the bias of the recurrent weights.
    Product product_of(Input weights, const float* rows, int64_t depth, int64_t first,
                       int64_t columns) const {
        const Tensor& panels = call_.input(weights);
        Product product;
        use_panels(product, kernel_, panels.at(direction_ * panels.shape[1]), depth);
        product.rows = rows;
        product.row_stride = product.depth = depth;
        product.columns = columns;
        product.bias = row_of(bias_, direction_) + width_ + first;
        product.out = gates_.at(first);
        product.out_stride = width_;
        return product;
    }

    void multiply(Input weights, const float* rows, int64_t first, int64_t columns,
                  const float* added) const {
        Product product = product_of(weights, rows, hidden_, first, columns);
        product.residual = added;
        multiply_in_parallel(call_, {&product, 1}, batch_);
    }

    void step(int64_t time, const float* from_x) {
        float* state = row_of(h_, direction_ * batch_);
        multiply(kR, state, 0, kCell == Cell::Gru ? 2 * hidden_ : width_, from_x);
        if (kCell == Cell::Gru) multiply_candidate(state, from_x);
        call_.parallel_ranges(batch_, 4 * width_, [&](int64_t first, int64_t end, int) {
            for (int64_t row = first; row < end; ++row) {
                float *gates = row_of(gates_, row), *h = state + row * hidden_;
                const bool is_over = !lengths_.empty() && time >= lengths_[row];
                if (is_over)
                    std::fill_n(gates, hidden_, 0.0f);
                else if (kCell == Cell::Lstm)
                    update_lstm(gates, h, row_of(c_, direction_ * batch_ + row));
                else if (kCell == Cell::Gru)
                    update_gru(gates, h, from_x + row * width_);
                else
                    activate(0, gates, h, hidden_);
                if (y_.data)
                    write(call_, is_over ? gates : h, y_,
                          ((time * directions_ + direction_) * batch_ + row) * hidden_, hidden_);
            }
        });
    }

    // A GRU's gates are update, reset and candidate. The reset gate scales the state, or else its product.
    void multiply_candidate(const float* state, const float* from_x) {
        const bool resets_later = call_.integer("linear_before_reset");
        const Tensor reset = resets_later ? Tensor() : call_.allocate(DType::Float32, {batch_, hidden_});
        for (int64_t row = 0; row < batch_; ++row) {
            float* gates = row_of(gates_, row);
            activate(0, gates, gates, 2 * hidden_);
            if (!resets_later) apply(Binary::Mul, gates + hidden_, state + row * hidden_, row_of(reset, row));
        }
        multiply(kCandidateR, resets_later ? state : reset.as<float>(), 2 * hidden_, hidden_,
                 resets_later ? nullptr : from_x + 2 * hidden_);
    }

    void update_gru(float* gates, float* h, const float* from_x) const {
        float *update = gates, *reset = gates + hidden_, *candidate = gates + 2 * hidden_;
        if (call_.integer("linear_before_reset"))
            add_product(from_x + 2 * hidden_, reset, candidate, candidate);
        activate(1, candidate, candidate, hidden_);
        for (int64_t k = 0; k < hidden_; ++k) h[k] = (1 - update[k]) * candidate[k] + update[k] * h[k];
    }

    void update_lstm(float* gates, float* h, float* c) const {
        float *input = gates, *output = gates + hidden_, *forget = gates + 2 * hidden_,
              *candidate = gates + 3 * hidden_;
        const float* peepholes = peepholes_.data ? row_of(peepholes_, direction_) : nullptr;
        if (peepholes) {
            add_product(input, peepholes, c, input);
            add_product(forget, peepholes + 2 * hidden_, c, forget);
            for (float* gate : {input, forget}) activate(0, gate, gate, hidden_);
        } else {
            activate(0, gates, gates, 3 * hidden_);
        }
        activate(1, candidate, candidate, hidden_);
        for (int64_t k = 0; k < hidden_; ++k) c[k] = forget[k] * c[k] + input[k] * candidate[k];
        if (peepholes) {
            add_product(output, peepholes + hidden_, c, output);
            activate(0, output, output, hidden_);
        }
        activate(2, c, h, hidden_);
        apply(Binary::Mul, output, h, h);
    }

    // By the direction's first, second or third function.
    void activate(size_t which, const float* in, float* out, int64_t count) const {
        const Shape& functions = call_.integers("function");
        const auto kind = static_cast<Unary>(functions[direction_ * functions.size() / directions_ + which]);
        kernels_.unary({kind}, in, out, count);
    }

    void apply(Binary function, const float* left, const float* right, float* out) const {
        kernels_.binary(function, left, right, out, hidden_);
    }

    void add_product(const float* term, const float* left, const float* right, float* out) const {
        for (int64_t k = 0; k < hidden_; ++k) out[k] = term[k] + left[k] * right[k];
    }

    Call& call_;
    const Kernels& kernels_;
    const ProductKernel& kernel_;
    const int64_t depth_, hidden_, width_, directions_;
    int64_t steps_ = 0, batch_ = 0, direction_ = 0;
    Shape lengths_;
    Tensor x_, bias_, peepholes_, h_, c_, y_, from_x_, gates_;
};

template <Cell kCell>
void recur(Call& call) {
    Recurrence<kCell>(call).run();
}

}  // namespace

OperatorTable recurrent_operators() {
    return {{"gru", {recur<Cell::Gru>}}, {"lstm", {recur<Cell::Lstm>}}, {"rnn", {recur<Cell::Rnn>}}};
}

}  // namespace narrowcast
