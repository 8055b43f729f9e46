// Streams a latent cache, in which the first 512 entries of each key are also its value.
//
// A token is loaded once, and serves both products. Its slot comes from a block table or, in top-k
// attention, from a list, so each row of a tile may lie anywhere. One thread for each row therefore
// finds its address a tile ahead, and leaves that in LDS for the threads that load it.
#pragma once

#include "block/pipeline.h"
#include "decode/fp8_widener.h"
#include "decode/packed_heads.h"

namespace flash {

// The entries of a key after its value. They are few, so every member of a team multiplies them
// all.
template <class C>
using KeyRest = WithHeadDim<C, 64, 1>;

// Where the rows of a tile lie. LDS has two such tables: for the tile that is multiplied, and for
// the one that is loaded.
template <class C>
class TokenTable {
  static constexpr int kAddends = C::kTileRows * sizeof(u64);

 public:
  static constexpr int kBytes = kAddends + C::kTileRows * sizeof(float);

  FLASH_INLINE TokenTable(const LatentParams& p, const GroupWork& work, Span wanted)
      : p_(p), work_(work), wanted_(wanted) {}

  // Starts reading the entries of the list or the block table, for the tile at `first`.
  FLASH_INLINE void look_up(int first) {
    entry_ = work_.sequence;
    if (!is_wanted(first)) return;
    const u32 place = first + thread_index();
    if (is_listed()) {
      entry_ = global_load<u32>(p_.indices.address(work_.sequence, 0, place, 0));
    } else if (p_.cache.table.data) {
      entry_ = global_load<u32>(p_.cache.table.address(work_.sequence, 0, place / p_.page_size, 0));
    }
  }

  // Writes the table of that tile. A row that is not to be loaded has the address 0.
  FLASH_INLINE void write(Lds table, int first) const {
    if (thread_index() >= C::kTileRows) return;
    const u32 slot = is_listed() ? entry_ : first + thread_index();
    const u32 page = is_listed() ? slot / p_.page_size : entry_;
    const bool exists = is_wanted(first) && int(entry_) >= 0 && page < p_.cache.pages;
    lds_store(table + thread_index() * int(sizeof(u64)),
              exists ? p_.k.address(page, work_.kv_head, slot % p_.page_size) : 0);
    // A list may have gaps. But a missing page is the caller's mistake, and must not go unnoticed.
    const float missing = is_listed() || !is_wanted(first) ? -kInfinity : __builtin_nanf("");
    lds_store(table + kAddends + thread_index() * int(sizeof(float)), exists ? 0.0f : missing);
  }

  static FLASH_INLINE u64 address(Lds table, int row) {
    return lds_load<u64>(table + row * int(sizeof(u64)));
  }

  static FLASH_INLINE void hide_missing(Lds table, Scores<C>& scores) {
    FLASH_FOR(quad, scores.kValues / 4) {
      const f32x4 addends = lds_load<f32x4>(table + kAddends + column_of(4 * quad) * 4);
      FLASH_FOR(row, C::kLaneRows) FLASH_FOR(n, 4) {
        scores.set(row, 4 * quad + n, scores(row, 4 * quad + n) + addends[n]);
      }
    }
  }

 private:
  FLASH_INLINE bool is_listed() const { return p_.indices.data != 0; }

  FLASH_INLINE bool is_wanted(int first) const {
    const int place = first + thread_index();
    return thread_index() < C::kTileRows && wanted_.begin <= place && place < wanted_.end;
  }

  const LatentParams& p_;
  const GroupWork& work_;
  Span wanted_;
  u32 entry_;
};

// With kIsScaled, tokens are in FlashMLA's fp8 layout, which src/problem/latent.rs describes.
template <class C, bool kIsScaled = false>
class LatentStream {
  using Keys = LdsTile<C, kByRows, 0>;
  using Rest = LdsTile<KeyRest<C>, kByRows, Keys::kEnd>;
  // Where the values need an image of their own, it takes the place of the keys'.
  using Values = LdsTile<C, kByColumns, 0>;
  static constexpr int kShare = Keys::Image::kShare, kRestShare = Rest::Image::kShare;
  static_assert(kShare == Values::Image::kShare);
  static constexpr int kTables = max(Rest::kEnd, Values::kEnd);
  static constexpr int kScaleGroup = 128, kScales = C::kHeadDim;
  static constexpr int kRestStart =
      kIsScaled ? kScales + C::kHeadDim / kScaleGroup * 4 : C::kHeadDim * kElementBytes;

 public:
  static constexpr int kStageBytes = kTables + 2 * TokenTable<C>::kBytes;
  static constexpr bool kSharesImage = kSame<typename Keys::Image, typename Values::Image>;

  Keys k;
  Rest rest;
  Values v;
  Span remaining;
  TokenTable<C> tokens;

  FLASH_INLINE LatentStream(const LatentParams& p, const GroupWork& work, Span wanted)
      : k{{0, 0, work.slice_begin}},
        rest{{0, 0, 0}},
        v{{0, 0, work.slice_begin}},
        remaining{wanted.is_empty() ? wanted.begin : wanted.begin & -kGranule, wanted.end},
        tokens(p, work, wanted),
        head_dim_(p.q.columns) {}

  static FLASH_INLINE Lds table(Lds stage, int parity) {
    return stage + (kTables + parity * TokenTable<C>::kBytes);
  }

  // Starts loading the tile of this table. What is missing reads as zero, and touches no memory.
  FLASH_INLINE void fetch(Lds table) {
    FLASH_FOR(i, kShare) {
      const auto [row, column] = k.image.place(i);
      const u64 token = column < head_dim_ ? tokens.address(table, row) : 0;
      if constexpr (kIsScaled) {
        narrow_[i] = u32x2{};
        scales_[i] = 0;
        if (token == 0) continue;
        narrow_[i] = global_load<u32x2>(token + u32(column));
        scales_[i] = global_load<float>(token + u32(kScales + column / kScaleGroup * 4));
      } else {
        fetched_[i] = token ? global_load<Chunk>(token + u32(column * kElementBytes)) : Chunk{};
      }
    }
    FLASH_FOR(i, kRestShare) {
      const auto [row, column] = rest.image.place(i);
      const u64 token = C::kHeadDim + column < head_dim_ ? tokens.address(table, row) : 0;
      rest_[i] =
          token ? global_load<Chunk>(token + u32(kRestStart + column * kElementBytes)) : Chunk{};
    }
    scheduling_fence();
  }

  // After this the next tile may be fetched.
  FLASH_INLINE void commit_keys(Lds stage) {
    if constexpr (kIsScaled) {
      widen();
    } else {
      FLASH_FOR(i, kShare) held_[i] = fetched_[i];
    }
    k.image.write(stage, held_);
    rest.image.write(stage + Keys::kEnd, rest_);
  }

  FLASH_INLINE void commit_values(Lds stage) const { v.image.write(stage, held_); }

 private:
  FLASH_INLINE void widen() {
    constexpr typename C::Element type;
    Fp8Widener<C>::template widen<kShare>(kFp8Ocp, narrow_, held_);
    FLASH_FOR(i, kShare) {
      const float scale = canonical_nan(scales_[i] * Fp8Widener<C>::descale(kFp8Ocp));
      FLASH_FOR(j, 4) {
        const u32 pair = held_[i][j];
        held_[i][j] = Arch::round(type, Arch::widen(type, pair, 0) * scale,
                                  Arch::widen(type, pair, 1) * scale);
      }
    }
  }

  int head_dim_;
  Chunk fetched_[kShare], held_[kShare], rest_[kRestShare];
  u32x2 narrow_[kShare];
  float scales_[kShare];
};

// As for_each_cached_step. `q_rest` are the queries' entries for the KeyRest.
template <class C, bool kIsScaled>
FLASH_INLINE void for_each_latent_step(Lds stage, LatentStream<C, kIsScaled> stream,
                                       const auto& q_rest, auto carry, auto find_scores,
                                       auto find_weights, auto add_values) {
  static_assert(C::kStepRows == C::kTileRows && C::kPolicy.takes_turns);
  if (stream.remaining.is_empty()) return;
  // With two images the tile stays in registers, and fetching early takes as many again.
  constexpr bool kEarly = stream.kSharesImage || C::kPolicy.fetches_early;
  int parity = 0;
  const auto write_table = [&](int first) FLASH_FLATTEN {
    stream.tokens.write(stream.table(stage, parity), first);
    stream.tokens.look_up(first + C::kTileRows);
    barrier();
  };
  stream.tokens.look_up(stream.remaining.begin);
  write_table(stream.remaining.begin);
  stream.fetch(stream.table(stage, parity));
  do {
    const Step step = {stage, 0, stream.remaining.begin, 0};
    const Lds own_table = stream.table(stage, parity),
              next_table = stream.table(stage, parity ^= 1);
    stream.remaining.begin += C::kTileRows;
    barrier();
    stream.commit_keys(stage);
    write_table(stream.remaining.begin);
    if constexpr (kEarly) stream.fetch(next_table);

    Scores<C> scores = find_scores(stream.k.by_rows(step));
    multiply_add(scores, q_rest, stream.rest.by_rows(step));
    const auto weights = find_weights(
        step, scores, [&](auto& logits) { TokenTable<C>::hide_missing(own_table, logits); });
    if constexpr (!stream.kSharesImage) {
      barrier();
      stream.commit_values(stage);
      if constexpr (!kEarly) stream.fetch(next_table);
      barrier();
    }
    add_values(weights, stream.v.by_columns(step));
    carry_if_due<C>(stream, carry);
  } while (!stream.remaining.is_empty());
}

}  // namespace flash
