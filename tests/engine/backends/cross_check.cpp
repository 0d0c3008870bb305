// The self-check without Python, and the proof that it can fail.
// Any arguments are the instruction sets that it must find.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <cstdio>
#include <set>

#include "byte_coding.h"
#include "isa.h"
#include "self_check.h"

// The linker puts the program's code between these.
extern "C" const char __executable_start[], etext[];

namespace narrowcast {
namespace {

constexpr int kNoticed = 1;

int64_t do_nothing() { return 0; }

// In a child, since a kernel that lacks a function may well crash.
bool fails(const auto& check) {
    if (fork() == 0) {
        close(STDERR_FILENO);
        for (const int fault : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE})
            std::signal(fault, [](int) { _exit(kNoticed); });
        _exit(check() ? 0 : kNoticed);
    }
    int status = 0;
    return wait(&status) > 0 && status != 0;
}

// Empties each function of a record in turn. It finds them by their addresses, so a new field cannot escape.
template <class Record>
bool notices_each_empty_function(const char* name, const Record& record, const auto& check) {
    const auto words = std::bit_cast<std::array<uintptr_t, sizeof record / sizeof(uintptr_t)>>(record);
    std::set<uintptr_t> functions;
    bool noticed = !fails([&] { return check(record); });
    for (const uintptr_t& word : words) {
        const bool is_code = word >= uintptr_t(__executable_start) && word < uintptr_t(etext);
        if (!is_code || !functions.insert(word).second) continue;
        auto broken = words;
        std::ranges::replace(broken, word, uintptr_t(&do_nothing));
        if (fails([&] { return check(std::bit_cast<Record>(broken)); })) continue;
        std::printf("  %s: nothing checks the function at byte %zu of its record\n", name,
                    (&word - words.data()) * sizeof word);
        noticed = false;
    }
    return noticed && !functions.empty();
}

ProductKernel sound;

// Each spoils one number of one function's result.
constexpr void (*kSlips[])(ProductKernel&) = {
    [](ProductKernel& kernel) {
        kernel.tiles[0].by_rows[2] = [](const Product& product, const Tile& tile) {
            sound.tiles[0].by_rows[2](product, tile);
            tile.sums[kPanelWidth + 9] += 1;
        };
    },
    [](ProductKernel& kernel) {
        if (!kernel.widen_panel) return;
        kernel.widen_panel = [](const Product& product, int64_t panel, float* out) {
            sound.widen_panel(product, panel, out);
            out[product.depth * kPanelWidth - 1] += 1;
        };
    },
    [](ProductKernel& kernel) {
        if (!kernel.winograd_tile) return;
        kernel.winograd_tile = [](const WinogradTile& tile) {
            sound.winograd_tile(tile);
            tile.sums[5 * tile.sums_plane] += tile.row == 3;
        };
    },
    [](ProductKernel& kernel) {
        if (!kernel.winograd_filters) return;
        kernel.winograd_filters = [](int side, const char* panel, int64_t channels, int row, float* out,
                                     int64_t stride) {
            sound.winograd_filters(side, panel, channels, row, out, stride);
            out[(side + 2) * channels * kPanelWidth - 1] += row == 2;
        };
    },
    [](ProductKernel& kernel) {
        if (!kernel.convolve) return;
        kernel.convolve = [](const Product& product, const ByteOutput& output, int64_t first, int64_t end,
                             int64_t column) {
            const bool fitted = sound.convolve(product, output, first, end, column);
            output.bytes[end * product.out_stride - 1] ^= 1;
            return fitted;
        };
    },
};

bool notices_each_slip(const ProductKernel& kernel, const auto& check) {
    sound = kernel;
    return std::ranges::all_of(kSlips, [&](auto slip) {
        ProductKernel broken = kernel;
        slip(broken);
        const bool applies =
            broken.tiles[0].by_rows[2] != kernel.tiles[0].by_rows[2] ||
            broken.widen_panel != kernel.widen_panel || broken.winograd_filters != kernel.winograd_filters ||
            broken.winograd_tile != kernel.winograd_tile || broken.convolve != kernel.convolve;
        return !applies || !check(broken);
    });
}

bool notices_faults(const InstructionSet& set) {
    const std::vector<float> expected = exercise(*set.vectors);
    const auto agrees = [&](const Kernels& kernels) { return agree(exercise(kernels), expected); };
    bool noticed = set.name != set.base || notices_each_empty_function("vector loops", *set.vectors, agrees);
    const auto is_exact = [&](const ProductKernel& kernel) {
        return multiplies_exactly(*set.vectors, kernel);
    };
    for (int index = 0; index < set.products->count; ++index) {
        const ProductKernel& kernel = set.products->first[index];
        noticed &= notices_each_empty_function(kernel.format, kernel, is_exact) &&
                   notices_each_slip(kernel, is_exact);
    }
    return noticed;
}

}  // namespace
}  // namespace narrowcast

// AddressSanitizer calls this before its report, which takes long to write.
extern "C" __attribute__((visibility("default"))) void __asan_on_error() { _exit(narrowcast::kNoticed); }

int main(int count, char** arguments) {
    std::vector<std::string> found;
    bool passed = true;
    for (const auto& set : narrowcast::instruction_sets()) {
        const std::string fault = !set.fault.empty()                ? set.fault
                                  : narrowcast::notices_faults(set) ? ""
                                                                    : "a fault went unnoticed";
        std::printf("%s: %s\n", set.name.c_str(), fault.empty() ? "passes" : fault.c_str());
        passed &= fault.empty();
        found.push_back(set.name);
    }
    if (passed && (count == 1 || found == std::vector<std::string>(arguments + 1, arguments + count)))
        return 0;
    std::puts("FAILED: a set is at fault, or these are not the sets expected");
    return 1;
}
