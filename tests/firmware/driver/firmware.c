/* A firmware and a stand-in for the driver, which aborts where the real one would wait for ever. */
#include <stdio.h>
#include <stdlib.h>

#include "ethosu_driver.h"
#include "model_api.h"

static struct ethosu_driver npu, *registered;
static int is_clean;

#ifndef RTOS
__attribute__((weak))
#endif
int ethosu_mutex_lock(void* mutex) {
  return mutex != NULL;
}

void set_up_the_npu(void) {
  ethosu_mutex_lock(NULL);
  registered = &npu;
}

struct ethosu_driver* ethosu_reserve_driver(void) {
  if (!registered) abort();
  return registered;
}

void ethosu_release_driver(struct ethosu_driver* driver) { (void)driver; }

void ethosu_get_hw_info(struct ethosu_driver* driver, struct ethosu_hw_info* hardware) {
  hardware->cfg.macs_per_cc = driver ? 7 : 0;
}

static void clean(uintptr_t start, size_t size) {
  const uintptr_t program = (uintptr_t)model_pte;
  is_clean = start % 32 == 0 && start <= program && program + MODEL_PTE_SIZE <= start + size;
}

#ifdef ONE_RANGE
void ethosu_flush_dcache(uint32_t* start, size_t size) { clean((uintptr_t)start, size); }
#else
void ethosu_flush_dcache(const uint64_t* starts, const size_t* sizes, int count) {
  clean(starts[count - 1], sizes[count - 1]);
}
#endif

static int init_at(size_t offset) {
  static __attribute__((aligned(32))) uint8_t arena[MODEL_ARENA_SIZE], method[MODEL_METHOD_ALLOCATOR_SIZE];
  static __attribute__((aligned(32))) uint8_t temp[MODEL_TEMP_USED_SIZE + 32];
  const model_memory_t memory = {arena, sizeof(arena), method, sizeof(method), temp + offset, MODEL_TEMP_USED_SIZE};
  return model_init_with(&memory);
}

int main(void) {
#ifndef RTOS
  printf("too early: %d\n", model_init());
#endif
  set_up_the_npu();
  printf("init: %d\n", model_init());
  printf("clean: %d\n", is_clean);
  printf("half a line: %d\n", init_at(16));
  printf("whole lines: %d\n", init_at(32) || MODEL_TEMP_USED_SIZE % 32);
  return 0;
}
