// A queue of kernels, run in order when a result is wanted.
//
// Python between two kernels runs on caches that the weights have just flushed, with the other
// threads idle, and may first have to wait for the GIL. So Python queues a whole step at once.
// A stream can also be kept as a recording, and replayed with no Python at all.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "buffer.h"

namespace rollserve {

// Activations, [count, width], which the stream may have yet to compute.
struct Rows {
  int64_t count, width;
  std::shared_ptr<Buffer> buffer = std::make_shared<Buffer>(count * width);

  float* data() const { return buffer->data(); }
};

class Stream {
 public:
  // Keeps the rows in place for the kernels that are queued next.
  float* hold(const Rows& rows) {
    if (std::find(held_.begin(), held_.end(), rows.buffer) == held_.end()) {
      held_.push_back(rows.buffer);
    }
    return rows.data();
  }

  // A buffer that only we hold can be named by no later kernel, so layers take turns with a few.
  Rows output(int64_t count, int64_t width) {
    for (const auto& buffer : held_) {
      if (buffer.use_count() == 1 && buffer->size == count * width) return {count, width, buffer};
    }
    const Rows rows{count, width};
    hold(rows);
    return rows;
  }

  void add(std::function<void()> kernel) { kernels_.push_back(std::move(kernel)); }

  // Runs a check of the indices that a kernel will read, and keeps it for every replay.
  void check(std::function<void()> check) {
    check();
    checks_.push_back(std::move(check));
  }

  // As `check`, unless that subject has already passed in this stream.
  void check_once(const void* subject, std::function<void()> its_check) {
    if (std::find(checked_.begin(), checked_.end(), subject) != checked_.end()) return;
    check(std::move(its_check));
    checked_.push_back(subject);
  }

  // Queues the kernels of another stream, on whatever their arrays now hold.
  void replay(std::shared_ptr<const Stream> recorded) {
    for (const auto& check : recorded->checks_) check();
    add([recorded] { recorded->run(); });
  }

  void run() const {
    for (const auto& kernel : kernels_) kernel();
  }

 private:
  std::vector<std::shared_ptr<Buffer>> held_;
  std::vector<std::function<void()>> kernels_, checks_;
  std::vector<const void*> checked_;
};

}  // namespace rollserve
