#include "program.h"

#include <unistd.h>

#include <chrono>

#include "ops/operators.h"
#include "ops/strided.h"

namespace narrowcast {
namespace {

using Clock = std::chrono::steady_clock;

double ms_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

std::vector<Tensor> in_onnx_order(const Call& call, const std::vector<Tensor>& slots,
                                  const std::vector<int>& wanted) {
    std::vector<Tensor> tensors;
    for (const int slot : wanted) tensors.push_back(with_layout(call, slots[slot], false));
    return tensors;
}

void run_step(const Step& step, Call& call, std::vector<Tensor>& slots) {
    const auto named = [&](const std::exception& fault) {
        const std::string message = fault.what();  // A layer inside a body has named itself.
        return message.starts_with("layer \"") ? message : "layer \"" + step.layer + "\": " + message;
    };
    try {
        if (!step.op.takes_channels_last)
            for (const int slot : step.inputs)
                if (slot != kAbsent && slots[slot].channels_last)
                    slots[slot] = with_layout(call, slots[slot], false);
        step.op.run(call);
    } catch (const BadData& fault) {
        throw BadData(named(fault));
    } catch (const OverLimit& fault) {
        throw OverLimit(named(fault));
    }
}

// Runs a group's steps in one go, if the shapes suit that. If one is at fault, running it alone names it.
bool run_together(std::span<const Step> group, std::vector<Call> calls,
                  std::optional<std::string>& overflowed_layer) {
    try {
        if (!group[0].group.run_together(calls)) return false;
    } catch (const BadData&) {
        return false;
    } catch (const OverLimit&) {
        return false;
    }
    for (size_t index = 0; index < group.size(); ++index)
        if (calls[index].overflowed() && !overflowed_layer) overflowed_layer = group[index].layer;
    return true;
}

}  // namespace

int64_t physical_memory() {
    static const int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGE_SIZE);
    return bytes;
}

int64_t elements_in(const std::vector<Tensor>& tensors) {
    int64_t count = 0;
    for (const Tensor& tensor : tensors) count += tensor.size();
    return count;
}

const Operator& find_operator(const std::string& name) {
    static const OperatorTable operators = [] {
        OperatorTable all;
        for (const auto family : kOperatorFamilies) all.merge(family());
        return all;
    }();
    const auto found = operators.find(name);
    if (found == operators.end()) throw std::invalid_argument("there is no native operator " + name);
    return found->second;
}

void Program::run(const std::vector<Tensor>& feed, Control& control, const Observer& observe,
                  const Collector& collect) const {
    const int64_t cached = cache_input == kAbsent ? 0 : feed[cache_input].size();
    const Team team(threads, *widths, elements_in(feed) - cached);
    const Arena::Lease arena = Arena::lease(control.max_bytes);
    const Resources resources{*arena, team.pool(), control.cancelled, control.overflowed_layer, observe};
    std::vector<Tensor> slots = table_of(feed);
    run_steps(0, steps.size(), slots, resources);
    collect(outputs_in(slots, resources));
    if (!observe) team.succeeded();
}

std::vector<Tensor> Program::run_inside(Call& call, std::vector<Tensor> feed,
                                        std::vector<Tensor>& slots) const {
    call.stop_if_cancelled();  // A body may have no steps.
    REQUIRE(feed.size() == inputs.size(), "its body takes another number of inputs");
    for (size_t index = 0; index < feed.size(); ++index) {
        REQUIRE(feed[index].dtype == input_dtypes[index], "its body takes inputs of other dtypes");
        slots[inputs[index]] = std::move(feed[index]);
    }
    const auto start = call.resources.observe ? Clock::now() : Clock::time_point();
    run_steps(0, steps.size(), slots, call.resources);
    if (call.resources.observe) call.ms_in_bodies += ms_since(start);
    return in_onnx_order(call, slots, outputs);
}

std::vector<Tensor> Program::table_of(const std::vector<Tensor>& feed) const {
    std::vector<Tensor> slots(slot_count);
    for (const auto& [slot, tensor] : constants) slots[slot] = tensor;
    for (size_t index = 0; index < feed.size(); ++index) slots[inputs[index]] = feed[index];
    return slots;
}

void Program::run_steps(size_t first, size_t end, std::vector<Tensor>& slots,
                        const Resources& resources) const {
    auto& [arena, pool, cancelled, overflowed_layer, observe] = resources;
    for (size_t index = first; index < end; ++index) {
        if (cancelled.load(std::memory_order_relaxed)) throw Cancelled();
        const Step& step = steps[index];
        if (step.group_size > 1 && index + step.group_size <= end && !observe) {
            const std::span group(&step, step.group_size);
            std::vector<Call> calls;
            for (const Step& member : group) calls.emplace_back(member, slots, *kernels, resources);
            if (run_together(group, std::move(calls), overflowed_layer)) {
                for (const Step& member : group)
                    for (const int slot : member.releases) slots[slot] = {};
                index += group.size() - 1;
                continue;
            }
        }
        const auto start = observe ? Clock::now() : Clock::time_point();
        Call call(step, slots, *kernels, resources);
        run_step(step, call, slots);
        if (call.overflowed() && !overflowed_layer) overflowed_layer = step.layer;
        if (observe) {
            const double ms = ms_since(start) - call.ms_in_bodies;
            observe(step, ms, in_onnx_order(call, slots, step.outputs));
        }
        for (const int slot : step.releases) slots[slot] = {};
    }
}

std::vector<Tensor> Program::outputs_in(std::vector<Tensor>& slots, const Resources& resources) const {
    const Step none{};
    return in_onnx_order(Call(none, slots, *kernels, resources), slots, outputs);
}

}  // namespace narrowcast
