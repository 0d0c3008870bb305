#pragma once

#include "step.h"

namespace narrowcast {

// In floats, for either kind of kernel.
inline int64_t attention_scratch(const Head& head) {
    const int64_t row = round_up(head.depth, kPanelWidth) + round_up(head.width, kPanelWidth);
    return volume({head.keys + kQueryBlock + kPanelWidth, row + kQueryBlock});
}

// Computes head_at(index) for each index. No head has more queries or keys than `largest`.
template <class HeadAt>
void attend_in_parallel(Call& call, decltype(Kernels::attend) attend, int64_t heads, const Head& largest,
                        const HeadAt& head_at) {
    const int64_t pieces =
        std::min(divide_up(call.threads(), heads), divide_up(largest.queries, kQueryBlock));
    const Tensor scratch = call.scratch_per_thread(attention_scratch(largest));
    const double cost = double(heads) * double(largest.queries + 16) * double(largest.keys) *
                        double(largest.depth + largest.width) / 8;
    call.parallel(heads * pieces, cost, [&](int64_t task, int thread) {
        call.note_overflow(attend(head_at(task / pieces), task % pieces, pieces, row_of(scratch, thread)));
    });
}

}  // namespace narrowcast
