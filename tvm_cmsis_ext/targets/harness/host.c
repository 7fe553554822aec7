/* The harness on the machine that compiled it. */
#include <stdio.h>
#include <stdlib.h>

#include "platform.h"

static FILE *inputs, *files[FILES];

void read_input(void *data, uint32_t bytes) {
    if (fread(data, 1, bytes, inputs) != bytes) abort();
}

void write_file(File file, const void *data, uint32_t bytes) {
    if (fwrite(data, 1, bytes, files[file]) != bytes) abort();
}

int run_model(uint32_t *stack_bytes) {
    (void)stack_bytes;
    return MODEL(run)(BANKS);
}

int main(void) {
    inputs = fopen("in.bin", "rb");
    files[OUTPUTS_FILE] = fopen("out.bin", "wb");
    files[LAYERS_FILE] = fopen("layers.bin", "wb");
    return run_samples();
}
