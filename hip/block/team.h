// Waves that share their rows, each with a part of the head dim.
//
// At head dim 512 one wave's registers cannot hold its rows' inputs and results. So a team of waves
// owns the rows. Each member multiplies its own columns, and the partial scores are added up
// through LDS. Every member then has the same scores, and computes its own columns of the results
// from them. No product is computed twice.
#pragma once

#include "tile/interleave.h"

namespace flash {

// Some consecutive operands of a product's left side.
template <class Left, int kFirst, int kCount>
struct OperandRange {
  static constexpr int kOperands = kCount;
  const Left& left;

  FLASH_INLINE auto operand(int matrix, int index) const {
    return left.operand(matrix, kFirst + index);
  }
};

// Combines leaf(kFirst) to leaf(kFirst + kCount - 1) in pairs, then those in pairs, and so on.
template <int kCount, int kFirst = 0>
FLASH_INLINE auto in_a_tree(auto leaf, auto combine) {
  if constexpr (kCount == 1) {
    return leaf(Constant<kFirst>{});
  } else {
    const auto low = in_a_tree<kCount / 2, kFirst>(leaf, combine);
    return combine(low, in_a_tree<kCount / 2, kFirst + kCount / 2>(leaf, combine));
  }
}

// Every wave of the block must call each of these functions. For a team of one they cost nothing.
template <class C>
class Team {
  static constexpr int kQuads = kLaneScores<C> / 4;
  static constexpr int kLineBytes = Arch::kWaveSize * sizeof(f32x4);
  static constexpr int kWaveBytes = kQuads * kLineBytes;
  static constexpr bool kIsAlone = C::kTeam == 1;
  // Where this kernel's teams are smaller than the backward pass's, a wave has two of the parts.
  static constexpr int kOwnParts = C::kScoreParts / C::kTeam;
  static_assert(kOwnParts == 1 || (kOwnParts == 2 && !kIsAlone));

 public:
  static constexpr int kBytes = kIsAlone ? 0 : (C::kWaves * kWaveBytes);

  FLASH_INLINE explicit Team(Lds lds) : lds_(lds) {}

  // As multiply_add, for a product over the head dim and `sums` that are zero.
  FLASH_INLINE void multiply(Scores<C>& sums, const auto& left, const auto& right) const {
    if constexpr (kIsAlone) {
      multiply_add(sums, left, right);
    } else {
      multiply(sums, left, right, NoWork{});
    }
  }

  FLASH_INLINE void multiply(Scores<C>& sums, const auto& left, const auto& right,
                             auto beside) const {
    if constexpr (kIsAlone) {
      multiply_add(sums, left, right, beside);
    } else {
      sums = of_all_members(own_product(left, right, beside));
    }
  }

  FLASH_INLINE void multiply_from(auto start, Scores<C>& sums, const auto& left, const auto& right,
                                  auto beside) const {
    if constexpr (kIsAlone) {
      flash::multiply_from(start, sums, left, right, beside);
    } else {
      const Scores<C> total = of_all_members(own_product(left, right, beside));
      start();
      sums = plus(sums, total);
    }
  }

  // For a team of two: leaves this member's share in `sums`, and returns the other's. The caller
  // can then add them beside its next product.
  FLASH_INLINE Scores<C> multiply_apart(Scores<C>& sums, const auto& left, const auto& right,
                                        auto beside) const {
    static_assert(C::kTeam == 2);
    publish(sums = own_product(left, right, beside));
    Scores<C> theirs;
    FLASH_FOR(quad, kQuads) set_quad(theirs, quad, published(1, quad));
    return theirs;
  }

  // Of a number that each member has for one of the lane's rows. Not for the main loop.
  FLASH_INLINE float sum(float own) const {
    return combined(own, [](float a, float b) { return a + b; });
  }
  FLASH_INLINE float largest(float own) const {
    return combined(own, [](float a, float b) { return fmax(a, b); });
  }

 private:
  static FLASH_INLINE Scores<C> plus(const Scores<C>& a, const Scores<C>& b) {
    Scores<C> sums;
    sums.assign([&](int row, int i) { return a(row, i) + b(row, i); });
    return sums;
  }

  template <class Left>
  static FLASH_INLINE Scores<C> own_product(const Left& left, const auto& right, auto beside) {
    if constexpr (kOwnParts == 1) {
      Scores<C> sums;
      multiply_add(sums, left, right, beside);
      return sums;
    } else {
      constexpr int kOperands = Left::kOperands / 2, kDepth = C::kWaveDim / 2;
      const auto half_from = [&](int first) {
        const auto read = [&, first](int depth, int column) {
          return right(first + depth, column);
        };
        return Fragments<C, kDepth, C::kStepRows, decltype(read)>(read);
      };
      auto second_half = half_from(kDepth);
      Scores<C> first, second;
      multiply_add(first, OperandRange<Left, 0, kOperands>{left}, half_from(0),
                   [&](auto part) FLASH_FLATTEN {
                     part.template within_share<0, 2>(beside);
                     second_half.read_ahead(part);
                   });
      multiply_add(second, OperandRange<Left, kOperands, kOperands>{left}, second_half,
                   [&](auto part) FLASH_FLATTEN { part.template within_share<1, 2>(beside); });
      return plus(first, second);
    }
  }

  static FLASH_INLINE f32x4 quad_of(const Scores<C>& sums, int quad) {
    const int row = 4 * quad / sums.kValues, i = 4 * quad % sums.kValues;
    return f32x4{sums(row, i), sums(row, i + 1), sums(row, i + 2), sums(row, i + 3)};
  }

  static FLASH_INLINE void set_quad(Scores<C>& sums, int quad, f32x4 values) {
    FLASH_FOR(n, 4) sums.set(4 * quad / sums.kValues, 4 * quad % sums.kValues + n, values[n]);
  }

  FLASH_INLINE void publish(const Scores<C>& own) const {
    // The backward kernels have two such products, and without turns no barrier between them.
    if constexpr (!C::kPolicy.takes_turns && !C::kIsForward) barrier();
    FLASH_FOR(quad, kQuads) lds_store(place_of(0) + quad * kLineBytes, quad_of(own, quad));
    barrier();
  }

  FLASH_INLINE f32x4 published(int other, int quad) const {
    return lds_load<f32x4>(place_of(other) + quad * kLineBytes);
  }

  static FLASH_INLINE f32x4 add_up(auto of_member) {
    return in_a_tree<C::kTeam>(of_member, [](f32x4 a, f32x4 b) {
      return f32x4{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
    });
  }

  // Member n adds up quad n, and publishes the total in place of its own share.
  FLASH_INLINE Scores<C> added_in_shares() const {
    static_assert(kQuads <= C::kTeam);
    const int member = u32(wave_) % C::kTeam;
    const auto place = [first = place_of(member)](int of_member, int quad) {
      return first + (of_member * kWaveBytes + quad * kLineBytes);
    };
    if (member < kQuads) {
      const auto share = [&](auto other) { return lds_load<f32x4>(place(other, member)); };
      lds_store(place(member, member), add_up(share));
    }
    barrier();
    Scores<C> totals;
    FLASH_FOR(quad, kQuads) set_quad(totals, quad, lds_load<f32x4>(place(quad, quad)));
    return totals;
  }

  FLASH_INLINE Scores<C> of_all_members(Scores<C> sums) const {
    publish(sums);
    if constexpr (C::kPolicy.shares_additions) return added_in_shares();
    FLASH_FOR(quad, kQuads) {
      // Each member starts the tree with itself. That only swaps the two sides of some additions,
      // so all get the same bits.
      const f32x4 total = add_up([&](auto other) FLASH_FLATTEN {
        return other == 0 ? quad_of(sums, quad) : published(other, quad);
      });
      // Added later, every member's share would stay in registers until then.
      FLASH_FOR(n, 4) compute_here(total[n]);
      set_quad(sums, quad, total);
      // A wave with only 256 registers has no room for all the members' sums at once.
      if constexpr (C::kTeam > 2 && Arch::kMatrixRows < 32) {
        scheduling_fence();
        matrix_scheduling_fence();
      }
    }
    return sums;
  }

  FLASH_INLINE float combined(float own, auto combine) const {
    if constexpr (C::kTeam == 1) return own;
    lds_store(place_of(0), own);
    barrier();
    const float all = in_a_tree<C::kTeam>(
        [&](auto other) FLASH_FLATTEN { return lds_load<float>(place_of(other)); }, combine);
    barrier();
    return all;
  }

  // Of this lane, in the member whose number differs from this wave's by these bits.
  FLASH_INLINE Lds place_of(int other) const {
    return lds_ + ((wave_ ^ other) * kWaveBytes + Arch::lane() * int(sizeof(f32x4)));
  }

  Lds lds_;
  int wave_ = C::kTeam > 1 ? wave_index() : 0;
};

}  // namespace flash
