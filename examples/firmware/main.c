#include <stdio.h>

#include "digits.h"

static uint8_t arena[DIGITS_ARENA_BYTES] __attribute__((aligned(DIGITS_ARENA_ALIGNMENT)));

static const char picture[] = " ###### "
                              " ###### "
                              "     ## "
                              "  ##### "
                              "  ####  "
                              "   ##   "
                              "  ##    "
                              "  ##    ";

int main(void) {
    if (digits_init(arena)) return 1;

    int8_t *pixels = digits_input_0(arena);
    for (int i = 0; i < DIGITS_INPUT_0_ELEMENTS; i++) {
        const float ink = picture[i] == '#' ? 1.0f : 0.0f;
        pixels[i] = (int8_t)((int)(ink / DIGITS_INPUT_0_SCALE + 0.5f) + DIGITS_INPUT_0_ZERO_POINT);
    }

    if (digits_run(arena)) return 1;

    const int8_t *scores = digits_output_0(arena);
    int best = 0;
    for (int digit = 1; digit < DIGITS_OUTPUT_0_ELEMENTS; digit++)
        if (scores[digit] > scores[best]) best = digit;
    const float probability = DIGITS_OUTPUT_0_SCALE * (scores[best] - DIGITS_OUTPUT_0_ZERO_POINT);
    printf("The digit is %d (%d%%).\n", best, (int)(100 * probability));
    return 0;
}
