// Holds one table of kernels to another machine's: `write` prints the results, and `compare` reads them.
#include <cstdio>
#include <string_view>

#include "self_check.h"

int main(int count, char** arguments) {
    const std::vector<float> own = narrowcast::exercise(narrowcast::KERNEL_TABLE);
    if (count > 1 && std::string_view(arguments[1]) == "write")
        return std::fwrite(own.data(), sizeof(float), own.size(), stdout) != own.size();
    std::vector<float> other(own.size());
    other.resize(std::fread(other.data(), sizeof(float), other.size(), stdin));
    const bool same = narrowcast::agree(own, other);
    std::printf("%zu results %s\n", own.size(), same ? "agree" : "DIFFER");
    return !same;
}
