// Fresh random numbers. A layer with a seed runs elsewhere.
#include <random>

#include "ops/operators.h"
#include "ops/strided.h"
#include "ops/values.h"

namespace narrowcast {
namespace {

void random_normal_like(Call& call) {
    // Seeded for each call, so that no request can tell anything of another's numbers.
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    const float mean = call.number("mean"), scale = call.number("scale");
    const Tensor result = call.allocate(call.dtype(), call.input(0).shape);
    for (int64_t first = 0, size = result.size(); first < size; first += kRunLength) {
        float values[kRunLength];
        const int64_t count = std::min(kRunLength, size - first);
        std::generate_n(values, count, [&] { return mean + scale * normal(generator); });
        write(call, values, result, first, count);
    }
    call.set_output(result);
}

}  // namespace

OperatorTable random_operators() { return {{"random_normal_like", {random_normal_like, true}}}; }

}  // namespace narrowcast
