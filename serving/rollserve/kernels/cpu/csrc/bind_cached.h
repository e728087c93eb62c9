// The ops that have a cache, attention and the recurrent layers, and the norms that they use.
#pragma once

#include "bind_arrays.h"

namespace rollserve {

struct Norm {
  Floats<1> weight;
  MaybeFloats<1> bias;
  float eps;
  bool centre;

  NormWeights weights() const {
    REQUIRE(weight.size() > 0 && (!bias || bias->size() == weight.size()));
    return {weight.data(), data_or_null(bias), eps, centre, dim(weight, 0)};
  }

  Rows call(Stream& stream, const Rows& x, const Rows* residual) const {
    REQUIRE(x.width == dim(weight, 0));
    const Rows out = stream.output(x.count, x.width);
    const NormArgs args{stream.hold(x), weights(), hold_residual(stream, residual, out), out.data(),
                        x.count};
    stream.add([args, op = *this] { norm(args); });
    return out;
  }
};

// Where a step's tokens belong.
struct Batch {
  Indices positions, rope_rows, slot_mapping, cu_seqlens_q;
  Array<int32_t, 2> block_tables;

  // How long the arrays must be that its indices point into. Each layer compares its own with them.
  struct Extents {
    int64_t blocks, rope_rows;
  };
  std::shared_ptr<Extents> extents = std::make_shared<Extents>();

  // Checks the batch by itself, and measures its extents: once in a stream, for all the layers.
  void check_in(Stream& stream) const {
    stream.check_once(extents.get(), [*this] {
      const int64_t tokens = dim(positions, 0), sequences = dim(block_tables, 0);
      REQUIRE(dim(slot_mapping, 0) == tokens && dim(rope_rows, 0) == tokens);
      REQUIRE(dim(cu_seqlens_q, 0) == sequences + 1);
      const int32_t* cu = cu_seqlens_q.data();
      REQUIRE(cu[0] == 0 && cu[sequences] == tokens && std::is_sorted(cu, cu + sequences + 1));
      for (int64_t s = 0; s < sequences; ++s) {
        REQUIRE(std::is_sorted(positions.data() + cu[s], positions.data() + cu[s + 1]));
      }
      REQUIRE(reach(positions) <= dim(block_tables, 1) * kBlockSize);
      *extents = {std::max(reach(block_tables), ceil_div(reach(slot_mapping), kBlockSize)),
                  reach(rope_rows)};
    });
  }
};

struct Attention {
  Array<uint32_t, 3> pages;
  bool is_bf16;
  int64_t heads, head_dim;
  float clip;
  std::optional<Norm> query_norm, key_norm;
  MaybeFloats<3> cos_sin;
  bool interleaved;
  MaybeFloats<1> alibi_slopes;
  bool alibi_in_bf16;
  float scale, softcap;
  int32_t window;
  MaybeFloats<1> sinks;
  bool is_chunked;
  std::tuple<float, int32_t, int32_t> temperature;
  std::optional<Norm> value_norm;
  bool only_queries;

  Cache cache() const {
    const Cache cache{pages.data(), dim(pages, 1), head_dim, is_bf16, round_up(head_dim, kLanes)};
    REQUIRE(head_dim > 0 && heads > 0 && cache.kv_heads > 0 && heads % cache.kv_heads == 0);
    REQUIRE(dim(pages, 2) == 2 * cache.half_page() && (!is_bf16 || kHasBf16));
    return cache;
  }

  NormWeights head_norm(const std::optional<Norm>& norm, int64_t count) const {
    const NormWeights weights = norm ? norm->weights() : NormWeights{};
    REQUIRE(!norm || count * head_dim % weights.width == 0);
    return weights;
  }

  Rows call(Stream& stream, const Rows& qkv, const Batch& batch) const {
    const Cache cache = this->cache();
    const int64_t tokens = qkv.count, pairs = cos_sin ? dim(*cos_sin, 2) : 0;
    const int64_t sequences = dim(batch.block_tables, 0), max_blocks = dim(batch.block_tables, 1);
    REQUIRE(qkv.width == (heads + (only_queries ? 0 : 2 * cache.kv_heads)) * head_dim);
    REQUIRE(window >= 0);
    REQUIRE(dim(batch.positions, 0) == tokens);
    batch.check_in(stream);
    REQUIRE(!cos_sin || (dim(*cos_sin, 1) == 2 && 2 * pairs <= head_dim));
    stream.check([extents = batch.extents, op = *this] {
      REQUIRE(extents->blocks <= dim(op.pages, 0));
      REQUIRE(!op.cos_sin || extents->rope_rows <= dim(*op.cos_sin, 0));
    });
    REQUIRE(!alibi_slopes || dim(*alibi_slopes, 0) == heads);
    REQUIRE(!sinks || dim(*sinks, 0) == heads);
    const auto [strength, period, offset] = temperature;
    REQUIRE((!is_chunked || window > 0) && period > 0 && (offset == 0 || offset == 1));
    const Rows out = stream.output(tokens, heads * head_dim);
    const WriteArgs write{stream.hold(qkv),
                          cache,
                          batch.rope_rows.data(),
                          batch.slot_mapping.data(),
                          clip,
                          head_norm(query_norm, heads),
                          head_norm(key_norm, cache.kv_heads),
                          data_or_null(cos_sin),
                          pairs,
                          interleaved,
                          tokens,
                          heads,
                          head_norm(value_norm, cache.kv_heads),
                          only_queries};
    const AttentionArgs read{qkv.data(),
                             cache,
                             batch.positions.data(),
                             batch.cu_seqlens_q.data(),
                             batch.block_tables.data(),
                             data_or_null(alibi_slopes),
                             alibi_in_bf16,
                             scale,
                             softcap,
                             window,
                             out.data(),
                             sequences,
                             max_blocks,
                             heads,
                             data_or_null(sinks),
                             is_chunked,
                             {strength, period, offset},
                             only_queries};
    stream.add([write, read, batch, op = *this] {
      rotate_and_cache(write);
      attention(read);
    });
    return out;
  }
};

struct RecurrentOp {
  bool is_delta;
  int64_t key_heads, key_dim, heads, head_dim;
  Floats<2> conv_weight;
  Floats<1> conv_bias, decay_rates, step_bias, skip, norm_weight;
  float eps;

  Recurrent layer() const {
    const Recurrent r{is_delta,
                      key_heads,
                      key_dim,
                      heads,
                      head_dim,
                      dim(conv_weight, 0),
                      conv_weight.data(),
                      conv_bias.data(),
                      decay_rates.data(),
                      step_bias.data(),
                      skip.data(),
                      norm_weight.data(),
                      eps};
    REQUIRE(key_heads > 0 && key_dim > 0 && heads > 0 && head_dim > 0 && heads % key_heads == 0);
    REQUIRE(r.taps > 0 && dim(conv_weight, 1) == r.conv_width());
    REQUIRE(dim(conv_bias, 0) == r.conv_width() && dim(norm_weight, 0) == r.out_width());
    REQUIRE(dim(decay_rates, 0) == heads && dim(step_bias, 0) == heads && dim(skip, 0) == heads);
    return r;
  }

  Rows call(Stream& stream, const Rows& x, Array<int32_t, 2> spans, Floats<2> slots) const {
    const Recurrent r = layer();
    REQUIRE(x.width == r.in_width() && dim(slots, 1) == r.slot_size());
    REQUIRE(dim(spans, 1) * sizeof(int32_t) == sizeof(StateSpan));
    const auto* first = reinterpret_cast<const StateSpan*>(spans.data());
    stream.check([spans, first, rows = x.count, num_slots = dim(slots, 0)] {
      const auto is_slot = [&](int32_t slot) { return slot >= 0 && slot < num_slots; };
      int64_t total = 0;
      for (const StateSpan* s = first; s != first + dim(spans, 0); total += s++->length) {
        REQUIRE(s->row >= 0 && s->length > 0 && s->length <= rows - s->row);
        REQUIRE(is_slot(s->slot) && (s->source == -1 || is_slot(s->source)));
        REQUIRE(s->num_replayed >= 0 && s->num_replayed <= kMaxUncommitted);
        REQUIRE(s->source == s->slot || (s->num_replayed == 0 && s->num_committed > 0));
        REQUIRE(s->num_committed >= 0 && s->num_committed <= s->length);
        const int64_t kept = s->num_committed ? -s->num_committed : s->num_replayed;
        REQUIRE(kept + s->length <= kMaxUncommitted);
        for (const auto [after, slot] : s->snapshots) {
          REQUIRE(after == 0 || (after > 0 && after <= s->length && is_slot(slot)));
        }
      }
      REQUIRE(total == rows);
    });
    const Rows out = stream.output(x.count, r.out_width());
    const RecurrentArgs args{r, stream.hold(x), first, dim(spans, 0), slots.data(), out.data()};
    stream.add([args, spans, slots, op = *this] { recurrent(args); });
    return out;
  }
};

}  // namespace rollserve
