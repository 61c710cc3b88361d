/* What the example uses of Arduino's core, with a `main` that calls `loop` once. */
#include <stdio.h>
#include <stdlib.h>

struct SerialPort {
  void begin(unsigned long) {}
  void print(const char* text) { fputs(text, stdout); }
  void print(long value) { printf("%ld", value); }
  void print(unsigned long value) { printf("%lu", value); }
  void print(double value, int digits) { printf("%.*f", digits, value); }
  void println(const char* text = "") { puts(text); }
};
static SerialPort Serial;

inline unsigned long micros() { return 0; }
inline void delay(unsigned long) { exit(0); }

void setup();
void loop();

int main() {
  setup();
  loop();
}
