/* Runs the model on each sample. in.bin holds their number, then their inputs;
 * out.bin gets their outputs, then the stack that they used. */
#include <string.h>

#include "platform.h"

#ifdef SANITIZED
#include <sanitizer/asan_interface.h>
#endif

enum { GUARD_VALUE = 0xA5 };

uint8_t guarded_arena[GUARDED_BYTES] __attribute__((aligned(16)));
static const struct span { uint32_t start, end; } banks[] = BANK_SPANS;
#define EACH_BANK const struct span *bank = banks; bank < banks + sizeof banks / sizeof *banks; bank++

static void fill_with_garbage(uint32_t kept_bytes) {
    uint32_t garbage = 1;
    for (EACH_BANK)
        for (uint32_t i = bank->start + (bank->start == STATE_START ? kept_bytes : 0); i < bank->end; i++) {
            garbage = garbage * 1664525 + 1013904223;
            guarded_arena[i] = garbage >> 24;
        }
}

static void prepare_memory(void) {
    memset(guarded_arena, GUARD_VALUE, sizeof guarded_arena);
    fill_with_garbage(0);
#ifdef SANITIZED
    __asan_poison_memory_region(guarded_arena, GUARD_BYTES);
    for (EACH_BANK) __asan_poison_memory_region(guarded_arena + bank->end, GUARD_BYTES);
#endif
}

__attribute__((no_sanitize_address)) static int guards_are_intact(void) {
    for (EACH_BANK)
        for (int i = 0; i < GUARD_BYTES; i++)
            if (guarded_arena[bank->start - 1 - i] != GUARD_VALUE || guarded_arena[bank->end + i] != GUARD_VALUE) return 0;
    return 1;
}

/* For a build whose layer hooks call it: saves a piece of a layer's output to layers.bin. */
void record_layer(uint32_t layer, const void *data, uint32_t offset, uint32_t bytes) {
    uint32_t header[] = {layer, offset, bytes};
    write_file(LAYERS_FILE, header, sizeof header);
    write_file(LAYERS_FILE, data, bytes);
}

#ifdef INPUT_ROW_BYTES
/* Stands for a camera, which can only give its next rows. */
static struct {
    uint8_t data[LARGEST_INPUT_BYTES];
    int next_row;
} sources[INPUTS];

static void *place_of_input(int index) {
    sources[index].next_row = 0;
    return sources[index].data;
}

int MODEL(read_input)(int index, void *destination, int first_row, int rows) {
    static const uint32_t row_bytes[] = INPUT_ROW_BYTES;
    if (first_row != sources[index].next_row) return 1;
    sources[index].next_row += rows;
    memcpy(destination, sources[index].data + first_row * row_bytes[index], rows * row_bytes[index]);
    return 0;
}
#else
static void *place_of_input(int index) { return MODEL(input)(BANKS, index); }
#endif

int run_samples(void) {
    static const uint32_t input_bytes[] = INPUT_BYTES, output_bytes[] = OUTPUT_BYTES;
    uint32_t samples, stack_bytes = 0;
    read_input(&samples, sizeof samples);
    prepare_memory();
    if (MODEL(init)(BANKS)) return INIT_FAILED;
    while (samples--) {
        if (STATE_BYTES) fill_with_garbage(STATE_BYTES); /* nothing else may be remembered */
        for (int i = 0; i < INPUTS; i++) read_input(place_of_input(i), input_bytes[i]);
        if (run_model(&stack_bytes)) return RUN_FAILED;
        if (!guards_are_intact()) return ARENA_OVERRUN;
        for (int i = 0; i < OUTPUTS; i++) write_file(OUTPUTS_FILE, MODEL(output)(BANKS, i), output_bytes[i]);
    }
    write_file(OUTPUTS_FILE, &stack_bytes, sizeof stack_bytes);
    return SUCCESS;
}
