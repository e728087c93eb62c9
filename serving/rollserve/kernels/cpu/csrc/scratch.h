// Memory for the kernels' intermediate results.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace rollserve {

// Memory that is aligned for vectors, and is kept from one use to the next.
class Scratch {
 public:
  // Its contents are unspecified.
  template <class T>
  T* reserve(int64_t count) {
    const int64_t bytes = count * sizeof(T);
    if (bytes > bytes_) allocate(bytes);
#if defined(__SANITIZE_ADDRESS__)  // which would otherwise see only the end of the allocation
    ASAN_UNPOISON_MEMORY_REGION(data_.get(), bytes);
    ASAN_POISON_MEMORY_REGION(static_cast<char*>(data_.get()) + bytes, bytes_ - bytes);
#endif
    return static_cast<T*>(data_.get());
  }

  int64_t bytes() const { return bytes_; }

 private:
  // Small pages fall unevenly on L2's sets, so that a block which nearly fills it does not stay.
  // The price is up to 2 MiB for each of the few buffers that a thread grows this far.
  static constexpr int64_t kHugePage = 2 << 20, kHugeFrom = 256 << 10;

  void allocate(int64_t bytes) {
    const int64_t unit = bytes < kHugeFrom ? kCacheLine : kHugePage;
    bytes = round_up(bytes, unit);
    void* data = std::aligned_alloc(unit, bytes);
    if (!data) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    if (unit == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);  // no harm if it is refused
#endif
    data_.reset(data);
    bytes_ = bytes;
  }

  std::unique_ptr<void, void (*)(void*)> data_{nullptr, std::free};
  int64_t bytes_ = 0;
};

}  // namespace rollserve
