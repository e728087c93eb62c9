// Memory for the activations that pass from one kernel to the next.
#pragma once

#include <algorithm>
#include <memory>
#include <tuple>
#include <vector>

#include "scratch.h"

namespace rollserve {

// Uninitialised floats, aligned for vectors. Make one only while holding the GIL.
class Buffer {
 public:
  explicit Buffer(int64_t size) : size(size) {
    const int64_t bytes = size * sizeof(float);
    if (bytes >= kPooledFrom && bytes <= kPooledUpTo) {
      pooled_ = take_from_pool(bytes);
      data_ = pooled_->reserve<float>(size);
    } else {
      own_.reset(new Vec[ceil_div(size, kLanes)]);
      data_ = reinterpret_cast<float*>(own_.get());
    }
  }

  float* data() const { return data_; }

  const int64_t size;

 private:
  // A prompt's activations go on huge pages, or each row of a tile would miss the TLB. Those are
  // pooled, since allocating them for every step fragments the heap. Smaller buffers are left out
  // because recorded decode steps keep theirs, and larger ones because the pool never shrinks.
  // A stream holds its buffers until it has run, so within a step `Stream::output` reuses them.
  static constexpr int64_t kPooledFrom = 1 << 20, kPooledUpTo = 32 << 20;

  // Returns the smallest idle piece that is large enough, or else one that has to grow.
  static std::shared_ptr<Scratch> take_from_pool(int64_t bytes) {
    static std::vector<std::shared_ptr<Scratch>> pool;
    const auto rank = [&](const std::shared_ptr<Scratch>& piece) {
      return std::tuple(piece.use_count() > 1, piece->bytes() < bytes, piece->bytes());
    };
    const auto best = std::min_element(
        pool.begin(), pool.end(), [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
    if (best != pool.end() && best->use_count() == 1) return *best;
    return pool.emplace_back(std::make_shared<Scratch>());
  }

  std::shared_ptr<Scratch> pooled_;
  std::unique_ptr<Vec[]> own_;
  float* data_;
};

}  // namespace rollserve
