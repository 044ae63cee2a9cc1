// Loops on PyTorch's own OpenMP threads.
//
// A second pool would compete with those, which spin for a while after each op. `#pragma omp`
// makes one whenever the compiler's OpenMP runtime is not the copy that PyTorch loaded. So we look
// up the entry point in the process; the GNU, LLVM and Intel runtimes all export it.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "simd.h"

// Calls task(i) for each i below `tasks`, in any order. `elements` is the size of the whole job.
template <class Task>
void run_tasks(int64_t tasks, int64_t elements, int64_t threads, Task task) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  struct Queue {
    Task& task;
    int64_t tasks;
    std::atomic<int64_t> next{0};
  } queue{task, tasks};
  auto work = [](void* shared) __attribute__((flatten)) {
    Queue& queue = *static_cast<Queue*>(shared);
    const Task task = queue.task;  // a private copy, which stores through pointers cannot alias
    for (int64_t i; (i = queue.next++) < queue.tasks;) task(i);
  };
  // All threads or one: the runtime ends the threads that a smaller team leaves out.
  if (parallel && threads > 1 && tasks > 1 && elements >= 16384) {
    parallel(work, &queue, unsigned(threads), 0);
  } else {
    work(&queue);
  }
}

// Calls body(part, row) for each row. The rows of a part are neighbours, and one thread takes them
// in order, so sums kept by part do not depend on the number of threads.
template <class Body>
void each_row(int64_t rows, int64_t width, int64_t parts, int64_t threads, Body body) {
  run_tasks(parts, rows * width, threads, [=](int64_t part) {
    for (int64_t row = rows * part / parts, end = rows * (part + 1) / parts; row < end; ++row) {
      body(part, row);
    }
  });
}

template <class Body>
void each_row(int64_t rows, int64_t width, int64_t threads, Body body) {
  each_row(rows, width, std::min(rows, 4 * threads), threads,
           [=](int64_t, int64_t row) { body(row); });
}

INLINE void add_to(float* sums, int n, Vec value) { store(sums, n, load(sums, n) + value); }

// sums[width] from partials[parts, width].
template <class T>
void finish_sums(const float* partials, T* sums, int64_t parts, int64_t width) {
  each_vector(0, width, [=](int64_t i, auto n) {
    Vec sum = {};
    for (int64_t part = 0; part < parts; ++part) sum += load(partials + part * width + i, n);
    store(sums + i, n, sum);
  });
}
