/* Unicorn calls these too often for Python. */
#include <stdint.h>
#include <string.h>

enum { STRAY_READ = 1, STRAY_WRITE, ENDLESS };

struct watch {
  int (*stop)(void* engine);
  int64_t* changes; /* for each halfword of the code, how much more often it ran than the one before */
  int64_t bytes_left;
  uint32_t code, code_size, fault, address;
};

/* Unicorn guards only whole pages, so the last part of a region is a device that knows where it ends. */
struct tail {
  struct watch* watch;
  uint8_t* bytes;
  uint32_t address, size, is_writable;
};

static void fail(void* engine, struct watch* watch, uint32_t fault, uint64_t address) {
  if (!watch->fault) watch->fault = fault, watch->address = (uint32_t)address;
  watch->stop(engine);
}

void on_block(void* engine, uint64_t address, uint32_t size, struct watch* watch) {
  const uint64_t offset = address - watch->code;
  if (offset > watch->code_size || offset + size > watch->code_size) return;
  ++watch->changes[offset / 2];
  --watch->changes[(offset + size) / 2];
  if ((watch->bytes_left -= size) < 0) fail(engine, watch, ENDLESS, address);
}

uint64_t on_read(void* engine, uint64_t offset, unsigned size, struct tail* tail) {
  uint64_t value = 0;
  if (offset + size > tail->size) fail(engine, tail->watch, STRAY_READ, tail->address + offset);
  else memcpy(&value, tail->bytes + offset, size);
  return value;
}

void on_write(void* engine, uint64_t offset, unsigned size, uint64_t value, struct tail* tail) {
  if (offset + size > tail->size || !tail->is_writable) fail(engine, tail->watch, STRAY_WRITE, tail->address + offset);
  else memcpy(tail->bytes + offset, &value, size);
}
