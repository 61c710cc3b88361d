/* Stands in for Arm's driver while qpipe runs a program. It has any NPU that is asked for, and driver.py is that NPU. */
#include "ethosu_driver.h"

#ifdef __thumb__
/* These sections do not count as the program's flash. */
#define CODE __attribute__((section(".harness.code")))
#define DATA __attribute__((section(".harness.data")))

CODE static void ask(volatile uint64_t* request) {
  register volatile uint64_t* argument __asm__("r0") = request;
  __asm__ volatile("svc 0" : "+r"(argument) : : "memory");
}
#else
#define CODE
#define DATA

void (*qpipe_request)(volatile uint64_t* request);
#define ask qpipe_request
#endif

/* The interpreter has fast scratch of its own, so this address is never used. */
#define NPU(log2_macs) [log2_macs] = {0x100, 1 << 30, log2_macs}
DATA static const struct ethosu_driver drivers[] = {NPU(5), NPU(6), NPU(7), NPU(8), NPU(9), NPU(10), NPU(11)};

CODE int ethosu_mutex_lock(void* mutex) { return mutex != NULL; }

CODE struct ethosu_driver* ethosu_reserve_driver(void) { return NULL; }

CODE struct ethosu_driver* ethosu_reserve_driver_ex(uint32_t product, uint32_t log2_macs) {
  return product <= 2 && log2_macs >= 5 && log2_macs <= 11 ? (struct ethosu_driver*)&drivers[log2_macs] : NULL;
}

CODE void ethosu_release_driver(struct ethosu_driver* driver) { (void)driver; }

CODE void ethosu_get_hw_info(struct ethosu_driver* driver, struct ethosu_hw_info* hardware) {
  hardware->cfg.macs_per_cc = driver->log2_macs;
}

CODE int ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int size, uint64_t* addresses,
    const size_t* sizes, int count, void* user_argument) {
  (void)user_argument;
  if (count != 3) return -1;
  volatile uint64_t request[] = {
      driver->log2_macs, (uintptr_t)payload, (uint32_t)size, addresses[0], sizes[0], addresses[1], sizes[1], sizes[2],
  };
  ask(request);
  return 0;
}
