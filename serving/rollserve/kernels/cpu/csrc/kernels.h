// The kernels' arguments. Activations are row-major fp32; the bindings have checked every size.
#pragma once

#include <cstdint>

#include "quantization.h"

namespace rollserve {

// Numbered as in ops.py.
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kSwigluOai };
constexpr int kNumActivations = 8;
enum class Format { kFp32, kFp16, kBf16, kCompressed, kQuantized };

// As in packing.py.
constexpr int kBf16Slab = 32;  // bf16 weights are padded with zeros to a multiple of this depth

// A weight matrix in panels of two vectors' worth of outputs. In fp32 and fp16 a panel is
// [depth, 2, kLanes]. In bf16 it is [depth / 2, 2, kLanes, 2], as a lane has a word of neighbouring
// depths, which is how the dot-product instructions take them. compressed.h describes compressed
// bf16, and quantization.h quantised weights.
struct Panels {
  const void* data;
  Format format;
  int64_t count, depth, panel_bytes;
  Quantization quantization{};
};

struct RoundedRows;

struct LinearArgs {
  const float* x;  // [rows, depth]
  Panels weight;
  const float* bias;  // [panels, 2 * kLanes], or null
  Activation activation;
  bool gated;             // a panel's first vector is the gate, and its second the value
  const float* residual;  // [rows, width], or null
  float* out;             // [rows, width]
  int64_t rows, width;
  // Added before the activation: [rows, width], or if gated [rows, 2 * width] with the gate's
  // first.
  const float* lora_delta = nullptr;
  // Whether to round x to bf16 or to 8 bits, like the weights, if this CPU then multiplies faster.
  bool mixed_precision = false;
  // To compute only some of the outputs: the panels are cut into `pieces` runs, and this is one.
  int64_t piece = 0, pieces = 1;
  const RoundedRows* rounded_out = nullptr;  // in place of `out`, for `fused_mlp`

  int64_t first_panel() const { return weight.count * piece / pieces; }
  int64_t num_panels() const { return weight.count * (piece + 1) / pieces - first_panel(); }
};

void linear(const LinearArgs& args);

// Gives each run of a row's inputs to a linear layer of its own. The layers are of one shape, and
// lack their rows, inputs and outputs.
void block_diagonal(const LinearArgs* blocks, int64_t count, const float* x, int64_t rows,
                    bool mixed_precision, float* out);

struct MultiplyArgs {
  const float* x;         // [rows, width]
  const float* factors;   // a row of `width` for each, or of one if `by_row`
  const float* residual;  // or null
  float* out;
  int64_t rows, width;
  bool by_row;
  int64_t factors_stride;  // 0 if all rows have the same
};

void multiply(const MultiplyArgs& args);

// x = softcap * tanh(scale * x / softcap), or scale * x if `softcap` is 0.
void scale_logits(float* x, int64_t count, float scale, float softcap);

// As `Routing` in base.py.
struct Routing {
  int64_t top_k;
  bool is_sigmoid, renormalise, weighs_inputs;
  float scale;
  int64_t groups, top_groups;
  const float* bias;    // [experts], or null
  const float* scales;  // [experts], or null
};

// An expert's two linear layers, each without its rows, inputs and outputs.
struct Expert {
  LinearArgs up, down;
};

struct ExpertsArgs {
  const float* x;         // [rows, width]
  const float* logits;    // [rows, count]
  const float* residual;  // [rows, width], or null
  float* out;             // [rows, width]
  int64_t rows;
  const Expert* experts;  // [count], all of one shape
  int64_t count;
  Routing routing;
  bool mixed_precision;
};

void mixture_of_experts(const ExpertsArgs& args);

// Nearly every CPU that has AVX-512 BF16 and no AMX is one of these.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define FOR_ZEN_4_AND_LATER 1
#else
#define FOR_ZEN_4_AND_LATER 0
#endif

// bf16 weights are compressed where that has been measured to pay.
#if FOR_ZEN_4_AND_LATER || (defined(__AVX2__) && !defined(__AVX512F__))
#define COMPRESSES_BF16 1
int64_t compressed_panel_bytes(const Panels& plain);
void compress(const Panels& plain, char* out, int64_t panel_bytes);
#endif

#if FOR_ZEN_4_AND_LATER
// down(up(x)) in mixed precision, where `up` is gated and both are compressed. The hidden units go
// straight to bf16, which saves writing and reading them in fp32, and changes no output.
void fused_mlp(LinearArgs up, const LinearArgs& down);
#endif

// out[i] = the weights of output ids[i], so that a tied embedding needs no second copy.
void embed(const Panels& weight, const int32_t* ids, int64_t count, float* out);

struct NormWeights {
  const float* weight;
  const float* bias;  // or null
  float eps;
  bool centre;  // LayerNorm subtracts the mean; RMSNorm does not
  int64_t width;
};

struct NormArgs {
  const float* x;  // [rows, width]
  NormWeights weights;
  const float* residual;  // or null
  float* out;
  int64_t rows;
};

void norm(const NormArgs& args);
void norm_row(const NormWeights& weights, const float* x, const float* residual, float* out);

constexpr int kBlockSize = 16;

// One layer's cache, [blocks, kv_heads, page], in words of one fp32 or of two bf16. A page has
// the keys, [dim / per_word, kBlockSize], which lie transposed so that a lane scores one token, and
// then the values, [kBlockSize / per_word, dim], whose words pair neighbouring tokens.
//
// Values are always finite, so that a weight of zero hides one. See `rotate_and_cache`.
struct Cache {
  uint32_t* pages;
  int64_t kv_heads, head_dim;
  bool is_bf16;
  int64_t dim;  // head_dim, padded with zeros to whole vectors

  int64_t per_word() const { return is_bf16 ? 2 : 1; }
  int64_t half_page() const { return dim * kBlockSize >> is_bf16; }
  uint32_t* keys(int64_t block, int64_t head) const {
    return pages + (block * kv_heads + head) * 2 * half_page();
  }
  uint32_t* values(int64_t block, int64_t head) const { return keys(block, head) + half_page(); }
};

struct WriteArgs {
  float* qkv;  // [tokens, heads + 2 * kv_heads, head_dim], changed in place
  Cache cache;
  const int32_t* rope_rows;  // each token's row of cos_sin
  const int32_t* slot_mapping;
  float clip;                        // or 0
  NormWeights query_norm, key_norm;  // over each head or all of them; or with no weight
  const float* cos_sin;              // [rows, 2, pairs], or null
  int64_t pairs;
  bool interleaved;  // a pair is (2i, 2i + 1), not (i, i + pairs)
  int64_t tokens, heads;
  NormWeights value_norm{};
  bool only_queries = false;  // in `qkv`, as another layer fills the cache
};

// A value that is not finite is cached as zero, with NaN for its key, so that it still spoils the
// output of every query that sees it.
void rotate_and_cache(const WriteArgs& args);

// As in base.py. A `strength` of 0 is none.
struct Temperature {
  float strength;
  int32_t period, offset;
};

struct AttentionArgs {
  const float* qkv;  // as above; only the queries are read
  Cache cache;
  const int32_t* positions;
  const int32_t* cu_seqlens_q;  // [sequences + 1]
  const int32_t* block_tables;  // [sequences, max_blocks]
  const float* alibi_slopes;    // [heads], or null
  bool alibi_in_bf16;
  float scale;
  float softcap;   // or 0
  int32_t window;  // or 0
  float* out;      // [tokens, heads, head_dim]
  int64_t sequences, max_blocks, heads;
  const float* sinks = nullptr;  // [heads], or null
  bool is_chunked = false;       // a query sees back to a multiple of `window`
  Temperature temperature{};
  bool only_queries = false;
};

void attention(const AttentionArgs& args);

// As `StateSpan` in base.py.
constexpr int kMaxUncommitted = 16, kMaxSnapshots = 2;
struct StateSpan {
  int32_t row, length, slot, source, num_replayed, num_committed;
  struct {
    int32_t after, slot;  // `after` is 0 if there is none
  } snapshots[kMaxSnapshots];
};

// A gated delta net or Mamba-2, as `RecurrentParams` in base.py.
struct Recurrent {
  bool is_delta;
  int64_t key_heads, key_dim, heads, head_dim, taps;
  const float* conv_weight;  // [taps, conv_width()]
  const float* conv_bias;
  const float *decay_rates, *step_bias, *skip;  // [heads]
  const float* norm_weight;                     // [heads * head_dim]
  float eps;

  int64_t out_width() const { return heads * head_dim; }
  int64_t conv_width() const { return 2 * key_heads * key_dim + out_width(); }
  int64_t history_width() const { return conv_width() + (is_delta ? 2 : 1) * heads; }
  int64_t in_width() const { return history_width() + out_width(); }
  int64_t slot_size() const;  // in floats
};

struct RecurrentArgs {
  Recurrent layer;
  const float* x;          // [tokens, in_width()]
  const StateSpan* spans;  // each after any whose snapshot is its source
  int64_t sequences;
  float* slots;
  float* out;  // [tokens, out_width()]
};

void recurrent(const RecurrentArgs& args);

// As in engine/runner.py. A temperature of 0 is greedy, and a top_k of 0 is off.
struct SampleParams {
  double temperature;
  int64_t top_k;
  double top_p, min_p, uniform;
  bool wants_logprob;
};

struct Sampled {
  int32_t token;
  double logprob;  // NaN if the row has NaN or infinity
};

struct SampleArgs {
  const float* logits;  // [any rows, vocab]
  int64_t vocab;
  const int32_t* rows;         // [count]: those to sample from
  const SampleParams* params;  // [count]
  int64_t count;
  Sampled* out;  // [count]
};
void sample(const SampleArgs& args);

}  // namespace rollserve
