#include "isa.h"

#include <stdexcept>

namespace narrowcast {
namespace {

std::vector<std::pair<std::string, const Kernels*>> supported() {
    std::vector<std::pair<std::string, const Kernels*>> tables;
#if defined(NARROWCAST_X86)
    // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        tables.emplace_back("avx2", &avx2_kernels);
#endif
    tables.emplace_back("portable", &portable_kernels);
    return tables;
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
