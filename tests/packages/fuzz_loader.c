/* Changes and cuts the file on stdin at random, most often with its checksum mended, and counts each status.
 * Each file ends where its allocation does, so the sanitizers see any read past it. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvm_cmsis_loader.c"

static uint32_t awkward_word(uint32_t old, uint32_t bytes) {
    const uint32_t words[] = {0, 1, 9, 0xFFFFFFFF, 0x80000000, 0x04000000, bytes, bytes + 1, old + 1, old ^ 1u << rand() % 32};
    return words[rand() % 10];
}

static void check_promises(const tvm_cmsis_model *model, size_t bytes, const tvm_cmsis_limits *limits) {
    const tvm_cmsis_tensor *tensor;
    assert(model->file_bytes <= bytes && model->init < bytes && model->run < bytes && model->self_test < bytes);
    for (int i = 0; (tensor = tvm_cmsis_input_tensor(model, i)); i++) assert(tensor->bytes <= limits->arena_bytes);
    for (int i = 0; (tensor = tvm_cmsis_output_tensor(model, i)); i++) assert(tensor->rank <= TVM_CMSIS_MOST_AXES);
    assert(!tvm_cmsis_input_tensor(model, -1) && !tvm_cmsis_output_tensor(model, -1));
}

int main(void) {
    static uint32_t original[1024], words[1024];
    const size_t size = fread(original, 1, sizeof original, stdin);
    const tvm_cmsis_limits limits = {0, 4096, 4096};
    int counts[TVM_CMSIS_STACK_TOO_SMALL + 1] = {0};
    for (int trial = 0; trial < 30000; trial++) {
        const size_t bytes = rand() % 4 ? size : rand() % size;
        memcpy(words, original, size);
        if (rand() % 2) words[2] = bytes;
        for (int changes = rand() % 3; changes; changes--) {
            uint32_t *word = words + rand() % 48;
            *word = awkward_word(*word, bytes);
        }
        if (rand() % 8 && words[2] >= 16 && words[2] <= size) words[3] = checksum((uint8_t *)words + 16, (uint8_t *)words + words[2]);

        void *block;
        const size_t offset = rand() % 64 ? 0 : 4;
        assert(!posix_memalign(&block, TVM_CMSIS_FILE_ALIGNMENT, offset + bytes));
        const tvm_cmsis_model *model;
        const tvm_cmsis_status status = tvm_cmsis_open(&model, memcpy((char *)block + offset, words, bytes), bytes, &limits);
        assert(!model == (status != TVM_CMSIS_OK));
        if (model) check_promises(model, bytes, &limits);
        counts[status]++;
        free(block);
    }
    for (int status = 0; status <= TVM_CMSIS_STACK_TOO_SMALL; status++) printf("%d ", counts[status]);
}
