#include "packed.h"

#include <cstring>
#include <exception>
#include <utility>

namespace narrowcast {
namespace {

using Table = std::vector<Tensor>;

int64_t rows_of(const Tensor& tensor) { return volume(tensor.shape, 0, tensor.rank() - 1); }

bool have_same_rows(const Tensor& one, const Tensor& other) {
    return std::equal(one.shape.begin(), one.shape.end() - 1, other.shape.begin(), other.shape.end() - 1);
}

// Each request has its own table of tensors. A stretch of steps that work on rows runs on one more table,
// where they are laid end to end. All else, attention included, never sees another request's values.
class LaneRun {
  public:
    LaneRun(const Program& program, const std::vector<RowUse>& uses, const Resources& resources)
        : program_(program),
          uses_(uses),
          resources_(resources),
          joined_(program.table_of({})),
          is_constant_(program.slot_count) {
        for (const auto& [slot, tensor] : program.constants) is_constant_[slot] = true;
    }

    void run(Lane& lane, Tensor (*keep)(const Tensor&)) {
        for (const Request& request : lane) tables_.push_back(program_.table_of(request));
        for (size_t first = 0, end; first < uses_.size(); first = end) {
            if ((end = run_joined(first)) > first) continue;
            end = std::find(uses_.begin() + first + 1, uses_.end(), RowUse::Leads) - uses_.begin();
            for (Table& table : tables_) program_.run_steps(first, end, table, resources_);
        }
        for (size_t index = 0; index < lane.size(); ++index) {
            lane[index].clear();
            for (const Tensor& output : program_.outputs_in(tables_[index], resources_))
                lane[index].push_back(keep(output));
        }
    }

  private:
    // Runs the longest stretch from `first` whose rows can be joined, and returns its end.
    size_t run_joined(size_t first) {
        if (uses_[first] != RowUse::Leads || tables_.size() < 2) return first;
        const int leader = program_.steps[first].inputs[0];
        std::vector<int> taken, made;
        const auto is_new = [&](int slot) {
            return slot != kAbsent && !is_constant_[slot] && !std::ranges::count(taken, slot) &&
                   !std::ranges::count(made, slot);
        };
        size_t end = first;
        for (; end < uses_.size() && uses_[end] != RowUse::Apart; ++end) {
            const Step& step = program_.steps[end];
            if (std::ranges::any_of(step.inputs,
                                    [&](int slot) { return is_new(slot) && !lines_up(slot, leader); }))
                break;
            for (const int slot : step.inputs)
                if (is_new(slot)) taken.push_back(slot);
            made.insert(made.end(), step.outputs.begin(), step.outputs.end());
        }
        if (end == first) return first;

        std::vector<Shape> shapes;
        for (const Table& table : tables_) shapes.push_back(table[leader].shape);
        for (const int slot : taken) joined_[slot] = join(slot);
        for (size_t index = first; index < end; ++index)
            for (const int slot : program_.steps[index].releases)
                for (Table& table : tables_) table[slot] = {};
        program_.run_steps(first, end, joined_, resources_);
        for (const int slot : taken) joined_[slot] = {};
        for (const int slot : made)
            if (joined_[slot].data) share_out(slot, shapes);
        return end;
    }

    // Whether the tensor has one width in all requests, and in each a row for every row of the leader.
    bool lines_up(int slot, int leader) const {
        return std::ranges::all_of(tables_, [&](const Table& table) {
            const Tensor& tensor = table[slot];
            return tensor.rank() > 0 && tensor.size() > 0 && !tensor.channels_last &&
                   tensor.shape.back() == tables_[0][slot].shape.back() &&
                   have_same_rows(tensor, table[leader]);
        });
    }

    // The results of an earlier stretch still lie end to end, and need no copy.
    Tensor join(int slot) const {
        Tensor whole = tables_[0][slot];
        int64_t rows = 0, width = whole.shape.back();
        bool is_in_place = whole.owner != nullptr;
        for (const Table& table : tables_) {
            is_in_place =
                is_in_place && table[slot].owner == whole.owner && table[slot].data == whole.at(rows * width);
            rows += rows_of(table[slot]);
        }
        whole.shape = {rows, width};
        if (is_in_place) return whole;
        whole.owner = resources_.arena.allocate(whole.bytes());
        char* next = whole.data = static_cast<char*>(whole.owner.get());
        for (const Table& table : tables_) {
            std::memcpy(next, table[slot].data, table[slot].bytes());
            next += table[slot].bytes();
        }
        return whole;
    }

    void share_out(int slot, const std::vector<Shape>& shapes) {
        const Tensor whole = std::exchange(joined_[slot], {});
        char* next = whole.data;
        for (size_t index = 0; index < tables_.size(); ++index) {
            Tensor& part = tables_[index][slot] = {whole.dtype, shapes[index], next, whole.owner};
            part.shape.back() = whole.shape.back();
            next += part.bytes();
        }
    }

    const Program& program_;
    const std::vector<RowUse>& uses_;
    const Resources& resources_;
    std::vector<Table> tables_;
    Table joined_;
    std::vector<bool> is_constant_;
};

}  // namespace

void run_packed(const Program& program, const std::vector<RowUse>& uses, std::vector<Lane>& lanes,
                int threads, Control& control, Tensor (*keep)(const Tensor&)) {
    int64_t size = 0;
    for (const Lane& lane : lanes)
        for (const Request& request : lane) size += elements_in(request);
    const Team team(threads, *program.widths, size);
    ThreadPool& pool = team.pool();
    const int64_t at_once = std::clamp<int64_t>(std::ssize(lanes), 1, pool.threads());
    std::vector<std::optional<std::string>> overflows(lanes.size());
    std::vector<std::exception_ptr> faults(lanes.size());
    const auto run_lane = [&](int64_t index, ThreadPool& own) {
        try {
            const Arena::Lease arena = Arena::lease(control.max_bytes / at_once);
            const Resources resources{*arena, own, control.cancelled, overflows[index]};
            LaneRun(program, uses, resources).run(lanes[index], keep);
        } catch (...) {
            faults[index] = std::current_exception();
        }
    };
    if (lanes.size() == 1) {
        run_lane(0, pool);
    } else {
        ThreadPool& alone = ThreadPool::shared(1);
        pool.run(std::ssize(lanes), [&](int64_t index, int) { run_lane(index, alone); });
    }
    for (const auto& layer : overflows)
        if (layer && !control.overflowed_layer) control.overflowed_layer = layer;
    for (const std::exception_ptr& fault : faults)
        if (fault) std::rethrow_exception(fault);
    team.succeeded();
}

}  // namespace narrowcast
