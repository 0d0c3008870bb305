#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace narrowcast {

// The memory of one run. Blocks come back as their last tensor dies and are handed out again, most
// recent first, so a run works in a few cache-warm blocks. Arenas outlive runs and serve every network.
class Arena {
  public:
    struct Return {
        void operator()(Arena* arena) const;
    };
    using Lease = std::unique_ptr<Arena, Return>;

    static Lease lease(int64_t limit);
    ~Arena();

    // 64-byte aligned. Must be released, on the run's own thread, before the lease ends.
    std::shared_ptr<void> allocate(int64_t bytes);

    // Takes a block out of its arena, so that it can outlive the run without a copy. It is then the
    // caller's to free(). Null if the block is already taken, or is not an arena's.
    static void* adopt(const std::shared_ptr<void>& block);

  private:
    struct Block {
        void* memory;
        int64_t bytes;
    };

    struct Recycler {
        void operator()(void*) const;

        Arena* arena;
        Block block;
        int64_t asked;
    };

    void shrink_to(int64_t idle_bytes);

    std::vector<Block> idle_;
    int64_t in_use_ = 0;
    int64_t limit_ = 0;
};

// Released with free().
void* allocate_aligned(int64_t bytes);

}  // namespace narrowcast
