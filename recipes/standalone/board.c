/* All the start-up code that QEMU's mps2-an386 needs: a stack, the FPU, and the entry point of the C library. */
void _start(void);

static void reset(void) {
#ifdef __ARM_FP
  *(volatile unsigned*)0xe000ed88 |= 0xfu << 20; /* CPACR */
  __asm__ volatile("dsb\n isb");
#endif
  _start();
}

__attribute__((section(".vectors"), used)) const struct {
  unsigned stack;
  void (*reset)(void);
} vectors = {0x20010000, reset};
