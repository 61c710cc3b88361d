/* What the C interface uses of Arm's driver for the Ethos-U, which is in no package. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ethosu_driver {
  uint64_t fast_memory;
  size_t fast_memory_size;
};
struct ethosu_hw_info {
  struct {
    uint32_t macs_per_cc;
  } cfg;
};

void set_up_the_npu(void);
struct ethosu_driver* ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver* driver);
void ethosu_get_hw_info(struct ethosu_driver* driver, struct ethosu_hw_info* hardware);
int ethosu_mutex_lock(void* mutex);
#ifdef ONE_RANGE
void ethosu_flush_dcache(uint32_t* start, size_t size);
#else
void ethosu_flush_dcache(const uint64_t* starts, const size_t* sizes, int count);
#endif

#ifdef __cplusplus
}
#endif
