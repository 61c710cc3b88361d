/* Uses the C interface as firmware would, and prints each status. It goes through inputs.bin three times: after the
 * self-test, after a reset, and in its own memory. */
#include <stdio.h>
#include <string.h>

#include "model_api.h"

#define ALIGNED __attribute__((aligned(MODEL_TEMP_ALIGNMENT)))
static ALIGNED uint8_t arena[MODEL_ARENA_SIZE + 1], method[MODEL_METHOD_ALLOCATOR_SIZE], temp[MODEL_TEMP_USED_SIZE + 1];
static float values[MODEL_INPUT_0_ELEMENTS + MODEL_OUTPUT_0_ELEMENTS];

static int run_all(FILE* results) {
  FILE* samples = fopen("inputs.bin", "rb");
  int status = 0;
  while (!status && fread(values, sizeof(float), MODEL_INPUT_0_ELEMENTS, samples)) {
    model_set_input_0(values);
    status = model_run();
    model_get_output_0(values);
    fwrite(values, sizeof(float), MODEL_OUTPUT_0_ELEMENTS, results);
  }
  fclose(samples);
  return status;
}

static int init_with(size_t offset, size_t missing) {
  const model_memory_t memory = {
      arena + offset, MODEL_ARENA_SIZE, method, sizeof(method) - missing, temp, MODEL_TEMP_USED_SIZE,
  };
  memset(arena, 0x5a, sizeof(arena));
  return model_init_with(&memory);
}

#define SHOW(call) printf("%s: %d\n", #call, call)

int main(void) {
  FILE* results = fopen("outputs.bin", "wb");
  SHOW(model_run());
  SHOW(model_init());
  SHOW(model_self_test());
  SHOW(run_all(results));
  SHOW(model_reset());
  SHOW(run_all(results));
  SHOW(init_with(0, 0));
  SHOW(run_all(results));
  SHOW(init_with(1, 0));
  SHOW(init_with(0, 1));
  SHOW(model_input_0() == NULL);
  return fclose(results);
}
