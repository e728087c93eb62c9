// Reads memory and does nothing else, for ceiling.py, which loads this as a library.
#include "simd.h"

using namespace rollserve;

// Reads the data in `streams` equal runs at once. Prefetches `ahead` bytes on, unless that is 0.
extern "C" void read_memory(const char* data, int64_t size, int64_t streams, int64_t ahead,
                            int64_t is_non_temporal) {
  const int64_t length = size / streams;
  Bits mixed{};
  for (int64_t at = 0; at < length; at += kCacheLine) {
    for (const char* line = data + at; line < data + size; line += length) {
      if (ahead) is_non_temporal ? prefetch_non_temporal(line + ahead) : prefetch(line + ahead);
      mixed ^= load<Bits>(line);
    }
  }
  [[maybe_unused]] volatile uint32_t used = reduce(mixed, [](Bits a, Bits b) { return a ^ b; });
}
