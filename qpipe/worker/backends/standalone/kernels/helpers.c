static inline int32_t clamp(int32_t value, int32_t low, int32_t high) {
#if defined(__GNUC__) && !defined(__clang__) && defined(__thumb2__) && defined(__ARM_FEATURE_SAT)
  /* GCC finds this instruction only now and then. */
  if (__builtin_constant_p(low) && __builtin_constant_p(high) && high == ~low && (high == 127 || high == 32767)) {
    return high == 127 ? (int32_t)__builtin_arm_ssat(value, 8) : (int32_t)__builtin_arm_ssat(value, 16);
  }
#endif
  return value < low ? low : value > high ? high : value;
}

static inline int32_t saturate(int64_t value, int32_t low, int32_t high) {
  const int32_t narrow = (int32_t)value;
  return narrow != value ? (value < 0 ? low : high) : clamp(narrow, low, high);
}

/* value * multiplier / 2^shift, with ties rounded up. */
static inline int64_t scale(int64_t value, int32_t multiplier, int32_t shift) {
  return (((value * multiplier) >> (shift - 1)) + 1) >> 1;
}

/* The same, after the product has been rounded to 31 bits fewer. */
static inline int64_t scale_twice_rounded(int64_t value, int32_t multiplier, int32_t shift) {
  const int32_t first = shift <= 31 ? 0 : value < 0 ? -(1 << 30) : 1 << 30;
  return (((value * multiplier + first) >> (shift - 1)) + 1) >> 1;
}

static inline int32_t shift_and_round(int32_t value, int32_t shift) {
  return shift ? (value >> shift) + ((value >> (shift - 1)) & 1) : value;
}

/* Looks a 16-bit code up among 513 entries. The result has 7 bits of fraction. */
static inline int32_t interpolate(const int16_t* table, int32_t code) {
  const int16_t* entry = table + ((code + 32768) >> 7);
  return entry[0] * 128 + (entry[1] - entry[0]) * (code & 127);
}

static inline int32_t leading_zeros(int32_t value) {
  uint32_t bits = (uint32_t)value;
#if defined(__GNUC__) && defined(__ARM_FEATURE_CLZ)
  return bits ? __builtin_clz(bits) : 32;
#else
  int32_t count = 32;
  if (bits >> 16) bits >>= 16, count -= 16;
  if (bits >> 8) bits >>= 8, count -= 8;
  if (bits >> 4) bits >>= 4, count -= 4;
  if (bits >> 2) bits >>= 2, count -= 2;
  return count - (bits > 1 ? 2 : (int32_t)bits);
#endif
}

static inline int32_t floor_divide(int32_t value, int32_t divisor) {
  return value < 0 ? -((divisor - 1 - value) / divisor) : value / divisor;
}

/* Rounds ties to even, whatever the rounding mode, and saturates. NaN gives the lowest value. */
static inline int32_t nearest(float value) {
  if (!(value > -2147483648.0f)) return INT32_MIN;
  if (value >= 2147483648.0f) return INT32_MAX;
  const int32_t whole = (int32_t)value;
  const float rest = value - (float)whole;
  return whole & 1 ? whole + (rest >= 0.5f) - (rest <= -0.5f) : whole + (rest > 0.5f) - (rest < -0.5f);
}

/* The high word of a product, plus a term. */
static inline int32_t high_word(int32_t value, int32_t multiplier, int32_t term) {
#if HAS_DSP
  __asm__("smmla %0, %1, %2, %3" : "=r"(term) : "r"(value), "r"(multiplier), "r"(term));
  return term;
#elif defined(__thumb__) && !defined(__thumb2__)
  /* The smallest cores multiply only to 32 bits. */
  const int32_t low = value & 0xffff, high = value >> 16, small = multiplier & 0xffff, large = multiplier >> 16;
  const int32_t middle = high * small + (int32_t)((uint32_t)low * (uint32_t)small >> 16);
  return high * large + (middle >> 16) + ((low * large + (middle & 0xffff)) >> 16) + term;
#else
  return (int32_t)((int64_t)value * multiplier >> 32) + term;
#endif
}

static inline int32_t rounded_high_word(int32_t value, int32_t multiplier, int32_t term) {
#if HAS_DSP
  __asm__("smmlar %0, %1, %2, %3" : "=r"(term) : "r"(value), "r"(multiplier), "r"(term));
  return term;
#else
  return high_word(value, multiplier, term) + (int32_t)((uint32_t)value * (uint32_t)multiplier >> 31);
#endif
}

/* (sum * multiplier / 2^(32 + shift) + offset) / 2, rounded down. An offset of 2 z + 1 rounds, and adds z. */
static inline int32_t requantize(int32_t sum, int32_t multiplier, int32_t shift, int32_t offset) {
  return high_word(sum, multiplier, (int32_t)((uint32_t)offset << shift)) >> shift >> 1;
}

/* For a shift after which a tie goes away from zero. */
static inline int32_t signed_high_word(int32_t value, int32_t multiplier, int32_t term) {
  return rounded_high_word(value, multiplier, term + (value >> 31));
}

/* Is `requantize` with both of TFLite's roundings, for a sum that has been doubled. */
static inline int32_t requantize_twice(int32_t sum, int32_t multiplier, int32_t shift, int32_t offset) {
  return signed_high_word(sum, multiplier, (int32_t)((uint32_t)offset << shift)) >> shift >> 1;
}

/* The factor has 31 bits of fraction. */
static inline int32_t times(int32_t value, int32_t factor) {
#if defined(__thumb__) && !defined(__thumb2__)
  /* The product of the two low halves is less than two units. */
  const int32_t high = value >> 16, large = factor >> 16;
  return high * large * 2 + (high * (factor & 0xffff) >> 15) + ((value & 0xffff) * large >> 15);
#else
  return high_word(value, factor, 0) * 2;
#endif
}

static inline int32_t bits_of(float value) {
  const union { float value; int32_t bits; } both = {value};
  return both.bits;
}

/* Floats up to the one with the bits `peak` become integers below 2^30, in units of 2 to this power. */
static inline int32_t fixed_exponent(int32_t peak) {
  return (peak >> 23) - 156;
}

static inline int32_t to_fixed(int32_t bits, int32_t peak) {
  const int32_t exponent = bits >> 23 & 255, shift = (peak >> 23) - exponent;
  const int32_t magnitude = exponent && shift < 30 ? ((bits & 0x7fffff) | 0x800000) << 6 >> shift : 0;
  return bits < 0 ? -magnitude : magnitude;
}

/* value * 2^exponent, rounded towards zero. */
static inline float to_float(int32_t value, int32_t exponent) {
  const uint32_t sign = (uint32_t)value & 0x80000000u, magnitude = sign ? 0 - (uint32_t)value : (uint32_t)value;
  const int32_t zeros = leading_zeros((int32_t)magnitude), biased = exponent + 158 - zeros;
  union { uint32_t bits; float value; } both = {sign};
  if (magnitude && biased > 0) both.bits |= biased > 254 ? 0x7f800000u : (uint32_t)biased << 23 | magnitude << zeros << 1 >> 9;
  return both.value;
}

/* The squared magnitude of a complex number in units of 2^exponent, from the 15 leading bits of its parts. */
KERNEL float power_of(int32_t real, int32_t imag, int32_t exponent) {
  const int32_t spare = 17 - leading_zeros((real ^ (real >> 31)) | (imag ^ (imag >> 31))), shift = spare > 0 ? spare : 0;
  const int32_t a = (real < 0 ? -real : real) >> shift, b = (imag < 0 ? -imag : imag) >> shift;
  return to_float((int32_t)(((uint32_t)(a * a) + (uint32_t)(b * b)) >> 1), 2 * (exponent + shift) + 1);
}

/* The natural logarithm, to within 2e-7 besides the result's own rounding. It works on integers, so it needs no FPU. */
static inline float logarithm(float value) {
  static const int32_t terms[] = {-108813606, 174313286, -185188395, 213659215, -268114103, 357933063, -536874811, 1073741762};
  int32_t bits = bits_of(value), exponent = 0;
  if (bits < 0x800000 || bits >= 0x7f800000) {
    if (!(value > 0 && value < 1)) return value == 0 ? -INFINITY : value > 0 ? value : NAN;
    bits = bits_of(value * 16777216.0f), exponent = -24;
  }
  /* The value is 2^exponent (1 + rest), with 1 + rest between the roots of 1/2 and 2. */
  const int32_t whole = (bits - 0x3f3504f3) >> 23, near_one = bits - whole * 0x800000 - 0x3f800000;
  const int32_t rest = near_one * (near_one < 0 ? 256 : 512);
  int32_t sum = terms[0];
  UNROLLED for (int32_t k = 1; k < 8; ++k) sum = high_word(sum, rest, terms[k]);
  return (float)high_word(sum, rest, 0) * 9.3132257e-10f + (float)(exponent + whole) * 0.69314718f;
}

static inline uint32_t load_word(const void* source) {
  uint32_t word;
  memcpy(&word, source, sizeof word);
  return word;
}

/* The destination may overlap the source from below. */
KERNEL void copy_bytes(void* destination, const void* source, int32_t size) {
  uint8_t* to = destination;
  const uint8_t* from = source;
#if HAS_MVE
  __asm__ volatile("wlstp.8 lr, %2, 2f\n1: vldrb.8 q0, [%1], #16\n vstrb.8 q0, [%0], #16\n letp lr, 1b\n2:"
                   : "+r"(to), "+r"(from) : "r"(size) : "lr", "q0", "memory");
#else
#ifdef __ARM_FEATURE_UNALIGNED
  for (const uint8_t* const end = from + (size & -16); from != end; to += 16, from += 16) {
    const uint32_t a = load_word(from), b = load_word(from + 4), c = load_word(from + 8), d = load_word(from + 12);
    memcpy(to, &a, 4), memcpy(to + 4, &b, 4), memcpy(to + 8, &c, 4), memcpy(to + 12, &d, 4);
  }
  size &= 15;
#elif defined(__GNUC__)
  typedef uint32_t __attribute__((may_alias)) Word;
  if (((uintptr_t)to | (uintptr_t)from) % 4 == 0) {
    for (; size >= 4; size -= 4, to += 4, from += 4) *(Word*)(void*)to = *(const Word*)(const void*)from;
  }
#endif
  while (size-- > 0) *to++ = *from++;
#endif
}

KERNEL void fill_bytes(void* destination, int32_t value, int32_t size) {
#if HAS_MVE
  __asm__ volatile("vdup.8 q0, %1\n wlstp.8 lr, %2, 2f\n1: vstrb.8 q0, [%0], #16\n letp lr, 1b\n2:"
                   : "+&r"(destination) : "r"(value), "r"(size) : "lr", "q0", "memory");
#else
  memset(destination, value, (size_t)size);
#endif
}

/* A line buffer has the rows from `held` to `end`. This moves those from `needed` on to its front. */
static inline int32_t slide(uint8_t* rows, int32_t pitch, int32_t held, int32_t needed, int32_t end) {
  if (needed > held && needed < end) copy_bytes(rows, rows + (needed - held) * pitch, (end - needed) * pitch);
  return needed;
}

/* Widens the windows of some pixels, and interleaves them four values at a time, in the order 0, 2, 1, 3. */
static inline void widen(int16_t* panel, const int8_t* window, int32_t depth, int32_t pixels, int32_t step) {
  for (const int8_t* const end = window + depth; window != end; window += 4) {
    UNROLLED for (int32_t p = 0; p < pixels; ++p, panel += 4) {
#if HAS_DSP
      typedef uint32_t __attribute__((may_alias)) Word;
      const uint32_t word = load_word(window + p * step);
      __asm__("sxtb16 %0, %1" : "=r"(((Word*)(void*)panel)[0]) : "r"(word));
      __asm__("sxtb16 %0, %1, ror #8" : "=r"(((Word*)(void*)panel)[1]) : "r"(word));
#else
      for (int32_t k = 0; k < 4; ++k) panel[k] = window[p * step + k % 2 * 2 + k / 2];
#endif
    }
  }
}

static inline void interleave(int16_t* panel, const int16_t* window, int32_t depth, int32_t pixels, int32_t step) {
  for (const int16_t* const end = window + depth; window != end; window += 4) {
    UNROLLED for (int32_t p = 0; p < pixels; ++p, panel += 4) memcpy(panel, window + p * step, 8);
  }
}

/* The sum of (left - left_zero) * (right - right_zero) over two rows. */
static inline int32_t dot_bytes(const int8_t* left, const int8_t* right, int32_t size, int32_t left_zero, int32_t right_zero) {
#if HAS_MVE
  int32_t sum = 0, left_sum = 0, right_sum = 0;
  __asm__("wlstp.8 lr, %5, 2f\n1: vldrb.8 q0, [%3], #16\n vaddva.s8 %1, q0\n vldrb.8 q1, [%4], #16\n"
          "vmladava.s8 %0, q0, q1\n vaddva.s8 %2, q1\n letp lr, 1b\n2:"
          : "+&Te"(sum), "+&Te"(left_sum), "+&Te"(right_sum), "+&r"(left), "+&r"(right) : "r"(size) : "lr", "q0", "q1", "memory");
  return (int32_t)((uint32_t)sum - (uint32_t)right_zero * (uint32_t)left_sum - (uint32_t)left_zero * (uint32_t)(right_sum - size * right_zero));
#else
  int32_t sum = 0;
#if HAS_DSP
  const uint32_t left_zeros = (uint16_t)-left_zero * 0x10001u, right_zeros = (uint16_t)-right_zero * 0x10001u;
  for (; size >= 4; size -= 4, left += 4, right += 4) {
    uint32_t a, b;
    __asm__("sxtab16 %1, %5, %3\n sxtab16 %2, %6, %4\n smlad %0, %1, %2, %0\n"
            "sxtab16 %1, %5, %3, ror #8\n sxtab16 %2, %6, %4, ror #8\n smlad %0, %1, %2, %0"
            : "+&r"(sum), "=&r"(a), "=&r"(b) : "r"(load_word(left)), "r"(load_word(right)), "r"(left_zeros), "r"(right_zeros));
  }
#endif
  while (size-- > 0) sum += (*left++ - left_zero) * (*right++ - right_zero);
  return sum;
#endif
}

static inline int64_t dot_halfwords(const int16_t* left, const int16_t* right, int32_t size) {
  int64_t sum = 0;
#if HAS_MVE
  for (; size >= 8; size -= 8, left += 8, right += 8) sum = vmlaldavaq_s16(sum, vldrhq_s16(left), vldrhq_s16(right));
#elif HAS_DSP
  for (; size >= 2; size -= 2, left += 2, right += 2) {
    __asm__("smlald %Q0, %R0, %1, %2" : "+r"(sum) : "r"(load_word(left)), "r"(load_word(right)));
  }
#endif
  while (size-- > 0) sum += *left++ * *right++;
  return sum;
}

#if HAS_DSP
static inline uint32_t greater_bytes(uint32_t left, uint32_t right) {
  uint32_t result;
  __asm__("ssub8 %0, %1, %2\n sel %0, %1, %2" : "=&r"(result) : "r"(left), "r"(right) : "cc");
  return result;
}
#endif

#if HAS_DSP
static inline uint32_t greater_halfwords(uint32_t left, uint32_t right) {
  uint32_t result;
  __asm__("ssub16 %0, %1, %2\n sel %0, %1, %2" : "=&r"(result) : "r"(left), "r"(right) : "cc");
  return result;
}
#endif

#if HAS_MVE
static inline int32x4_t clamp_lanes(int32x4_t values, int32_t low, int32_t high) {
  return vminq_s32(vmaxq_s32(values, vdupq_n_s32(low)), vdupq_n_s32(high));
}
#endif

#if HAS_MVE
static inline int32x4_t look_up_lanes(const int8_t* table, int32x4_t codes) {
  return vldrbq_gather_offset_s32(table, vreinterpretq_u32_s32(vaddq_n_s32(codes, 128)));
}
#endif

#if HAS_MVE
static inline int32x4_t interpolate_lanes(const int16_t* table, int32x4_t codes) {
  const uint32x4_t entries = vreinterpretq_u32_s32(vshrq_n_s32(vaddq_n_s32(codes, 32768), 7));
  const int32x4_t low = vldrhq_gather_shifted_offset_s32(table, entries);
  const int32x4_t rise = vsubq_s32(vldrhq_gather_shifted_offset_s32(table + 1, entries), low);
  return vaddq_s32(vshlq_n_s32(low, 7), vmulq_s32(rise, vandq_s32(codes, vdupq_n_s32(127))));
}
#endif
