/* Knows no model. Copies model.bin to the address in job.txt, and runs it on the samples of in.bin. */
#include <stdio.h>

#include "tvm_cmsis_loader.h"

static uint8_t arena[16384] __attribute__((aligned(TVM_CMSIS_ARENA_ALIGNMENT)));

static uint32_t no_clock(void) { return 0; }
static void no_print(const char *line) { (void)line; }

static void describe(const tvm_cmsis_tensor *tensor) {
    printf(" %lx:%lu:%ld:%ld", tensor->type, tensor->layout, tensor->zero_point, (long)(tensor->scale * 65536));
    for (uint32_t axis = 0; axis < tensor->rank; axis++) printf(",%lu", tensor->shape[axis]);
}

int main(void) {
    void *slot;
    int samples;
    if (fscanf(fopen("job.txt", "r"), "%p %d", &slot, &samples) != 2) return 1;
    const size_t bytes = fread(slot, 1, 65536, fopen("model.bin", "rb"));

    const tvm_cmsis_model *model;
    const tvm_cmsis_limits limits = {tvm_cmsis_cpu_features(), sizeof arena, 2048};
    printf("%d", tvm_cmsis_open(&model, slot, bytes, &limits));
    if (!model) return 0;

    printf(" %d", tvm_cmsis_self_test(model, arena, no_clock, no_print));
    const tvm_cmsis_tensor *tensor;
    for (int i = 0; (tensor = tvm_cmsis_input_tensor(model, i)); i++) describe(tensor);
    for (int i = 0; (tensor = tvm_cmsis_output_tensor(model, i)); i++) describe(tensor);

    FILE *const in = fopen("in.bin", "rb"), *const out = fopen("out.bin", "wb");
    if (tvm_cmsis_init(model, arena)) return 1;
    while (samples--) {
        for (int i = 0; (tensor = tvm_cmsis_input_tensor(model, i)); i++)
            fread(tvm_cmsis_input(model, arena, i), 1, tensor->bytes, in);
        if (tvm_cmsis_run(model, arena)) return 1;
        for (int i = 0; (tensor = tvm_cmsis_output_tensor(model, i)); i++)
            fwrite(tvm_cmsis_output(model, arena, i), 1, tensor->bytes, out);
    }
    return fclose(out);
}
