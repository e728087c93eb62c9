// The layout of activations once they are rounded to a product's type.
#pragma once

#include "scratch.h"

namespace rollserve {

// Compressed weights are decoded four depths at a time, and so have slabs of that many. A tile then
// reads its activations in ascending order, which the CPU prefetches best.
constexpr int kCompressedSlab = 4;

// A slab is a run of depths. A tile's rows lie together, as [slabs, rows, slab], so that they are
// read in one stream.
struct RoundedRows {
  Split tiles;
  int64_t slabs, slab_bytes;
  char* data;

  RoundedRows(Split tiles, int64_t slabs, int64_t slab_bytes, Scratch& scratch)
      : tiles(tiles), slabs(slabs), slab_bytes(slab_bytes) {
    data = scratch.reserve<char>(tiles.count * tile_bytes());
  }
  int64_t slab_stride() const { return tiles.length * slab_bytes; }
  int64_t tile_bytes() const { return slabs * slab_stride(); }
  char* row(int64_t row) const {
    return data + row / tiles.length * tile_bytes() + row % tiles.length * slab_bytes;
  }

  // Stores the first `Bytes` of a row's words. Those that overflow a slab go on in the next.
  template <int SlabBytes, int Bytes = sizeof(Bits)>
  static ALWAYS_INLINE void store_across(char* to, int64_t slab_stride, Bits words) {
    constexpr int kEach = std::min(SlabBytes, Bytes);
    UNROLL for (int at = 0; at < Bytes; at += kEach, to += slab_stride) {
      std::memcpy(to, reinterpret_cast<const char*>(&words) + at, kEach);
    }
  }
};

// Where a thread keeps the rounded inputs of the linear kernel that it is running.
inline thread_local Scratch rounded_inputs;

}  // namespace rollserve
