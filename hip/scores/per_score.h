// Reading a step of a bias or a mask, straight from global memory.
#pragma once

#include "block/pipeline.h"

namespace flash {

// A bias of -inf hides any score, even inf or NaN, as a mask does.
FLASH_INLINE float add_bias(float product, float factor, float bias) {
  return bias == -kInfinity ? bias : fma(product, factor, bias);
}

// A lane's elements of one chunk of scores, as they were loaded.
template <class Element>
struct ElementChunk {
  static constexpr int kPerWord = sizeof(u32) / sizeof(Element), kWords = kChunk / kPerWord;

  // From an aligned address.
  static FLASH_INLINE void load(u64 address, u32* words) {
    if constexpr (kWords == 1) {
      words[0] = global_load<u32>(address);
    } else {
      constexpr int kAtOnce = min(kWords, 4);
      FLASH_FOR(n, kWords / kAtOnce) {
        const auto loaded = global_load<Either<kAtOnce == 2, u32x2, u32x4>>(address + n * 16);
        FLASH_FOR(i, kAtOnce) words[n * kAtOnce + i] = loaded[i];
      }
    }
  }

  // Element i of consecutive chunks.
  static FLASH_INLINE Element at(const u32* words, int i) {
    return words[i / kPerWord] >> i % kPerWord * 8 * sizeof(Element);
  }
};

// Where the elements of a block's scores lie in a bias or a mask. line_of(tensor, row) is the
// address of the first element of one of the lane's owned rows.
template <class C, class LineOf>
struct ScoreLines {
  LineOf line_of;
  int length;  // Of the streamed side.

  static FLASH_INLINE i64 stride(const PerScore& tensor) {
    return C::kOwnsKeys ? tensor.elements.row_stride : tensor.elements.column_stride;
  }

  FLASH_INLINE bool has_whole_step(int first) const { return first + C::kStepRows <= length; }
};

// Those of one head, for a block that owns rows of a single head.
template <class C>
FLASH_INLINE auto score_lines(const Work& work, u32 head) {
  const auto line_of = [&work, head](const Elements& tensor, int row) {
    const u32 owned =
        min(opaque(work.wave_rows.begin + C::row_in_wave(row)), work.owned.length - 1);
    return tensor.address(work.sequence.index, head, 0, 0) +
           owned * (C::kOwnsKeys ? tensor.column_stride : tensor.row_stride);
  };
  return ScoreLines<C, decltype(line_of)>{line_of, work.streamed.length};
}

// Sets each score of the step at `first` to change(score, element), with the score's own element of
// `tensor`. Element is an unsigned integer of that size.
//
// Past a sequence's end this reads the last element again, since those scores are masked or never
// stored.
template <class Element, class C>
FLASH_INLINE void apply_per_score(Scores<C>& scores, const PerScore& tensor, const auto& lines,
                                  int first, auto change) {
  const i64 stride = lines.stride(tensor);
  const int last = lines.length - 1;
  // In the dK/dV kernel a lane's values run down the tensor's columns, so they are no chunk. There,
  // neighbouring lanes read neighbouring elements instead.
  const bool reads_chunks = !C::kOwnsKeys && tensor.is_in_chunks && lines.has_whole_step(first);

  FLASH_FOR(row, C::kLaneRows) {
    const u64 line = lines.line_of(tensor.elements, row);
    const int lane_first = opaque(first + column_of(0));
    const auto use = [&](int i, Element element) {
      scores.set(row, i, change(scores(row, i), element));
    };
    if (reads_chunks) {
      using Loaded = ElementChunk<Element>;
      FLASH_FOR(chunk, scores.kValues / kChunk) {
        u32 words[Loaded::kWords];
        Loaded::load(line + u32(lane_first) * sizeof(Element) + chunk * kStrip * sizeof(Element),
                     words);
        FLASH_FOR(n, kChunk) use(chunk * kChunk + n, Loaded::at(words, n));
      }
    } else {
      constexpr int kBatch = min(Scores<C>::kValues, 16);
      FLASH_FOR(batch, scores.kValues / kBatch) {
        Element loaded[kBatch];
        FLASH_FOR(chunk, kBatch / kChunk) {
          const int start = lane_first + column_step(batch * kBatch + chunk * kChunk);
          u64 address = line + u32(min(start, last)) * stride;
          FLASH_FOR(n, kChunk) {
            loaded[chunk * kChunk + n] = global_load<Element>(address);
            address += start < last - n ? stride : 0;
          }
        }
        // Keeps the batch's loads in flight together. The compiler would otherwise save registers
        // by waiting for each before the next.
        scheduling_fence();
        FLASH_FOR(i, kBatch) use(batch * kBatch + i, loaded[i]);
      }
    }
  }
}

}  // namespace flash
