// Gated delta nets and Mamba-2: a causal convolution, a scan over a state, and a gated norm.
//
// The scan goes token by token, so nothing depends on where a chunk began. A slot has the history
// of its inputs, [taps - 1 + kMaxUncommitted, history_width]: those that the convolution still
// needs, and then those of any draft tokens. After that come the states, in strips of columns,
// [heads, strips, key_dim, kStrip]. No column's values depend on another's.
#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "functions.h"
#include "pool.h"
#include "scratch.h"

namespace rollserve {
namespace {

constexpr int kStripVecs = 4, kStrip = kStripVecs * kLanes;
constexpr int64_t kColumnsPerJob = 128;  // of the convolution

int64_t history_size(const Recurrent& r) {
  return round_up((r.taps - 1 + kMaxUncommitted) * r.history_width(), kCacheLine / sizeof(float));
}

int64_t strips_per_head(const Recurrent& r) { return ceil_div(r.head_dim, kStrip); }

// The scan reads rows of queries, keys, values, and each head's decay and then each one's step.
int64_t scan_width(const Recurrent& r) { return r.conv_width() + 2 * r.heads; }

// One span's work. Its tokens are counted from the first that is replayed.
struct Sequence {
  const RecurrentArgs& a;
  const StateSpan& span;
  float* rows;  // [count(), scan_width]

  int64_t count() const { return span.num_replayed + span.length; }
  float* slot(int32_t number) const { return a.slots + number * a.layer.slot_size(); }

  // Returns a token's inputs, or null for one before the sequence began.
  const float* input(int64_t token) const {
    const Recurrent& r = a.layer;
    if (token >= span.num_replayed) {
      return a.x + (span.row + token - span.num_replayed) * r.in_width();
    }
    if (span.source < 0) return nullptr;
    return slot(span.source) + (r.taps - 1 + token) * r.history_width();
  }
};

// Copies some columns of the inputs from before token `at` up to `end` into a slot's history.
void save_history(const Sequence& s, int32_t slot, int64_t at, int64_t end, int64_t column,
                  int64_t width) {
  const Recurrent& r = s.a.layer;
  float* to = s.slot(slot) + column;
  for (int64_t token = at - (r.taps - 1); token < end; ++token, to += r.history_width()) {
    const float* from = s.input(token);
    from ? std::memmove(to, from + column, width * sizeof(float))
         : std::memset(to, 0, width * sizeof(float));
  }
}

// Fills some columns of the scan's rows, and moves the history on. Those past conv_width, which
// give the decays and the steps, are only copied.
void convolve(const Sequence& s, int64_t column, int64_t width) {
  const Recurrent& r = s.a.layer;
  for (int64_t token = 0; token < s.count(); ++token) {
    float* out = s.rows + token * scan_width(r);
    if (column >= r.conv_width()) {
      std::copy_n(s.input(token) + column, width, out + column);
      continue;
    }
    for (int64_t c = column; c < column + width; c += kLanes) {
      const int64_t left = column + width - c;
      Vec sum = load_first(r.conv_bias + c, left);
      for (int64_t tap = 0; tap < r.taps; ++tap) {
        const float* x = s.input(token - (r.taps - 1) + tap);
        const Vec weight = load_first(r.conv_weight + tap * r.conv_width() + c, left);
        if (x) sum = fma(load_first(x + c, left), weight, sum);
      }
      store_first(out + c, sum * sigmoid(sum), left);
    }
  }
  for (const auto [after, slot] : s.span.snapshots) {
    const int64_t at = s.span.num_replayed + after;
    if (after) save_history(s, slot, at, at, column, width);
  }
  const int64_t committed = s.span.num_committed ? s.span.num_replayed + s.span.num_committed : 0;
  save_history(s, s.span.slot, committed, s.count(), column, width);
}

void scale_to_length(float* x, int64_t width, float length) {
  Vec squares{};
  for (int64_t d = 0; d < width; d += kLanes) {
    const Vec v = load_first(x + d, width - d);
    squares = fma(v, v, squares);
  }
  const float factor = length / std::sqrt(reduce(squares, std::plus<>()) + 1e-6f);
  for (int64_t d = 0; d < width; ++d) x[d] *= factor;
}

// Finishes one of the scan's rows.
void prepare(const Recurrent& r, float* row) {
  for (int64_t head = 0; r.is_delta && head < 2 * r.key_heads; ++head) {
    const float length = head < r.key_heads ? 1 / std::sqrt(float(r.key_dim)) : 1;
    scale_to_length(row + head * r.key_dim, r.key_dim, length);
  }
  float *decays = row + r.conv_width(), *steps = decays + r.heads;
  for (int64_t head = 0; head < r.heads; ++head) {
    const float x = decays[head] + r.step_bias[head];
    const float softplus = x > 20 ? x : std::log1p(std::exp(x));
    decays[head] = std::exp(-r.decay_rates[head] * softplus);
    steps[head] = r.is_delta ? 1 / (1 + std::exp(-steps[head])) : softplus;
  }
}

// Moves a strip of one head's state on by a token, and writes those columns of its output.
void advance(const Recurrent& r, const float* row, int64_t head, int64_t column, Vec* state,
             float* out) {
  const float* query = row + head / (r.heads / r.key_heads) * r.key_dim;
  const float* key = query + r.key_heads * r.key_dim;
  const float* value = row + 2 * r.key_heads * r.key_dim + head * r.head_dim;
  const float decay = row[r.conv_width() + head], step = row[r.conv_width() + r.heads + head];
  Vec recalled[kStripVecs] = {}, update[kStripVecs], sums[kStripVecs];
  for (int64_t k = 0; r.is_delta && k < r.key_dim; ++k) {
    UNROLL for (int v = 0; v < kStripVecs; ++v) {
      recalled[v] = fma(state[k * kStripVecs + v], splat(key[k]), recalled[v]);
    }
  }
  UNROLL for (int v = 0; v < kStripVecs; ++v) {
    const int64_t d = column + v * kLanes;
    const Vec given = d < r.head_dim ? load_first(value + d, r.head_dim - d) : Vec{};
    update[v] = (given - recalled[v] * decay) * step;
    sums[v] = given * r.skip[head];
  }
  for (int64_t k = 0; k < r.key_dim; ++k) {
    const Vec own_key = splat(key[k]), own_query = splat(query[k]);
    UNROLL for (int v = 0; v < kStripVecs; ++v) {
      const Vec next = fma(update[v], own_key, state[k * kStripVecs + v] * decay);
      state[k * kStripVecs + v] = next;
      sums[v] = fma(next, own_query, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kStripVecs; ++v) {
    const int64_t d = column + v * kLanes;
    if (out && d < r.head_dim) store_first(out + head * r.head_dim + d, sums[v], r.head_dim - d);
  }
}

void scan(const Sequence& s, int64_t strip) {
  const Recurrent& r = s.a.layer;
  const StateSpan& span = s.span;
  const int64_t size = r.key_dim * kStrip, offset = history_size(r) + strip * size;
  thread_local Scratch scratch;
  Vec* state = scratch.reserve<Vec>(size / kLanes);
  span.source < 0 ? std::memset(state, 0, size * sizeof(float))
                  : std::memcpy(state, s.slot(span.source) + offset, size * sizeof(float));
  const auto save = [&](int32_t slot) {
    std::memcpy(s.slot(slot) + offset, state, size * sizeof(float));
  };
  for (int64_t token = 0; token < s.count(); ++token) {
    const int64_t own = token - span.num_replayed;
    advance(r, s.rows + token * scan_width(r), strip / strips_per_head(r),
            strip % strips_per_head(r) * kStrip, state,
            own < 0 ? nullptr : s.a.out + (span.row + own) * r.out_width());
    if (own < 0) continue;
    if (own + 1 == span.num_committed) save(span.slot);
    for (const auto [after, slot] : span.snapshots) {
      if (own + 1 == after) save(slot);
    }
  }
}

// A delta net normalises each head and then gates it. Mamba-2 gates, and normalises by groups.
void gated_norm(const Recurrent& r, const float* gate, float* y) {
  const auto apply_gate = [&] {
    for (int64_t d = 0; d < r.out_width(); d += kLanes) {
      const int64_t left = r.out_width() - d;
      const Vec z = load_first(gate + d, left);
      store_first(y + d, load_first(y + d, left) * (z * sigmoid(z)), left);
    }
  };
  const int64_t width = r.is_delta ? r.head_dim : r.out_width() / r.key_heads;
  if (!r.is_delta) apply_gate();
  for (int64_t d = 0; d < r.out_width(); d += width) {
    norm_row({r.norm_weight + d, nullptr, r.eps, false, width}, y + d, nullptr, y + d);
  }
  if (r.is_delta) apply_gate();
}

// Runs spans that do not depend on each other.
void run_spans(const RecurrentArgs& a, const StateSpan* begin, const StateSpan* end) {
  const Recurrent& r = a.layer;
  int64_t num_rows = 0;
  for (auto span = begin; span != end; ++span) num_rows += span->num_replayed + span->length;
  thread_local Scratch scratch;
  float* const rows = scratch.reserve<float>(num_rows * scan_width(r));
  std::vector<Sequence> sequences;
  std::vector<int64_t> tokens;
  for (float* own = rows; begin != end; own += sequences.back().count() * scan_width(r), ++begin) {
    sequences.push_back({a, *begin, own});
    for (int64_t i = 0; i < begin->length; ++i) tokens.push_back(begin->row + i);
  }

  // The jobs go through the sequences in turn, so that a long one is shared among the threads.
  const int64_t count = sequences.size();
  const Split columns(r.conv_width(), kColumnsPerJob);
  parallel_for(count * (columns.count + 1), [&](int64_t job) {
    const Sequence& s = sequences[job % count];
    const int64_t run = job / count;
    if (run < columns.count) return convolve(s, columns.start(run), columns.size(run));
    convolve(s, r.conv_width(), r.history_width() - r.conv_width());
  });
  parallel_rows(num_rows, scan_width(r),
                [&](int64_t row) { prepare(r, rows + row * scan_width(r)); });
  parallel_for(count * r.heads * strips_per_head(r),
               [&](int64_t job) { scan(sequences[job % count], job / count); });
  parallel_rows(tokens.size(), 2 * r.out_width(), [&](int64_t i) {
    gated_norm(r, a.x + tokens[i] * r.in_width() + r.history_width(),
               a.out + tokens[i] * r.out_width());
  });
}

}  // namespace

int64_t Recurrent::slot_size() const {
  return history_size(*this) + heads * strips_per_head(*this) * key_dim * kStrip;
}

void recurrent(const RecurrentArgs& a) {
  const StateSpan *first = a.spans, *const end = a.spans + a.sequences;
  std::vector<int32_t> written;  // the snapshots of the spans from `first` on
  for (const StateSpan* span = first; span != end; ++span) {
    if (std::find(written.begin(), written.end(), span->source) != written.end()) {
      run_spans(a, first, span);
      first = span;
      written.clear();
    }
    for (const auto [after, slot] : span->snapshots) {
      if (after) written.push_back(slot);
    }
  }
  run_spans(a, first, end);
}

}  // namespace rollserve
