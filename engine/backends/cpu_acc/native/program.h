#pragma once

#include <functional>
#include <optional>

#include "step.h"
#include "team.h"

namespace narrowcast {

int64_t physical_memory();

// One run's link to its caller, who may cancel it from another thread.
struct Control {
    std::atomic<bool> cancelled{false};
    int64_t max_bytes = physical_memory();
    // The first in which a finite value overflowed 16 bits. It is set even if a later step then fails.
    std::optional<std::string> overflowed_layer;
};

int64_t elements_in(const std::vector<Tensor>& tensors);

const Operator& find_operator(const std::string& name);

// The steps of one partition. Shapes are worked out as the steps run, so a new shape costs nothing extra.
struct Program {
    // Receives the outputs while their memory is still the run's.
    using Collector = std::function<void(const std::vector<Tensor>& outputs)>;

    std::vector<Step> steps;
    std::vector<std::pair<int, Tensor>> constants;
    std::vector<int> inputs, outputs;
    std::vector<DType> input_dtypes;
    int cache_input = kAbsent;  // Its size says nothing of a run's work.
    int slot_count = 0;
    const Kernels* kernels = nullptr;
    int threads = 1;
    std::shared_ptr<Widths> widths = std::make_shared<Widths>();

    void run(const std::vector<Tensor>& feed, Control& control, const Observer& observe,
             const Collector& collect) const;

    // As a body of the step that `call` runs. The table may be that of an earlier trip.
    std::vector<Tensor> run_inside(Call& call, std::vector<Tensor> feed, std::vector<Tensor>& slots) const;

    // The parts of a run: a table with the constants and the feed, steps [first, end) on it, and its outputs.
    std::vector<Tensor> table_of(const std::vector<Tensor>& feed) const;
    void run_steps(size_t first, size_t end, std::vector<Tensor>& slots, const Resources& resources) const;
    std::vector<Tensor> outputs_in(std::vector<Tensor>& slots, const Resources& resources) const;
};

}  // namespace narrowcast
