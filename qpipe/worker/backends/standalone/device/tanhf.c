/* The compiler's libraries have every other function that kernels call. */
float expm1f(float);

float tanhf(float x) {
  const float shrunk = expm1f(-2 * __builtin_fabsf(x));
  return __builtin_copysignf(shrunk / (shrunk + 2), x);
}
