// The thread pool under ThreadSanitizer. Tasks use plain memory, so any missing ordering shows as a race.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <optional>
#include <thread>

#include "thread_pool.h"

namespace {

using narrowcast::ThreadPool;

std::atomic<int> wrong_loops, tasks_of_workers;

// Loops of many sizes. Between some, the workers have time to fall asleep.
void call(int threads, int seed) {
    ThreadPool& pool = ThreadPool::shared(threads);
    for (int loop = 0; loop < 400; ++loop) {
        std::optional<ThreadPool::Engagement> engagement;
        if (loop % 3) engagement.emplace(pool);
        const int tasks = (loop * 7 + seed) % 23;
        std::vector<int> values(tasks, loop), by_thread(threads);
        pool.run(tasks, [&](int64_t task, int thread) {
            ++values[task];
            ++by_thread[thread];
            // Lets the workers in, however few cores there are.
            if (task == 0 && loop % 2) std::this_thread::sleep_for(std::chrono::microseconds(50));
        });
        wrong_loops += std::ranges::count(values, loop + 1) != tasks;
        tasks_of_workers += tasks - by_thread[0];
        if (loop % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
}

}  // namespace

int main() {
    call(3, 0);
    {
        // Callers compete for the workers, and to make the pools that are new.
        std::vector<std::jthread> callers;
        for (int caller = 0; caller < 6; ++caller) callers.emplace_back(call, 2 + caller % 3, caller);
    }
    std::printf("thread pool: %d wrong loops; workers ran %d tasks\n", wrong_loops.load(),
                tasks_of_workers.load());
    return wrong_loops > 0 || tasks_of_workers == 0;
}
