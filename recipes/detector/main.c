/* Lists the shapes in each PPM file on the command line. A device would fill the input from its camera. */
#include <stdio.h>

#include "detector_api.h"

static const char* const shapes[] = {"disc", "square"};

static int read_picture(const char* path, uint8_t* bytes, size_t count) {
  FILE* file = fopen(path, "rb");
  int width, height;
  if (!file) return 0;
  const int has_header = fscanf(file, "P6 %d %d 255%*c", &width, &height) == 2 && width == 48 && height == 48;
  const int is_whole = has_header && fread(bytes, 1, count, file) == count;
  fclose(file);
  return is_whole;
}

int main(int count, char** paths) {
  detector_status_t status = detector_init();
  if (!status) status = detector_self_test();
  for (int at = 1; !status && at < count; ++at) {
    if (!read_picture(paths[at], detector_input_0(), DETECTOR_INPUT_0_ELEMENTS)) {
      printf("%s is not a PPM file of 48 by 48 pixels.\n", paths[at]);
      return 1;
    }
    if ((status = detector_run())) break;
    for (int32_t row = 0; row < *detector_output_3(); ++row) {
      const float* box = detector_output_0() + 4 * row;
      printf("A %s is at %.0f, %.0f to %.0f, %.0f, with the score %.1f.\n", shapes[detector_output_2()[row]],
             box[0], box[1], box[2], box[3], detector_output_1()[row]);
    }
  }
  if (status) puts(detector_message(status));
  return status != 0;
}
