#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace narrowcast {

// Runs loops on the calling thread and some workers. The caller never waits for a worker to wake:
// each thread starts on its own share of the tasks, then takes what the others have left.
class ThreadPool {
  public:
    // One pool for each size, shared by every network and kept for the life of the process.
    static ThreadPool& shared(int threads) { return least_busy(threads, threads); }
    // Of as many pools of this size as `all_threads` make up, the first that the fewest runs are using.
    static ThreadPool& least_busy(int threads, int all_threads);

    int threads() const { return static_cast<int>(shares_.size()); }

    // Calls body(task, thread) for each task; `body` must not throw. While another caller has the
    // workers, this one does all the tasks itself.
    template <class Body>
    void run(int64_t tasks, const Body& body) {
        dispatch(tasks, &body, [](const void* erased, int64_t task, int thread) {
            (*static_cast<const Body*>(erased))(task, thread);
        });
    }

    // Workers spin between the loops of a run, and sleep soon after the last run ends.
    class Engagement {
      public:
        explicit Engagement(ThreadPool& pool) : pool_(pool) { ++pool_.runs_; }
        ~Engagement() { --pool_.runs_; }

      private:
        ThreadPool& pool_;
    };

  private:
    using Invoke = void (*)(const void* body, int64_t task, int thread);

    struct alignas(64) Share {
        std::atomic<int64_t> next{0};
        int64_t end = 0;
    };

    explicit ThreadPool(int threads);
    void dispatch(int64_t tasks, const void* body, Invoke invoke);
    void drain(int thread);
    void work(int thread);
    uint64_t await_loop(uint64_t last_loop);

    // state_ is the loop's number, then a bit for "may be joined", then the count of workers inside it.
    static constexpr uint64_t kOpen = uint64_t{1} << 16;
    static constexpr int kLoopShift = 17;

    alignas(64) std::atomic<uint64_t> state_{0};
    const void* body_ = nullptr;
    Invoke invoke_ = nullptr;
    std::vector<Share> shares_;
    alignas(64) std::atomic<bool> taken_{false};
    alignas(64) std::atomic<int> runs_{0};
    std::atomic<int> sleepers_{0};
    std::mutex sleep_mutex_;
    std::condition_variable wake_;
};

}  // namespace narrowcast
