/* Names the word in each WAV file on the command line. A device would fill the input from its microphone. */
#include <stdio.h>
#include <string.h>

#include "keywords_api.h"

static const char* const words[] = {"go", "no", "noise", "yes"};

/* Reads 16-bit samples of one channel. A short sound is followed by silence. */
static int read_sound(const char* path, int16_t* samples, size_t count) {
  struct {
    char name[4];
    uint32_t size;
  } chunk;
  FILE* file = fopen(path, "rb");
  int found = 0;
  if (!file) return 0;
  for (long at = 12; !found && !fseek(file, at, SEEK_SET) && fread(&chunk, sizeof chunk, 1, file);) {
    found = !memcmp(chunk.name, "data", 4);
    at += (long)(sizeof chunk + chunk.size + chunk.size % 2);
  }
  memset(samples, 0, count * sizeof *samples);
  found = found && fread(samples, sizeof *samples, chunk.size / 2 < count ? chunk.size / 2 : count, file);
  fclose(file);
  return found;
}

int main(int count, char** paths) {
  keywords_status_t status = keywords_init();
  if (!status) status = keywords_self_test();
  for (int at = 1; !status && at < count; ++at) {
    if (!read_sound(paths[at], keywords_input_0(), KEYWORDS_INPUT_0_ELEMENTS)) {
      printf("%s is not a WAV file.\n", paths[at]);
      return 1;
    }
    if ((status = keywords_run())) break;
    size_t best = 0;
    for (size_t word = 1; word < KEYWORDS_OUTPUT_0_ELEMENTS; ++word) {
      if (keywords_output_0()[word] > keywords_output_0()[best]) best = word;
    }
    printf("I heard \"%s\".\n", words[best]);
  }
  if (status) puts(keywords_message(status));
  return status != 0;
}
