// The ops that multiply by weights: linear layers, block diagonals and experts.
#pragma once

#include "bind_arrays.h"
#include "bind_quantization.h"

namespace rollserve {

// Names the instruction that mixed precision uses on weights of this many bits, if there is one.
inline std::optional<std::string> mixed_instruction([[maybe_unused]] int bits) {
#if HAS_AMX
  return "AMX";
#elif HAS_BYTE_DOT
  if (bits < 16) return !kSignedLevels ? "VNNI" : ByteDot::kHas2x2 ? "i8mm" : "dotprod";
  if (kHasBf16) return "BF16";
#elif HAS_NIBBLE_DOT
  if (bits == 4) return "vpmaddubsw";
#endif
  return std::nullopt;
}

// Whether a compressed panel of this size holds its 12 bits for each weight, and a header.
inline bool has_room(int64_t panel_bytes, int64_t depth) {
  return panel_bytes >= 3 * kLanes * depth + kCacheLine && panel_bytes % kCacheLine == 0;
}

#if COMPRESSES_BF16
constexpr bool kCompresses = true;

inline Panels bf16_panels(const Bytes& plain) {
  const int64_t depth = dim(plain, 1) / (4 * kLanes);
  REQUIRE(plain.size() > 0 && dim(plain, 1) % (4 * kLanes * kBf16Slab) == 0);
  return {plain.data(), Format::kBf16, dim(plain, 0), depth, dim(plain, 1)};
}

inline void compress_into(const Bytes& plain, const Bytes& out) {
  const Panels panels = bf16_panels(plain);
  REQUIRE(dim(out, 0) == panels.count && has_room(dim(out, 1), panels.depth));
  compress(panels, reinterpret_cast<char*>(out.data()), dim(out, 1));
}
#else
constexpr bool kCompresses = false;
#endif

struct Linear {
  Bytes weight;
  int format;
  int64_t width, depth;
  std::optional<QuantizedLayout> layout;
  MaybeFloats<2> bias;
  int activation;
  bool gated;

  Panels panels() const {
    const Format kind = Format(format);
    const int64_t count = dim(weight, 0);
    REQUIRE(format >= 0 && kind <= Format::kQuantized && depth > 0);
    REQUIRE(layout.has_value() == (kind == Format::kQuantized));
    if (layout) {
      REQUIRE(layout->depth() == depth && dim(weight, 1) == layout->panel_bytes());
    } else if (kind == Format::kCompressed) {
      REQUIRE(kCompresses && depth % kBf16Slab == 0 && has_room(dim(weight, 1), depth));
    } else {
      REQUIRE(dim(weight, 1) == 2 * kLanes * bytes_per_output());
    }
    REQUIRE(count == ceil_div(width, gated ? kLanes : 2 * kLanes));
    REQUIRE(!bias || int64_t(bias->size()) == count * 2 * kLanes);
    return {weight.data(), kind,           count,
            depth,         dim(weight, 1), layout ? layout->quantization() : Quantization{}};
  }

  int64_t bytes_per_output() const {
    if (Format(format) == Format::kBf16) return 2 * round_up(depth, kBf16Slab);
    return Format(format) == Format::kFp32 ? 4 * depth : 2 * depth;
  }

  // Returns the kernel's arguments, but for those that differ from call to call.
  LinearArgs args() const {
    REQUIRE(activation >= 0 && activation < kNumActivations);
    return {nullptr, panels(), data_or_null(bias), Activation(activation), gated, nullptr, nullptr,
            0,       width};
  }

  Rows call(Stream& stream, const Rows& x, const Rows* residual, const Rows* lora_delta,
            bool mixed_precision) const {
    REQUIRE(x.width == depth);
    REQUIRE(!lora_delta ||
            (lora_delta->count == x.count && lora_delta->width == width * (gated ? 2 : 1)));
    const Rows out = stream.output(x.count, width);
    LinearArgs args = this->args();
    args.x = stream.hold(x);
    args.residual = hold_residual(stream, residual, out);
    args.out = out.data();
    args.rows = x.count;
    args.lora_delta = lora_delta ? stream.hold(*lora_delta) : nullptr;
    args.mixed_precision = mixed_precision;
    stream.add([args, op = *this] { linear(args); });
    return out;
  }

  // Returns down(this(x)) + residual.
  Rows call_mlp(Stream& stream, const Linear& down, const Rows& x, const Rows* residual,
                bool mixed_precision) const {
#if FOR_ZEN_4_AND_LATER
    if (mixed_precision && gated && Format(format) == Format::kCompressed &&
        down.format == format) {
      REQUIRE(x.width == depth && down.depth == width);
      const Rows out = stream.output(x.count, down.width);
      LinearArgs first = args(), second = down.args();
      first.x = stream.hold(x);
      first.rows = second.rows = x.count;
      second.residual = hold_residual(stream, residual, out);
      second.out = out.data();
      stream.add([first, second, up = *this, down] { fused_mlp(first, second); });
      return out;
    }
#endif
    const Rows hidden = call(stream, x, nullptr, nullptr, mixed_precision);
    return down.call(stream, hidden, residual, nullptr, mixed_precision);
  }

  Rows lookup(Stream& stream, Indices ids) const {
    REQUIRE(!gated);
    stream.check([ids, width = width] { REQUIRE(reach(ids) <= width); });
    const Rows out = stream.output(ids.size(), depth);
    stream.add([ids, weight = panels(), to = out.data(), op = *this] {
      embed(weight, ids.data(), ids.size(), to);
    });
    return out;
  }
};

class BlockDiagonal {
 public:
  explicit BlockDiagonal(const std::vector<Linear>& blocks) {
    REQUIRE(!blocks.empty());
    std::vector<LinearArgs> args;
    for (const Linear& block : blocks) {
      REQUIRE(block.depth == blocks[0].depth && block.width == blocks[0].width);
      args.push_back(block.args());
    }
    arrays_ = std::make_shared<Arrays>(Arrays{blocks, std::move(args)});
  }

  Rows call(Stream& stream, const Rows& x, bool mixed_precision) const {
    const int64_t count = arrays_->blocks.size();
    REQUIRE(x.width == count * arrays_->blocks[0].depth);
    const Rows out = stream.output(x.count, count * arrays_->blocks[0].width);
    stream.add([=, arrays = arrays_, from = stream.hold(x), rows = x.count, to = out.data()] {
      block_diagonal(arrays->args.data(), count, from, rows, mixed_precision, to);
    });
    return out;
  }

 private:
  struct Arrays {
    std::vector<Linear> blocks;
    std::vector<LinearArgs> args;
  };
  std::shared_ptr<const Arrays> arrays_;
};

class Experts {
 public:
  using Layers = std::vector<std::tuple<Linear, Linear>>;

  Experts(const Layers& layers, int64_t top_k, bool is_sigmoid, bool renormalise,
          bool weighs_inputs, float scale, int64_t groups, int64_t top_groups, MaybeFloats<1> bias,
          MaybeFloats<1> scales)
      : routing_{top_k,  is_sigmoid, renormalise,        weighs_inputs,       scale,
                 groups, top_groups, data_or_null(bias), data_or_null(scales)} {
    const int64_t count = layers.size();
    REQUIRE(count > 0 && groups > 0 && count % groups == 0 && (!bias || dim(*bias, 0) == count));
    REQUIRE(top_groups == groups || (top_groups < groups && count >= 2 * groups));
    REQUIRE(!scales || dim(*scales, 0) == count);
    REQUIRE(top_k > 0 && top_k <= count / groups * top_groups);
    const auto& [first_up, first_down] = layers[0];
    std::vector<Expert> experts;
    for (const auto& [up, down] : layers) {
      REQUIRE(up.depth == first_down.width && up.width == first_up.width);
      REQUIRE(down.depth == first_up.width && down.width == first_down.width);
      REQUIRE(up.gated == first_up.gated && down.gated == first_down.gated);
      experts.push_back({up.args(), down.args()});
    }
    arrays_ = std::make_shared<Arrays>(Arrays{layers, bias, scales, std::move(experts)});
  }

  Rows call(Stream& stream, const Rows& x, const Rows& logits, const Rows* residual,
            bool mixed_precision) const {
    const std::vector<Expert>& experts = arrays_->experts;
    REQUIRE(x.width == experts[0].down.width);
    REQUIRE(logits.count == x.count && logits.width == int64_t(experts.size()));
    const Rows out = stream.output(x.count, x.width);
    const ExpertsArgs args{stream.hold(x),
                           stream.hold(logits),
                           hold_residual(stream, residual, out),
                           out.data(),
                           x.count,
                           experts.data(),
                           logits.width,
                           routing_,
                           mixed_precision};
    stream.add([args, op = *this] { mixture_of_experts(args); });
    return out;
  }

 private:
  // These are shared, since every queued kernel would otherwise copy hundreds of references.
  struct Arrays {
    Layers layers;
    MaybeFloats<1> bias, scales;
    std::vector<Expert> experts;
  };
  std::shared_ptr<const Arrays> arrays_;
  Routing routing_;
};

}  // namespace rollserve
