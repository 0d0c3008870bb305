// How many threads a run takes, and which. Its answer does not depend on either.
#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "thread_pool.h"

namespace narrowcast {

// Learns how many threads pay for one program's runs of each size. Past some number, handing out a small loop
// and moving its data between caches cost more than the loop, and that number differs from CPU to CPU.
//
// The widths are `threads`, half of that and so on, down to two, or to one for a brief run. A few runs are
// timed at the present width and a few at a neighbour. If the neighbour wins, the next is tried. If not, a
// long rest follows.
class Widths {
  public:
    // `runs` is how many the process has going, with this one. They share the threads evenly.
    int choose(int threads, int64_t size, int runs);
    // For a run that had the process to itself.
    void learn(int threads, int64_t size, int width, double seconds);

  private:
    struct Search {
        int halvings = 0, direction = 1;
        int runs = 0;             // Negative during a rest.
        double best[2] = {0, 0};  // Seconds for each element, at the present width and at the neighbour.

        int next_halvings() const;
    };

    std::mutex mutex_;
    std::map<int, Search> by_size_;
};

// The threads of one run, for as long as it lasts.
class Team {
  public:
    // `size` is the elements of the run's inputs.
    Team(int threads, Widths& widths, int64_t size);
    ~Team();

    ThreadPool& pool() const { return pool_; }
    // A run that fails says nothing of how long one takes.
    void succeeded() const;

  private:
    const int threads_, runs_;
    const int64_t size_;
    Widths& widths_;
    ThreadPool& pool_;
    const ThreadPool::Engagement engagement_;
    const std::chrono::steady_clock::time_point start_;
};

}  // namespace narrowcast
