// The default rule's errors for a batch of calls, in two passes over found and expected values.
// `places` has two addresses for each call: of its found values, and of its expected ones.
// BITS and IS_BRAIN name the type, and rows are whole 8-byte words. A NaN shows in the sums only,
// since fmaxf drops it.
typedef unsigned long long Word;

// For each call, and zero at first. Sums are doubles, so that the order of atomics does not show.
struct Totals {
  double squares, gap_squares, peak, gap, relative, element;
};

__device__ float value_in(Word word, int place) {
  unsigned bits = word >> (BITS * place);
  if (BITS == 32) return __uint_as_float(bits);
  if (IS_BRAIN) return __uint_as_float(bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

__device__ void add_warp(double* total, double value) {
  for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}

// Doubles that are not negative are in the order of their bits.
__device__ void max_warp(double* total, float value) {
  for (int lanes = 16; lanes; lanes /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, lanes));
  if (threadIdx.x % 32 == 0) atomicMax((Word*)total, (Word)__double_as_longlong(value));
}

// The first pass measures errors against |expected| + least, and sums the squares of each row.
// The second measures them against |expected| + the largest of the row's rms, the call's and least.
// `blocks` thread blocks share a call, and a warp takes one segment of a row at a time.
extern "C" __global__ void fused_errors(
    const Word* const* places, Totals* totals, double* row_squares, Word rows, Word row_words,
    Word segment_words, Word blocks, double least, Word is_second) {
  Word call = blockIdx.x / blocks, segments = (row_words + segment_words - 1) / segment_words;
  const Word *found = places[2 * call], *expected = places[2 * call + 1];
  totals += call;
  row_squares += call * rows;
  if (is_second && totals->gap == 0) return;

  double per_element = 1.0 / (row_words * (64 / BITS)), call_squares = 0, call_gap_squares = 0;
  double mean_squares = is_second ? totals->squares / rows : 0;
  float peak = 0, largest_gap = 0, largest_share = 0;
  Word first = (blockIdx.x % blocks * blockDim.x + threadIdx.x) / 32;
  for (Word part = first; part < rows * segments; part += blocks * blockDim.x / 32) {
    Word row = part / segments, start = row * row_words + part % segments * segment_words;
    Word end = min(start + segment_words, (row + 1) * row_words);
    float floor = least, squares = 0, gap_squares = 0;
    if (is_second) floor = fmax(least, sqrt(fmax(row_squares[row], mean_squares) * per_element));
#pragma unroll 4
    for (Word at = start + threadIdx.x % 32; at < end; at += 32) {
      Word got = found[at], wanted = expected[at];
#pragma unroll
      for (int place = 0; place < 64 / BITS; ++place) {
        float value = value_in(wanted, place), gap = fabsf(value - value_in(got, place));
        squares += value * value;
        gap_squares += gap * gap;
        peak = fmaxf(peak, fabsf(value));
        largest_gap = fmaxf(largest_gap, gap);
        if (gap > 0) largest_share = fmaxf(largest_share, gap / (fabsf(value) + floor));
      }
    }
    if (!is_second) add_warp(row_squares + row, squares);
    call_squares += squares;
    call_gap_squares += gap_squares;
  }

  if (is_second) return max_warp(&totals->element, largest_share);
  add_warp(&totals->squares, call_squares);
  add_warp(&totals->gap_squares, call_gap_squares);
  max_warp(&totals->peak, peak);
  max_warp(&totals->gap, largest_gap);
  max_warp(&totals->relative, largest_share);
}
