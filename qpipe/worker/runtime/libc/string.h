/* The compiler from pip has no C library. This and math.h declare all that generated programs use of one. */
#include <stddef.h>

void* memcpy(void* destination, const void* source, size_t size);
void* memset(void* destination, int value, size_t size);
