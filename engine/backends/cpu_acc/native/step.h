// A step of a program, and what an operator sees while it runs one.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "arena.h"
#include "parameters.h"
#include "tensor.h"
#include "thread_pool.h"

namespace narrowcast {

class Call;
struct Program;

struct Operator {
    void (*run)(Call&) = nullptr;
    // Otherwise the step loop puts channels-last inputs back in ONNX's order first.
    bool takes_channels_last = false;
    // Instead of `run`: does the work of several steps, to the same bits, or else returns false. It may leave
    // out the outputs that only those steps read.
    bool (*run_together)(std::span<Call>) = nullptr;
};

using OperatorTable = std::map<std::string, Operator, std::less<>>;

// A step has few, so a list is searched faster than a tree.
template <class T>
using Parameters = std::vector<std::pair<Key, T>>;

constexpr int kAbsent = -1;

struct Step {
    std::string layer;
    Operator op;
    std::vector<int> inputs, outputs, releases;  // Slots of the run's table of tensors.
    DType dtype;                                 // Of the outputs.
    Parameters<Shape> integers;
    Parameters<float> numbers;
    // The first step of a group says how many there are, and what may run them together.
    size_t group_size = 1;
    Operator group{};
    std::vector<const Program*> bodies{};  // Of an If, a Loop or a Scan.
};

struct Cancelled : std::exception {};

using Observer = std::function<void(const Step& step, double ms, const std::vector<Tensor>& outputs)>;

// What one thread's part of a run works with.
struct Resources {
    Arena& arena;
    ThreadPool& pool;
    const std::atomic<bool>& cancelled;
    std::optional<std::string>& overflowed_layer;
    Observer observe{};
};

class Call {
  public:
    Call(const Step& step, std::vector<Tensor>& slots, const Kernels& kernels, const Resources& resources)
        : kernels(kernels),
          resources(resources),
          step_(step),
          slots_(slots),
          arena_(resources.arena),
          pool_(resources.pool) {}

    const Kernels& kernels;
    const Resources& resources;
    double ms_in_bodies = 0;  // Measured only for an observer.

    const Program& body(size_t index) const { return *step_.bodies.at(index); }
    void stop_if_cancelled() const {
        if (resources.cancelled.load(std::memory_order_relaxed)) throw Cancelled();
    }

    size_t input_count() const { return step_.inputs.size(); }
    size_t output_count() const { return step_.outputs.size(); }
    bool has_input(size_t index) const { return index < input_count() && step_.inputs[index] != kAbsent; }
    const Tensor& input(size_t index) const {
        REQUIRE(has_input(index), "input " + std::to_string(index) + " is missing");
        return slots_[step_.inputs[index]];
    }
    // Whether nothing reads the input's memory after this step, which may then write over it.
    bool may_overwrite(size_t index) const {
        return has_input(index) && input(index).owner.use_count() == 1 &&
               std::ranges::count(step_.releases, step_.inputs[index]);
    }
    DType dtype() const { return step_.dtype; }
    void set_output(Tensor tensor, size_t index = 0) { slots_[step_.outputs.at(index)] = std::move(tensor); }
    // For an operator whose outputs may be omitted. "wanted" lists the positions of the others.
    bool wants_output(int64_t position) const { return std::ranges::count(integers("wanted"), position); }
    void set_wanted_outputs(std::vector<Tensor> all) {
        size_t index = 0;
        for (const int64_t position : integers("wanted")) set_output(std::move(all.at(position)), index++);
    }

    bool has(Key name) const { return find(step_.integers, name) || find(step_.numbers, name); }
    const Shape& integers(Key name) const { return parameter(step_.integers, name); }
    int64_t integer(Key name) const { return integers(name).at(0); }
    float number(Key name) const { return parameter(step_.numbers, name); }
    // What older opsets give as an attribute and newer ones as an input. Empty when there is neither.
    Shape integers_or_input(Key name, size_t index) const {
        return has(name) ? integers(name) : has_input(index) ? input(index).integers() : Shape{};
    }

    Tensor allocate(DType dtype, Shape shape, bool channels_last = false) const {
        std::shared_ptr<void> block = arena_.allocate(volume(shape) * size_of(dtype));
        return {dtype, std::move(shape), static_cast<char*>(block.get()), block, channels_last};
    }
    // Row `thread` of the result is that thread's own.
    Tensor scratch_per_thread(int64_t floats) const {
        return allocate(DType::Float32, {pool_.threads(), round_up(floats, 16)});
    }

    int threads() const { return pool_.threads(); }

    // Calls body(task, thread). `cost` is the whole loop's, in elements handled; a small loop stays here.
    template <class Body>
    void parallel(int64_t tasks, double cost, const Body& body) const {
        if (cost >= kWorthSharing) return pool_.run(tasks, body);
        for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    }

    // Calls body(first, end, thread) on ranges of items that each handle `item_cost` elements.
    template <class Body>
    void parallel_ranges(int64_t items, int64_t item_cost, const Body& body) const {
        const int64_t grain = std::max<int64_t>(1, kWorthSharing / 4 / std::max<int64_t>(item_cost, 1));
        parallel(divide_up(items, grain), double(items) * double(item_cost), [&](int64_t task, int thread) {
            body(task * grain, std::min(items, (task + 1) * grain), thread);
        });
    }

    void note_overflow(bool happened) {
        if (happened) __atomic_store_n(&overflowed_, true, __ATOMIC_RELAXED);
    }
    bool overflowed() const { return __atomic_load_n(&overflowed_, __ATOMIC_RELAXED); }

  private:
    static constexpr int64_t kWorthSharing = 16384;

    template <class T>
    static const T* find(const Parameters<T>& parameters, Key name) {
        for (const auto& [own, value] : parameters)
            if (own == name) return &value;
        return nullptr;
    }

    template <class T>
    static const T& parameter(const Parameters<T>& parameters, Key name) {
        const T* found = find(parameters, name);
        if (!found) throw std::logic_error("the step has no parameter " + name.name());
        return *found;
    }

    const Step& step_;
    std::vector<Tensor>& slots_;
    Arena& arena_;
    ThreadPool& pool_;
    bool overflowed_ = false;
};

inline float* row_of(const Tensor& matrix, int64_t row) {
    return matrix.as<float>() + row * matrix.shape.back();
}

}  // namespace narrowcast
