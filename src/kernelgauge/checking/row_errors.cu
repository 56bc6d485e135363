// One pass over found and expected values, a warp for each segment of a row. BITS and IS_BRAIN name
// the type. Rows are whole 8-byte words. A NaN shows in the sums, since fmaxf drops it.
typedef unsigned long long Word;

__device__ float value_in(Word word, int place) {
  unsigned bits = word >> (BITS * place);
  if (BITS == 32) return __uint_as_float(bits);
  if (IS_BRAIN) return __uint_as_float(bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

extern "C" __global__ void row_errors(
    const Word* found, Word found_stride, const Word* expected, Word expected_stride,
    const float* floors, float* totals, Word calls, Word rows, Word row_words, Word segment_words) {
  Word segments = (row_words + segment_words - 1) / segment_words;
  Word warp = (Word(blockIdx.x) * blockDim.x + threadIdx.x) / 32, row = warp / segments;
  if (row >= calls * rows) return;
  found += row / rows * found_stride + row % rows * row_words;
  expected += row / rows * expected_stride + row % rows * row_words;
  Word start = warp % segments * segment_words, end = min(start + segment_words, row_words);

  float squares = 0, gap_squares = 0, peak = 0, largest_gap = 0, largest_share = 0;
  float floor = floors[row];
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

  float own[] = {squares, gap_squares, peak, largest_gap, largest_share};
#pragma unroll
  for (int column = 0; column < 5; ++column) {
    for (int lanes = 16; lanes; lanes /= 2) {
      float other = __shfl_xor_sync(~0u, own[column], lanes);
      own[column] = column < 2 ? own[column] + other : fmaxf(own[column], other);
    }
    if (threadIdx.x % 32 == 0) totals[column * calls * rows * segments + warp] = own[column];
  }
}
