/* Runs the kept inputs, in any build. Each argument is a file. */
#include "tests/fuzz/fuzz_readers.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  static uint8_t data[1 << 16];
  for (int i = 1; i < argc; i++) {
    FILE *file = fopen(argv[i], "rb");
    if (!file) return EXIT_FAILURE;
    puts(argv[i]);
    LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof data, file));
    fclose(file);
  }
  fuzz_end();
  return argc > 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
