// The description of quantised panels that Python passes with them, checked.
#pragma once

#include <memory>

#include "bind_arrays.h"

namespace rollserve {

class QuantizedLayout {
 public:
  using Factors =
      std::vector<std::tuple<int, int64_t>>;  // each one's type, and its span in columns

  // The header has the factors in this order, and is padded to whole vectors.
  QuantizedLayout(int codes, int bits, int zero, int64_t depth, int64_t group, int64_t groups,
                  const Factors& scales, const Factors& offsets, bool is_rotated,
                  std::vector<int32_t> inputs, const std::vector<float>& table)
      : depth_(depth),
        q_{Codes(codes), bits, zero, group, groups, {}, {}, 0, is_rotated, {}, {}, {}} {
    REQUIRE(codes >= 0 && q_.codes <= Codes::kFp8 && bits >= 1 && bits <= 8);
    REQUIRE(zero >= -128 && zero <= 255 && groups > 0 && group > 0 && group <= 1024);
    REQUIRE(group == kPiece || group == 2 * kPiece || group % kRotation == 0);
    // Without VNNI, longer groups of nibbles would overflow their 16-bit sums.
    REQUIRE(bits == 8 || group <= 2 * kPiece || !q_.has_integer_levels());
    REQUIRE(!is_rotated || q_.columns() % kRotation == 0);
    const bool has_table = q_.codes == Codes::kIntegerTable || q_.codes == Codes::kFloatTable;
    REQUIRE(has_table ? bits == 4 && table.size() == 16 : table.empty());
    REQUIRE(q_.codes != Codes::kFp8 || bits == 8);
    REQUIRE(!scales.empty() && (offsets.empty() || q_.has_integer_levels()));
    REQUIRE(inputs.empty() ? q_.columns() >= depth : int64_t(inputs.size()) == q_.columns());
    for (const int32_t input : inputs) REQUIRE(input < depth);
    place(scales, q_.scales);
    place(offsets, q_.offsets);
    q_.header_bytes = round_up(q_.header_bytes, sizeof(Bits));

    const auto arrays = std::make_shared<Arrays>(Arrays{std::move(inputs), {}, {}});
    for (size_t i = 0; i < table.size(); ++i) {
      arrays->floats[i] = table[i];
      if (q_.codes == Codes::kIntegerTable) arrays->bytes[i] = int(table[i]) + zero;
    }
    q_.inputs = arrays->inputs.empty() ? nullptr : arrays->inputs.data();
    q_.integer_table = arrays->bytes;
    q_.float_table = arrays->floats;
    arrays_ = arrays;
  }

  const Quantization& quantization() const { return q_; }
  int64_t depth() const { return depth_; }
  int64_t header_bytes() const { return q_.header_bytes; }
  int64_t panel_bytes() const {
    const int64_t chunks = ceil_div(q_.groups, q_.groups_per_chunk());
    return chunks * q_.header_bytes + q_.groups * q_.group_bytes();
  }

 private:
  void place(const Factors& given, Factor (&factors)[2]) {
    REQUIRE(given.size() <= 2);
    const int64_t chunk = q_.groups_per_chunk() * q_.group;
    for (size_t i = 0; i < given.size(); ++i) {
      const auto [type, span] = given[i];
      REQUIRE(type > 0 && FactorType(type) <= FactorType::kPowerOfTwo);
      REQUIRE(span > 0 && span % q_.group == 0 && chunk % span == 0 && (i == 0 || span == chunk));
      factors[i] = {FactorType(type), __builtin_ctzll(span / q_.group), int32_t(q_.header_bytes)};
      q_.header_bytes += chunk / span * 2 * kLanes * size_of(FactorType(type));
    }
  }

  struct Arrays {
    std::vector<int32_t> inputs;
    float floats[16];
    uint8_t bytes[16];
  };
  int64_t depth_;
  Quantization q_;
  std::shared_ptr<const Arrays> arrays_;
};

}  // namespace rollserve
