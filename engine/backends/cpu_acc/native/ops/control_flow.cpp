// If, Loop and Scan. Their bodies are programs of their own, which share the run's memory and threads.
//
// A step's inputs are the operator's own, then "captures" tensors that every body reads, then for each
// stacked output what it is after no trips.
#include <cstring>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"
#include "program.h"

namespace narrowcast {
namespace {

using Tensors = std::vector<Tensor>;

class BodyRun {
  public:
    BodyRun(Call& call, size_t index, size_t stacked)
        : call_(call),
          program_(call.body(index)),
          slots_(program_.table_of({})),
          end_of_captures_(call.input_count() - stacked),
          own_inputs_(end_of_captures_ - call.integer("captures")) {}

    size_t own_inputs() const { return own_inputs_; }

    Tensors operator()(Tensors feed) {
        for (size_t index = own_inputs_; index < end_of_captures_; ++index)
            feed.push_back(call_.input(index));
        return program_.run_inside(call_, std::move(feed), slots_);
    }

  private:
    Call& call_;
    const Program& program_;
    Tensors slots_;
    size_t end_of_captures_, own_inputs_;
};

// An output that gains an entry with each trip. It grows in the run's memory, so the limit ends a long loop.
class Stacked {
  public:
    explicit Stacked(const Tensor& empty)
        : dtype_(empty.dtype), entry_(empty.shape.begin() + 1, empty.shape.end()) {}

    void expect(const Shape& entry) { entry_ = entry; }

    void append(const Call& call, const Tensor& value) {
        if (count_ == 0) expect(value.shape);
        REQUIRE(value.shape == entry_, "its trips give the shapes " + describe(entry_) + " and then " +
                                           describe(value.shape) + ", which cannot be stacked");
        const int64_t size = value.size();
        if ((count_ + 1) * size > memory_.shape[0]) {
            const Tensor larger = call.allocate(dtype_, {(count_ + count_ / 2 + 1) * size});
            copy_run(dtype_, memory_.data, 1, larger.data, 1, count_ * size);
            memory_ = larger;
        }
        if (size > 0) copy_run(dtype_, value.data, 1, memory_.at(count_ * size), 1, size);
        ++count_;
    }

    Tensor stacked(const Call& call) const {
        Shape shape = entry_;
        shape.insert(shape.begin(), count_);
        return memory_.data ? Tensor{dtype_, shape, memory_.data, memory_.owner}
                            : call.allocate(dtype_, shape);
    }

  private:
    DType dtype_;
    Shape entry_;
    int64_t count_ = 0;
    Tensor memory_{DType::Float32, {0}, nullptr, nullptr};
};

// What a Loop or a Scan hands from trip to trip, and what it collects.
struct Trips {
    Trips(Call& call, size_t first_carried) : body(call, 0, call.integer("stacked")) {
        for (int64_t index = 0; index < call.integer("carried"); ++index)
            state.push_back(call.input(first_carried + index));
        for (size_t index = call.input_count() - call.integer("stacked"); index < call.input_count(); ++index)
            stacks.emplace_back(call.input(index));
    }

    // Takes the body's results from `first` on.
    void keep(const Call& call, Tensors results, size_t first) {
        for (Tensor& value : state) value = std::move(results.at(first++));
        for (Stacked& stack : stacks) stack.append(call, results.at(first++));
    }

    BodyRun body;
    Tensors state;
    std::vector<Stacked> stacks;
};

int64_t single(const Call& call, const Tensor& tensor, const char* role) {
    REQUIRE(tensor.size() == 1, std::string("its ") + role + " has " + std::to_string(tensor.size()) +
                                    " values, and must have one");
    return scalar<int64_t>(call, tensor);
}

void branch(Call& call) {
    call.set_wanted_outputs(BodyRun(call, single(call, call.input(0), "condition") ? 0 : 1, 0)({}));
}

void loop(Call& call) {
    Trips trips(call, 2);
    const auto counter = [&](DType dtype, size_t position, int64_t value) {
        const Tensor tensor = call.allocate(dtype, Shape(call.integers("counter_ranks").at(position), 1));
        write(call, &value, tensor, 0, 1);
        return tensor;
    };
    bool goes_on = !call.has_input(1) || single(call, call.input(1), "condition");
    const int64_t count = call.has_input(0) ? single(call, call.input(0), "count") : INT64_MAX;
    for (int64_t trip = 0; trip < count && goes_on; ++trip) {
        Tensors feed{counter(DType::Int64, 0, trip), counter(DType::Bool, 1, 1)};
        std::ranges::move(trips.state, std::back_inserter(feed));
        Tensors results = trips.body(std::move(feed));
        goes_on = single(call, results.at(0), "condition");
        trips.keep(call, std::move(results), 1);
    }
    for (const Stacked& stack : trips.stacks) trips.state.push_back(stack.stacked(call));
    call.set_wanted_outputs(std::move(trips.state));
}

size_t scanned_axis(const Tensor& tensor, int64_t axis, const char* side) {
    REQUIRE(axis >= -std::ssize(tensor.shape) && axis < std::ssize(tensor.shape),
            std::string("an ") + side + " of shape " + describe(tensor.shape) + " has no axis " +
                std::to_string(axis));
    return resolve_axis(axis, tensor.rank());
}

Shape without(Shape values, size_t axis) {
    values.erase(values.begin() + axis);
    return values;
}

// The stack's entries along `given_axis`, in the order of the trips or its reverse.
Tensor along(const Call& call, const Tensor& stacked, int64_t given_axis, bool backwards) {
    const size_t axis = scanned_axis(stacked, given_axis, "output");
    Shape shape = stacked.shape, strides = stacked.strides();
    const int64_t offset = backwards ? (shape[0] - 1) * strides[0] : 0;
    if (backwards) strides[0] = -strides[0];
    for (Shape* values : {&shape, &strides})
        std::rotate(values->begin(), values->begin() + 1, values->begin() + axis + 1);
    return gathered(call, stacked, shape, strides, offset);
}

void scan(Call& call) {
    Trips trips(call, 0);
    const size_t carried = trips.state.size(), scanned = trips.body.own_inputs() - carried;
    Shape axes, lengths;
    for (size_t index = 0; index < scanned; ++index) {
        const Tensor& input = call.input(carried + index);
        axes.push_back(scanned_axis(input, call.integers("scan_input_axes").at(index), "input"));
        lengths.push_back(input.shape[axes.back()]);
    }
    const int64_t length = lengths.at(0);
    REQUIRE(std::ranges::count(lengths, length) == std::ssize(lengths),
            "its inputs have the lengths " + describe(lengths) + " along the axes that it scans");

    if (length == 0) {  // Only the body knows the other sizes of what it would give.
        Tensors feed = trips.state;
        for (size_t index = 0; index < scanned; ++index) {
            const Tensor& input = call.input(carried + index);
            feed.push_back(call.allocate(input.dtype, without(input.shape, axes[index])));
            std::memset(feed.back().data, 0, feed.back().bytes());
        }
        try {
            const Tensors results = trips.body(std::move(feed));
            for (size_t index = 0; index < trips.stacks.size(); ++index)
                trips.stacks[index].expect(results.at(carried + index).shape);
        } catch (const BadData&) {  // The declared sizes stand.
        }
    }
    for (int64_t trip = 0; trip < length; ++trip) {
        Tensors feed;
        std::ranges::move(trips.state, std::back_inserter(feed));
        for (size_t index = 0; index < scanned; ++index) {
            const Tensor& input = call.input(carried + index);
            const Shape strides = input.strides();
            const int64_t axis = axes[index];
            const int64_t place = call.integers("scan_input_directions").at(index) ? length - 1 - trip : trip;
            feed.push_back(gathered(call, input, without(input.shape, axis), without(strides, axis),
                                    place * strides[axis]));
        }
        trips.keep(call, trips.body(std::move(feed)), 0);
    }
    for (size_t index = 0; index < trips.stacks.size(); ++index)
        trips.state.push_back(along(call, trips.stacks[index].stacked(call),
                                    call.integers("scan_output_axes").at(index),
                                    call.integers("scan_output_directions").at(index)));
    call.set_wanted_outputs(std::move(trips.state));
}

}  // namespace

OperatorTable control_flow_operators() { return {{"if", {branch}}, {"loop", {loop}}, {"scan", {scan}}}; }

}  // namespace narrowcast
