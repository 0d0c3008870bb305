#include "arena.h"

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "tensor.h"

namespace narrowcast {
namespace {

constexpr int64_t kKeptBytes = int64_t{128} << 20;
constexpr size_t kKeptArenas = 8;
constexpr int64_t kHugePage = int64_t{2} << 20;

std::mutex spare_mutex;
// Never destroyed: a daemon thread may still be running when the process exits.
auto& spare_arenas = *new std::vector<std::unique_ptr<Arena>>;

// Four sizes to each doubling, so that requests of ever-changing length meet the same blocks.
int64_t size_class(int64_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
    return bytes + (bytes == 0);  // Slack would hide overruns.
#else
    if (bytes <= 256) return 256;
    const int64_t size = round_up(bytes, std::bit_floor(static_cast<uint64_t>(bytes)) / 4);
    // Huge pages spare a CNN a hundredth of its time, which is worth a third more memory.
    const int64_t whole = round_up(size, kHugePage);
    return 3 * whole <= 4 * size ? whole : size;
#endif
}

}  // namespace

void* allocate_aligned(int64_t bytes) {
    const bool huge = bytes >= 2 * kHugePage || bytes == kHugePage;
    void* memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePage : 64, bytes + (bytes == 0)) != 0)
        throw OverLimit("there is no memory for a tensor of " + std::to_string(bytes) + " bytes");
#if defined(MADV_HUGEPAGE)
    if (huge) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
    return memory;
}

Arena::Lease Arena::lease(int64_t limit) {
    std::lock_guard lock(spare_mutex);
    if (spare_arenas.empty()) spare_arenas.push_back(std::make_unique<Arena>());
    Lease arena(spare_arenas.back().release());
    spare_arenas.pop_back();
    arena->limit_ = limit;
    return arena;
}

void Arena::Return::operator()(Arena* arena) const {
    std::unique_ptr<Arena> owned(arena);
    owned->shrink_to(kKeptBytes);
    std::lock_guard lock(spare_mutex);
    if (spare_arenas.size() < kKeptArenas) spare_arenas.push_back(std::move(owned));
}

Arena::~Arena() { shrink_to(0); }

std::shared_ptr<void> Arena::allocate(int64_t bytes) {
    if (bytes > limit_ - in_use_)
        throw OverLimit("the run needs " + std::to_string(in_use_ + bytes) + " bytes, over its limit of " +
                        std::to_string(limit_));
    Block block{nullptr, size_class(bytes)};
    for (auto idle = idle_.end(); idle != idle_.begin() && !block.memory;)
        if ((--idle)->bytes == block.bytes) {
            block = *idle;
            idle = idle_.erase(idle);
        }
    if (!block.memory) {
        shrink_to(std::max(kKeptBytes, in_use_));
        block.memory = allocate_aligned(block.bytes);
    }
    in_use_ += bytes;
    return {block.memory, Recycler{this, block, bytes}};
}

void Arena::Recycler::operator()(void*) const {
    arena->in_use_ -= asked;
    if (block.memory) arena->idle_.push_back(block);
}

void* Arena::adopt(const std::shared_ptr<void>& block) {
    Recycler* recycler = std::get_deleter<Recycler>(block);
    return recycler ? std::exchange(recycler->block.memory, nullptr) : nullptr;
}

void Arena::shrink_to(int64_t idle_bytes) {
    int64_t held = 0;
    for (const Block& block : idle_) held += block.bytes;
    auto oldest = idle_.begin();
    for (; held > idle_bytes; ++oldest) {
        held -= oldest->bytes;
        free(oldest->memory);
    }
    idle_.erase(idle_.begin(), oldest);
}

}  // namespace narrowcast
