// Finds a sequence's keys and values in the paged cache, and prefetches them.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "simd.h"

namespace rollserve {

constexpr int kSegment = 256;  // keys that have a softmax of their own

// Positions [begin, end).
struct Span {
  int32_t begin, end;

  bool empty() const { return begin >= end; }
  Span operator&(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  Span widened_to(int32_t multiple) const {
    return {begin / multiple * multiple, int32_t(round_up(end, multiple))};
  }
};

// One sequence's cache for one KV head.
struct Pages {
  const Cache& cache;
  const int32_t* block_table;
  int64_t kv_head;
  int32_t last;  // the last position that has a page. Past it, any page that we own will do

  const Word* keys(int32_t position) const {
    return cache.keys(block_table[std::min(position, last) / kBlockSize], kv_head);
  }
  const Word* values(int32_t position) const { return keys(position) + cache.half_page(); }
};

// Some positions of one sequence's cache for one KV head.
struct Reading {
  Pages pages;
  Span keys;
};

// Prefetches a segment's keys, then its values, and then the first keys of the next, a few blocks
// ahead of the products. It is one stream, in the order of use: Zen 5 reads several more slowly.
class Prefetcher {
 public:
  Prefetcher(const Reading& segment, const Reading& next)
      : half_page_bytes_(segment.pages.cache.half_page() * sizeof(Word)) {
    const Span own = segment.keys.widened_to(kBlockSize), later = next.keys.widened_to(kBlockSize);
    for (int32_t at = own.begin; at < own.end; at += kBlockSize) add(segment.pages.keys(at));
    next_ = std::min(count_, kLead);  // the previous segment has prefetched those
    for (int32_t at = own.begin; at < own.end; at += kBlockSize) add(segment.pages.values(at));
    const int32_t end = std::min(later.end, later.begin + kLead * kBlockSize);
    for (int32_t at = later.begin; at < end; at += kBlockSize) add(next.pages.keys(at));
  }

  // Keeps pace with a product that reads this many vectors. Prefetching a page at once would stall
  // the arithmetic.
  ALWAYS_INLINE void advance(int vectors) {
    if (at_ >= end_) {
      if (next_ >= count_) return;
      at_ = half_pages_[next_++];
      end_ = at_ + half_page_bytes_;
    }
    const int bytes = vectors * sizeof(Bits);
    UNROLL for (int line = 0; line < bytes; line += kCacheLine) prefetch_to_l1(at_ + line);
    at_ += bytes;
  }

 private:
  static constexpr int kLead = 8;  // blocks

  void add(const Word* half) { half_pages_[count_++] = reinterpret_cast<const char*>(half); }

  const int64_t half_page_bytes_;
  const char* half_pages_[2 * kSegment / kBlockSize + kLead];
  int count_ = 0, next_;
  const char *at_ = nullptr, *end_ = nullptr;
};

}  // namespace rollserve
