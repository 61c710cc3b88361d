/* These stand in for the C library's, which the compiler from pip lacks. Like newlib's, they move words if they can. */
#include <stdint.h>
#include <string.h>

typedef uint32_t __attribute__((may_alias)) Word;

void* memcpy(void* destination, const void* source, size_t size) {
  uint8_t* to = destination;
  const uint8_t* from = source;
  if (((uintptr_t)to | (uintptr_t)from) % 4 == 0) {
    for (; size >= 4; size -= 4, to += 4, from += 4) *(Word*)to = *(const Word*)from;
  }
  while (size--) *to++ = *from++;
  return destination;
}

void* memset(void* destination, int value, size_t size) {
  uint8_t* to = destination;
  if ((uintptr_t)to % 4 == 0) {
    for (; size >= 4; size -= 4, to += 4) *(Word*)to = (uint8_t)value * 0x01010101u;
  }
  while (size--) *to++ = (uint8_t)value;
  return destination;
}
