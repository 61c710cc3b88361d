#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

float ceilf(float), cosf(float), erff(float), expf(float), floorf(float), powf(float, float), sinf(float);
float sqrtf(float), tanhf(float);
