// Reading a step of a bias or a mask, straight from global memory.
#pragma once

#include "block/pipeline.h"

namespace flash {

namespace detail {

// Calls use(n, element) for the kChunk elements at an aligned address.
template <class Element, class Use>
FLASH_INLINE void read_chunk(u64 address, Use use) {
  if constexpr (sizeof(Element) == 1 && kChunk == 4) {
    const u32 word = global_load<u32>(address);
    FLASH_FOR(n, kChunk) use(n, Element(word >> n * 8));
  } else if constexpr (sizeof(Element) == 1) {
    const u32x2 words = global_load<u32x2>(address);
    FLASH_FOR(n, kChunk) use(n, Element(words[n / 4] >> n % 4 * 8));
  } else if constexpr (sizeof(Element) == 2) {
    const u32x4 words = global_load<u32x4>(address);
    FLASH_FOR(n, kChunk) use(n, Element(words[n / 2] >> n % 2 * 16));
  } else {
    f32x4 quads[kChunk / 4];
    FLASH_FOR(quad, kChunk / 4) quads[quad] = global_load<f32x4>(address + quad * sizeof(f32x4));
    FLASH_FOR(n, kChunk) use(n, quads[n / 4][n % 4]);
  }
}

}  // namespace detail

// Sets each score to change(score, element), with the score's own element of `tensor`.
//
// Past a sequence's end this reads the last element again, since those scores are masked or never
// stored.
template <class Element, class C, class Change>
FLASH_INLINE void apply_per_score(Scores<C>& scores, const PerScore& tensor, const Work& work,
                                  Step step, Change change) {
  const Elements& elements = tensor.elements;
  const i64 owned_stride = C::kOwnsKeys ? elements.column_stride : elements.row_stride;
  const i64 stride = C::kOwnsKeys ? elements.row_stride : elements.column_stride;
  const int last = work.streamed.length - 1;
  // In the dK/dV kernel a lane's values run down the tensor's columns, so they are no chunk. There,
  // neighbouring lanes read neighbouring elements instead.
  const bool reads_chunks =
      !C::kOwnsKeys && tensor.is_in_chunks && step.first + C::kStepRows - 1 <= last;

  FLASH_FOR(row, C::kLaneRows) {
    const u32 owned =
        min(opaque(work.wave_rows.begin + C::row_in_wave(row)), work.owned.length - 1);
    const u64 line = elements.address(work.sequence.index, step.head, 0, 0) + owned * owned_stride;
    const int lane_first = opaque(step.first + column_of(0));
    const auto use = [&](int i, Element element) {
      scores.set(row, i, change(scores(row, i), element));
    };
    if (reads_chunks) {
      FLASH_FOR(chunk, scores.kValues / kChunk) {
        const u64 address =
            line + u32(lane_first) * sizeof(Element) + chunk * kStrip * sizeof(Element);
        detail::read_chunk<Element>(
            address, [&](int n, Element element) { use(chunk * kChunk + n, element); });
      }
    } else {
      constexpr int kBatch = min(Scores<C>::kValues, 16);
      FLASH_FOR(batch, scores.kValues / kBatch) {
        Element loaded[kBatch];
        FLASH_FOR(chunk, kBatch / kChunk) {
          const int first = lane_first + column_step(batch * kBatch + chunk * kChunk);
          u64 address = line + u32(min(first, last)) * stride;
          FLASH_FOR(n, kChunk) {
            loaded[chunk * kChunk + n] = global_load<Element>(address);
            address += first < last - n ? stride : 0;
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
