// Matrices in registers. Each has a wave's owned rows and some columns, spread over its lanes.
//
// A lane addresses its values as (row, i): the i-th value that it holds of its row number `row`.
// C::row_in_wave(row) and column_of(i) give their place in the matrix.
#pragma once

#include "tile/part.h"

namespace flash {

// The distance in columns from a lane's first value to its i-th.
constexpr int column_step(int i) { return i / kChunk * kStrip + i % kChunk; }

FLASH_INLINE int column_of(int i) { return Arch::chunk_in_strip() * kChunk + column_step(i); }

FLASH_INLINE float sum_across_row(float value) {
  return Arch::across_row(value, [](float a, float b) { return a + b; });
}

FLASH_INLINE float max_across_row(float value) {
  return Arch::across_row(value, [](float a, float b) { return fmax(a, b); });
}

// A matrix in fp32 that starts at zero. It is made of parts, each the accumulator of one matrix
// instruction.
template <class C, int kColumns>
struct Accumulator {
  static constexpr int kValues = kColumns / Arch::kLanesPerRow;
  static constexpr int kPartValues = Arch::kMatrixColumns / Arch::kLanesPerRow;
  static constexpr int kParts = kColumns / Arch::kMatrixColumns;

  Arch::Accumulator parts[C::kStacked][kParts] = {};

  FLASH_INLINE float operator()(int row, int i) const {
    return parts[row / kLaneRowsPerMatrix][i / kPartValues][element(row, i)];
  }

  FLASH_INLINE void set(int row, int i, float value) {
    parts[row / kLaneRowsPerMatrix][i / kPartValues][element(row, i)] = value;
  }

  // Sets every value to value_at(row, i).
  template <class ValueAt>
  FLASH_INLINE void assign(ValueAt value_at) {
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(i, kValues) set(row, i, value_at(row, i));
  }

  // The same for a Part of a step's values.
  FLASH_INLINE void assign(auto part, auto value_at) {
    part.for_each([&](int row, int i) FLASH_FLATTEN { set(row, i, value_at(row, i)); });
  }

  // Before a branch, keeps the compiler from moving the last product past it, and holding all the
  // operands in registers meanwhile.
  FLASH_INLINE void compute_here() const {
    FLASH_FOR(matrix, C::kStacked) FLASH_FOR(part, kParts) {
      flash::compute_here(parts[matrix][part][0]);
    }
  }

  FLASH_INLINE void scale_row(int row, float factor) {
    FLASH_FOR(i, kValues) set(row, i, (*this)(row, i) * factor);
  }

  // The sum of the values that this lane holds of a row.
  FLASH_INLINE float lane_sum(int row) const {
    float sum = (*this)(row, 0);
    FLASH_FOR(i, kValues - 1) sum += (*this)(row, i + 1);
    return sum;
  }

 private:
  static constexpr int element(int row, int i) {
    return row % kLaneRowsPerMatrix * kPartValues + i % kPartValues;
  }
};

template <class C>
using Scores = Accumulator<C, C::kStepRows>;

// A matrix in the element type, packed into chunks: an owned input, or a rounded Accumulator. It is
// the left side of a product.
template <class C, int kColumns>
struct PackedMatrix {
  static constexpr int kStrips = kColumns / kStrip;
  static constexpr int kOperands = kStrips / kProductStrips;

  Chunk chunks[kStrips][C::kLaneRows];

  FLASH_INLINE float operator()(int row, int i) const {
    return Arch::widen(typename C::Element{}, word(row, i), i % kWordElements);
  }

  // The word that holds value `i`.
  FLASH_INLINE u32 word(int row, int i) const {
    return chunks[i / kChunk][row][i % kChunk / kWordElements];
  }

  FLASH_INLINE void set_word(int row, int i, u32 word) {
    chunks[i / kChunk][row][i % kChunk / kWordElements] = word;
  }

  // Sets the word that starts at value `i`, by rounding value_at(row, i) and those after it.
  FLASH_INLINE void round_word(int row, int i, const auto& value_at) {
    constexpr typename C::Element type;
    const auto value = [&](int n) FLASH_FLATTEN { return value_at(row, i + n); };
    if constexpr (C::kIsFp8) {
      set_word(row, i, Arch::round(type, value(0), value(1), value(2), value(3)));
    } else {
      set_word(row, i, Arch::round(type, value(0), value(kWordElements - 1)));
    }
  }

  // Sets a Part of a step's values to value_at(row, i), rounded.
  FLASH_INLINE void assign(auto part, const auto& value_at) {
    part.for_each([&](int row, int i) FLASH_FLATTEN {
      if ((i + 1) % kWordElements == 0) {
        round_word(row, i + 1 - kWordElements, value_at);
        if constexpr (C::kPolicy.interleaves) compute_here(word(row, i));
      } else if constexpr (C::kPolicy.interleaves) {
        C::Family::start_rounding(typename C::Element{}, value_at(row, i));
      }
    });
  }

  // Replaces every word of a row by change(word).
  template <class Change>
  FLASH_INLINE void change_words(int row, Change change) {
    FLASH_FOR(strip, kStrips) FLASH_FOR(j, 4) chunks[strip][row][j] = change(chunks[strip][row][j]);
  }

  FLASH_INLINE float lane_sum(int row) const {
    float sum = 0;
    FLASH_FOR(strip, kStrips) FLASH_FOR(j, 4) {
      sum = Arch::add(typename C::Element{}, chunks[strip][row][j], sum);
    }
    return sum;
  }

  FLASH_INLINE Arch::Operand operand(int matrix, int index) const {
    const int row = matrix * kLaneRowsPerMatrix;
    if constexpr (kProductStrips == 2) {
      return C::Family::operand(chunks[2 * index][row], chunks[2 * index + 1][row]);
    } else {
      return C::Family::operand(&chunks[index][row]);
    }
  }
};

template <class C>
using RoundedScores = PackedMatrix<C, C::kStepRows>;

template <class C, int kColumns>
FLASH_INLINE PackedMatrix<C, kColumns> rounded(const Accumulator<C, kColumns>& sums) {
  PackedMatrix<C, kColumns> packed;
  FLASH_FOR(row, C::kLaneRows) FLASH_FOR(word, sums.kValues / kWordElements) {
    packed.round_word(row, word * kWordElements, sums);
  }
  return packed;
}

// Puts the result of a product by columns in the order that column_of gives. Only on NVIDIA is it
// in another order before.
template <class C, int kColumns>
FLASH_INLINE Accumulator<C, kColumns> in_chunks(Accumulator<C, kColumns> sums) {
  FLASH_FOR(i, C::kStacked) FLASH_FOR(part, sums.kParts) {
    sums.parts[i][part] = Arch::in_chunks(sums.parts[i][part]);
  }
  return sums;
}

// Calls store(row, column_offset, element_bytes, chunk) for each chunk of a result, in fp32 or
// rounded to 16 bits. `column_offset` counts from the lane's first column. The result must have
// gone through in_chunks.
template <class C, int kColumns, class Store>
FLASH_INLINE void store_chunks(const Accumulator<C, kColumns>& sums, bool as_f32, Store store) {
  if (C::kIsFp32 || as_f32) {
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(quad, sums.kValues / 4) {
      const int i = 4 * quad;
      const f32x4 values = {sums(row, i), sums(row, i + 1), sums(row, i + 2), sums(row, i + 3)};
      store(row, column_step(i), 4, bit_cast<Chunk>(values));
    }
  } else {
    constexpr Either<C::kIsFp8, bf16, typename C::Element> type;
    FLASH_FOR(row, C::kLaneRows) FLASH_FOR(octet, sums.kValues / 8) {
      const int i = 8 * octet;
      Chunk pairs;
      FLASH_FOR(j, 4) pairs[j] = Arch::round(type, sums(row, i + 2 * j), sums(row, i + 2 * j + 1));
      store(row, column_step(i), 2, pairs);
    }
  }
}

}  // namespace flash
