#include "thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <map>
#include <system_error>
#include <thread>

namespace narrowcast {
namespace {

constexpr std::chrono::microseconds kSpinDuringRun{1000}, kSpinAfterRun{100};

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

struct Pools {
    std::mutex mutex;
    std::map<int, std::vector<ThreadPool*>> by_size;
};

// A forked child has none of the workers, so it starts over.
Pools* pools = [] {
    pthread_atfork(nullptr, nullptr, [] { pools = new Pools; });
    return new Pools;
}();

}  // namespace

ThreadPool& ThreadPool::least_busy(int threads, int all_threads) {
    std::lock_guard lock(pools->mutex);
    std::vector<ThreadPool*>& made = pools->by_size[threads];
    ThreadPool* best = nullptr;
    for (int index = 0; index < all_threads / threads && (!best || best->runs_ > 0); ++index) {
        if (index == std::ssize(made)) made.push_back(new ThreadPool(threads));
        if (!best || made[index]->runs_ < best->runs_) best = made[index];
    }
    return *best;
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread)
            std::thread([this, thread] { work(thread); }).detach();
    } catch (const std::system_error&) {
        // The shares of workers that could not start are taken by the rest.
    }
}

void ThreadPool::dispatch(int64_t tasks, const void* body, Invoke invoke) {
    if (tasks < 2 || threads() < 2 || taken_.exchange(true, std::memory_order_acquire)) {
        for (int64_t task = 0; task < tasks; ++task) invoke(body, task, 0);
        return;
    }
    body_ = body;
    invoke_ = invoke;
    for (int thread = 0; thread < threads(); ++thread) {
        shares_[thread].next.store(tasks * thread / threads(), std::memory_order_relaxed);
        shares_[thread].end = tasks * (thread + 1) / threads();
    }
    state_.fetch_add((uint64_t{1} << kLoopShift) | kOpen);
    if (sleepers_.load() > 0) {
        {
            std::lock_guard lock(sleep_mutex_);
        }  // A worker that has not seen the loop is waiting by now.
        wake_.notify_all();
    }

    drain(0);
    state_.fetch_and(~kOpen);
    for (int spins = 0; state_.load(std::memory_order_acquire) & (kOpen - 1); ++spins)
        spins < 2000 ? relax() : std::this_thread::yield();
    taken_.store(false, std::memory_order_release);
}

void ThreadPool::drain(int thread) {
    for (int offset = 0; offset < threads(); ++offset) {
        Share& share = shares_[(thread + offset) % threads()];
        for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
            invoke_(body_, task, thread);
    }
}

void ThreadPool::work(int thread) {
    for (uint64_t last_loop = 0;;) {
        uint64_t state = await_loop(last_loop);
        while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
        }
        last_loop = state >> kLoopShift;
        if (state & kOpen) {
            drain(thread);
            state_.fetch_sub(1, std::memory_order_release);
        }
    }
}

uint64_t ThreadPool::await_loop(uint64_t last_loop) {
    uint64_t state;
    const auto arrived = [&] { return (state = state_.load()) >> kLoopShift != last_loop; };
    const auto start = std::chrono::steady_clock::now();
    for (int spins = 1; !arrived(); ++spins) {
        relax();
        if (spins % 256 != 0) continue;
        if (std::chrono::steady_clock::now() - start < (runs_.load() > 0 ? kSpinDuringRun : kSpinAfterRun)) {
            std::this_thread::yield();  // The caller may be waiting for this very core.
            continue;
        }
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, arrived);
        --sleepers_;
    }
    return state;
}

}  // namespace narrowcast
