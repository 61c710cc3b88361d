/* The two functions that the validation firmware needs, for the first UART of QEMU's mps2-an386. */
#include "qpipe_validation.h"

typedef struct {
  uint32_t data, state, control, interrupts, divider;
} Uart;

#define UART ((volatile Uart*)0x40004000)
enum { TX_FULL = 1, RX_FULL = 2, TX_AND_RX_ON = 3 };

uint8_t qpipe_read_byte(void) {
  if (!UART->control) {
    UART->divider = 25000000 / 115200;
    UART->control = TX_AND_RX_ON;
  }
  while (!(UART->state & RX_FULL)) continue;
  return (uint8_t)UART->data;
}

void qpipe_write_byte(uint8_t byte) {
  while (UART->state & TX_FULL) continue;
  UART->data = byte;
}
