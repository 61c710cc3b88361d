/* All the start-up code that QEMU's mps2-an386 needs: a stack, and the entry point of the C library. */
void _start(void);

__attribute__((section(".vectors"), used)) const struct {
  unsigned stack;
  void (*reset)(void);
} vectors = {0x20010000, _start};
