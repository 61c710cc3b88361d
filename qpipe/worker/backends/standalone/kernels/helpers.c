static inline int32_t clamp(int32_t value, int32_t low, int32_t high) {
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
  int32_t count = 32;
  for (uint32_t bits = (uint32_t)value; bits; bits >>= 1) --count;
  return count;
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
