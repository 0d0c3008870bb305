#include "isa.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "self_check.h"

#if defined(NARROWCAST_X86)
#include <cpuid.h>
#include <sys/syscall.h>
#elif defined(NARROWCAST_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace narrowcast {

// CMakeLists.txt compiles each of these.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;
extern const ProductKernels amx_products, avx512bf16_products, avx512vnni_products, avxvnni_products,
    bfmmla_products, bfdot_products, i8mm_products, sdot_products, emulated_amx_products,
    emulated_bf16_products, emulated_vnni_products;

namespace {

struct Built {
    InstructionSet set;
    bool runs;
};

Built width(const char* name, const Kernels& table, bool runs) {
    return {{name, name, &table, table.products}, runs};
}

Built extension(const char* name, const ProductKernels& products, const Built& base, bool runs) {
    return {{name, base.set.name, base.set.vectors, &products}, base.runs && runs};
}

#if defined(NARROWCAST_X86)
// A bit of CPUID's leaf 7, as Intel's manual names it.
struct Feature {
    unsigned subleaf;
    enum { Eax, Ebx, Ecx, Edx } word;
    int bit;
};
constexpr Feature kAvx512Vnni{0, Feature::Ecx, 11}, kAvxVnni{1, Feature::Eax, 4},
    kAvx512Bf16{1, Feature::Eax, 5}, kAmxBf16{0, Feature::Edx, 22}, kAmxTile{0, Feature::Edx, 24},
    kAmxInt8{0, Feature::Edx, 25};

bool has(Feature feature) {
    unsigned words[4] = {};  // A subleaf that the CPU lacks reads as zeros.
    __get_cpuid_count(7, feature.subleaf, &words[0], &words[1], &words[2], &words[3]);
    return words[feature.word] >> feature.bit & 1;
}

// Linux lends AMX's registers only to a process that asks.
bool may_use_amx() {
#if defined(__linux__)
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

std::vector<Built> for_this_architecture() {
    // Every CPU with AVX2 and FMA has F16C. Older compilers cannot ask about that, or about the extensions.
    const Built avx2 =
        width("avx2", avx2_kernels, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
    const Built avx512 = width("avx512", avx512_kernels,
                               avx2.runs && __builtin_cpu_supports("avx512bw") &&
                                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
    return {
        extension("amx", amx_products, avx512,
                  has(kAmxTile) && has(kAmxBf16) && has(kAmxInt8) && may_use_amx()),
        extension("avx512bf16", avx512bf16_products, avx512, has(kAvx512Bf16)),
        extension("avx512vnni", avx512vnni_products, avx512, has(kAvx512Vnni)),
        extension("avxvnni", avxvnni_products, avx2, has(kAvxVnni)),
        avx512,
        avx2,
    };
}
#elif defined(NARROWCAST_ARM)
std::vector<Built> for_this_architecture() {
    const Built neon = width("neon", neon_kernels, true);
#if defined(__linux__)
    // Linux's HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
    constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13, kBf16 = 1 << 14;
    const bool has_dot = getauxval(AT_HWCAP) & kDotProduct, has_i8mm = getauxval(AT_HWCAP2) & kI8mm,
               has_bf16 = getauxval(AT_HWCAP2) & kBf16;
    return {
        extension("bfmmla", bfmmla_products, neon, has_bf16),
        extension("bfdot", bfdot_products, neon, has_bf16),
        extension("i8mm", i8mm_products, neon, has_i8mm),
        extension("sdot", sdot_products, neon, has_dot),
        neon,
    };
#else
    return {neon};
#endif
}
#else
std::vector<Built> for_this_architecture() { return {}; }
#endif

const std::vector<Built>& built() {
    static const std::vector<Built> sets = [] {
        std::vector<Built> all = for_this_architecture();
        const Built portable = width("portable", portable_kernels, true);
        all.push_back(portable);
#if defined(NARROWCAST_EMULATE)
        all.push_back(extension("emulated_amx", emulated_amx_products, portable, true));
        all.push_back(extension("emulated_bf16", emulated_bf16_products, portable, true));
        all.push_back(extension("emulated_vnni", emulated_vnni_products, portable, true));
#endif
        return all;
    }();
    return sets;
}

std::string fault_of(const InstructionSet& set, const std::vector<float>& portable_results) {
    if (!agree(exercise(*set.vectors), portable_results))
        return "its vector loops disagree with the portable ones";
    for (int index = 0; index < set.products->count; ++index)
        if (const ProductKernel& kernel = set.products->first[index];
            !multiplies_exactly(*set.vectors, kernel))
            return std::string("its ") + kernel.format + " product gives wrong sums";
    return "";
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
    static const std::vector<InstructionSet> checked = [] {
        const std::vector<float> expected = exercise(portable_kernels);
        std::vector<InstructionSet> sets;
        for (const auto& [set, runs] : built())
            if (runs) sets.emplace_back(set).fault = fault_of(set, expected);
        return sets;
    }();
    return checked;
}

std::vector<std::string> supported_isas() {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets())
        if (set.name == set.base && set.fault.empty()) names.push_back(set.name);
    return names;
}

const Kernels& kernels_for(const std::string& isa) {
    for (const InstructionSet& set : instruction_sets())
        if (set.name == isa && set.fault.empty()) return *set.vectors;
    throw std::invalid_argument("this CPU cannot run the " + isa + " kernels");
}

const std::vector<NumberedKernel>& product_kernels() {
    static const std::vector<NumberedKernel> usable = [] {
        std::vector<NumberedKernel> kernels;
        int64_t number = 0;
        for (const Built& each : built()) {
            const auto set = std::ranges::find(instruction_sets(), each.set.name, &InstructionSet::name);
            for (int index = 0; index < each.set.products->count; ++index, ++number)
                if (each.runs && set->fault.empty())
                    kernels.push_back({number, &*set, set->products->first + index});
        }
        return kernels;
    }();
    return usable;
}

const NumberedKernel& product_kernel(int64_t number) {
    const auto found = std::ranges::find(product_kernels(), number, &NumberedKernel::number);
    if (found == product_kernels().end())
        throw std::invalid_argument("this CPU cannot run a step's product kernel");
    return *found;
}

int64_t second_level_cache() {
    static const int64_t bytes = [] {
        int64_t kibibytes = 0;
        std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kibibytes;
        // A larger one is shared between cores.
        return std::clamp<int64_t>(kibibytes ? kibibytes : 512, 256, 2048) << 10;
    }();
    return bytes;
}

}  // namespace narrowcast
