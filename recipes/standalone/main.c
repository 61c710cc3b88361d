#include <stdio.h>

#include "digits_api.h"

/* A 4, in 8 rows of 8 pixels. */
static const char picture[] =
    "   ##   "
    "  ##    "
    "  #  #  "
    " ##  #  "
    " ###### "
    "    ##  "
    "    #   "
    "   ##   ";

int main(void) {
  digits_status_t status = digits_init();
  if (!status) status = digits_self_test();
  for (size_t at = 0; !status && at < DIGITS_INPUT_0_ELEMENTS; ++at) {
    digits_input_0()[at] = digits_quantize_input_0(picture[at] == '#' ? 1.0f : 0.0f);
  }
  if (!status) status = digits_run();
  if (status) {
    puts(digits_message(status));
    return 1;
  }

  int best = 0;
  for (int digit = 1; digit < 10; ++digit) {
    if (digits_output_0()[digit] > digits_output_0()[best]) best = digit;
  }
  printf("It is a %d.\n", best);
  return 0;
}
