/* What a standalone program uses of Arm's driver. */
#include <stddef.h>
#include <stdint.h>

struct ethosu_driver {
  uint64_t fast_memory;
  size_t fast_memory_size;
  uint32_t log2_macs;
};

struct ethosu_hw_info {
  struct {
    uint32_t macs_per_cc;
  } cfg;
};

int ethosu_mutex_lock(void* mutex);
struct ethosu_driver* ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver* driver);
void ethosu_get_hw_info(struct ethosu_driver* driver, struct ethosu_hw_info* hardware);
int ethosu_invoke_v3(struct ethosu_driver* driver, const void* payload, int size, uint64_t* addresses, const size_t* sizes,
    int count, void* user_argument);
