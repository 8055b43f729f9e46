// A streamed tile that goes through registers to LDS, for chips whose LDS reads cannot transpose.
//
// LDS holds an image of it for each way of reading: one whose lines are the tile's rows, and a
// transposed one whose lines are its columns. Both are laid out for the matrix instruction's A
// operand. A thread loads the same chunk of a few consecutive rows, so that it can transpose them
// in registers.
//
// It serves both AMD and NVIDIA, so include the header from isa/ first.
#pragma once

#include "arch/lds/streamed_tile.h"

namespace flash {

template <class Arch, class C, Reading kReading>
class StagedTile {
  // One chunk of padding puts eight consecutive lines in different banks.
  static constexpr int kRowPitch = C::kHeadDim * kElementBytes + kChunkBytes;
  static constexpr int kColumnPitch = C::kTileRows * kElementBytes + kChunkBytes;
  // That padding keeps the reads free of bank conflicts, but not the writes: threads write lines
  // that are two apart at once, or eight apart when they transpose. So for 16-bit matrix
  // instructions the lines are skewed too. Lines two apart lie half of the banks apart, and every
  // eighth line starts a quarter of the banks further on.
  static constexpr bool kIsSkewed = kElementBytes == 2 && Arch::kRounds == 1;
  static constexpr int kSkew = kIsSkewed ? 32 : 0;
  static constexpr int kRowImageBytes =
      kReading & kByRows ? C::kTileRows * (kRowPitch + kSkew / 8) : 0;
  static constexpr int kColumnImageBytes =
      kReading & kByColumns ? C::kTeam * C::kSliceDim * (kColumnPitch + kSkew / 8) : 0;

  static constexpr int kChunks = C::kTileRows * C::kHeadDim / kChunk;
  static constexpr int kThreadRows = max(next_power_of_two(ceil_div(kChunks, C::kThreads)),
                                         (kReading & kByColumns) != 0 ? kWordElements : 1);
  static constexpr int kLoaders = kChunks / kThreadRows;
  static constexpr int kRowGroups = C::kTileRows / kThreadRows;
  // A thread's rows come in runs of consecutive ones.
  static constexpr int kRun = min(kThreadRows, kIsSkewed ? 2 : 4);
  static_assert(kLoaders <= C::kThreads);

 public:
  static constexpr int kBytes = kRowImageBytes + kColumnImageBytes;

  FLASH_INLINE StagedTile(u32 row_stride, int head_dim, int slice_begin)
      : slice_begin_(slice_begin) {
    const u32 first = first_row() * row_stride + first_column() * kElementBytes;
    FLASH_FOR(i, kThreadRows) {
      offsets_[i] =
          is_loader() && first_column() < head_dim ? first + rows_down(i) * row_stride : kOutside;
    }
  }

  FLASH_INLINE void fetch(Buffer rows, Lds, auto is_due) {
    FLASH_FOR(i, kThreadRows) {
      if (is_due(i, kThreadRows)) chunks_[i] = rows.load(offsets_[i]);
    }
  }

  // Changes what was fetched before it is committed.
  template <class Change>
  FLASH_INLINE void change_words(Change change) {
    FLASH_FOR(i, kThreadRows) FLASH_FOR(j, 4) chunks_[i][j] = change(chunks_[i][j]);
  }

  FLASH_INLINE void commit(Lds tile) const { write(tile, chunks_); }

  // A thread's share of the tile, for a caller that loads it itself.
  static constexpr int kShare = kThreadRows;
  FLASH_INLINE Place place(int i) const { return {first_row() + rows_down(i), first_column()}; }

  FLASH_INLINE void write(Lds tile, const Chunk* share) const {
    if (!is_loader()) return;
    if constexpr (kReading & kByRows) write_rows(tile, share);
    if constexpr (kReading & kByColumns) write_columns(tile + kRowImageBytes, share);
  }

  // Rows from `row` on, for a sum over the strip at `column`.
  FLASH_INLINE auto by_rows(Lds tile, int row, int column) const {
    return read<kRowPitch>(tile + member_begin() * kElementBytes, row, column);
  }

  // The slice's columns from `column` on, for a sum over the strip at `row`.
  FLASH_INLINE auto by_columns(Lds tile, int row, int column) const {
    return read<kColumnPitch>(tile + kRowImageBytes + line_offset(member_begin(), kColumnPitch),
                              column, row);
  }

 private:
  // A team's image has the slices of all its members. Any other has only the block's own.
  FLASH_INLINE int member_begin() const { return C::kTeam > 1 ? slice_begin_ : 0; }

  // Four neighbours load 64 consecutive bytes; then threads run down the rows, which spreads
  // their transposed writes over the banks.
  static FLASH_INLINE int first_row() {
    const int row = thread_index() / 4 % kRowGroups * kRun;
    return kIsSkewed && kRun == 1 ? swap_bits(row, 0) : row;
  }
  static constexpr int rows_down(int i) { return i / kRun * kRun * kRowGroups + i % kRun; }
  static FLASH_INLINE int first_column() {
    return (thread_index() / (4 * kRowGroups) * 4 + thread_index() % 4) * kChunk;
  }
  static FLASH_INLINE bool is_loader() {
    return kLoaders == C::kThreads || thread_index() < kLoaders;
  }

  // Exchanges a bit with the next one up.
  static constexpr int swap_bits(int x, int bit) {
    return (x & ~(3 << bit)) | (x & 1 << bit) << 1 | (x >> 1 & 1 << bit);
  }

  // The offset of a line in its image. This only moves and scales bits, so line_offset(a + b) is
  // line_offset(a) + line_offset(b) when a and b share no bits. The callers use that to turn their
  // constant terms into immediate offsets.
  static constexpr int line_offset(int line, int pitch) {
    return kIsSkewed ? swap_bits(line, 1) * pitch + (line >> 3) * kSkew
                     : Arch::row_of_a(line) * pitch;
  }

  // The inverse of Arch::row_of_a: the line of the tile that a row of A reads.
  static constexpr int line_of_a_row(int row) {
    int line = row & ~31;
    FLASH_FOR(bit, 5) line |= row & Arch::row_of_a(1 << bit) ? 1 << bit : 0;
    return line;
  }

  template <int kPitch>
  static FLASH_INLINE auto read(Lds image, int first_a_row, int depth) {
    const auto offset = [](int row) {
      return kIsSkewed ? line_offset(line_of_a_row(row), kPitch) : row * kPitch;
    };
    return Arch::read_fragment(image + offset(first_a_row) + depth * kElementBytes, offset);
  }

  FLASH_INLINE void write_rows(Lds image, const Chunk* share) const {
    const Lds first =
        image + (line_offset(first_row(), kRowPitch) + first_column() * kElementBytes);
    FLASH_FOR(i, kThreadRows) lds_store(first + line_offset(rows_down(i), kRowPitch), share[i]);
  }

  FLASH_INLINE void write_columns(Lds image, const Chunk* share) const {
    const int column = first_column() - (C::kTeam > 1 ? 0 : slice_begin_);
    if (C::kSlices > 1 && u32(column) >= C::kSliceDim) return;
    const Lds first = image + (line_offset(column, kColumnPitch) + first_row() * kElementBytes);
    FLASH_FOR(i, kChunk) FLASH_FOR(run, kThreadRows / kRun) {
      const Chunk* rows = share + run * kRun;
      const auto word = [&](int n) { return Arch::column_word(rows + n * kWordElements, i); };
      const Lds target =
          first + (line_offset(i, kColumnPitch) + rows_down(run * kRun) * kElementBytes);
      constexpr int kWords = kRun / kWordElements;
      if constexpr (kWords == 1) lds_store(target, word(0));
      if constexpr (kWords == 2) lds_store(target, u32x2{word(0), word(1)});
      if constexpr (kWords == 4) lds_store(target, u32x4{word(0), word(1), word(2), word(3)});
    }
  }

  int slice_begin_;
  u32 offsets_[kThreadRows];
  Chunk chunks_[kThreadRows];
};

}  // namespace flash
