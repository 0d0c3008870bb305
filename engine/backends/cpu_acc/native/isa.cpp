#include "isa.h"

#include <stdexcept>

#include "self_check.h"

namespace narrowcast {
namespace {

using Tables = std::vector<std::pair<std::string, const Kernels*>>;

Tables runnable() {
    Tables tables;
#if defined(NARROWCAST_X86)
    // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        tables.emplace_back("avx512", &avx512_kernels);
    if (avx2) tables.emplace_back("avx2", &avx2_kernels);
#elif defined(NARROWCAST_ARM)
    tables.emplace_back("neon", &neon_kernels);
#endif
    return tables;
}

const Tables& supported() {
    static const Tables checked = [] {
        Tables tables = runnable();
        const std::vector<float> expected = exercise(portable_kernels);
        std::erase_if(tables, [&](const auto& entry) { return !agree(exercise(*entry.second), expected); });
        tables.emplace_back("portable", &portable_kernels);
        return tables;
    }();
    return checked;
}

}  // namespace

std::vector<std::string> supported_isas() {
    std::vector<std::string> names;
    for (const auto& [name, table] : supported()) names.push_back(name);
    return names;
}

const Kernels& kernels_for(const std::string& isa) {
    for (const auto& [name, table] : supported())
        if (name == isa) return *table;
    throw std::invalid_argument("this CPU cannot run the " + isa + " kernels");
}

}  // namespace narrowcast
