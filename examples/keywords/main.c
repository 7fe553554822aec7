/* Listens for keywords. A file of 16-bit PCM at 16 kHz, read through semihosting, stands in for the microphone. */
#include <stdio.h>

#include "keywords.h"

enum { RATE = 16000, HOP = KEYWORDS_INPUT_0_ELEMENTS, HOPS_TO_BE_SURE = 10 };

static uint8_t arena[KEYWORDS_ARENA_BYTES] __attribute__((aligned(KEYWORDS_ARENA_ALIGNMENT)));
static const char *const words[KEYWORDS_OUTPUT_0_ELEMENTS] = {NULL, "go", "no", "stop", "yes"};

/* The class that is likelier than all others together, or 0 for no keyword. */
static int heard(const int8_t *scores) {
    for (int word = 1; word < KEYWORDS_OUTPUT_0_ELEMENTS; word++)
        if (KEYWORDS_OUTPUT_0_SCALE * (scores[word] - KEYWORDS_OUTPUT_0_ZERO_POINT) > 0.5f) return word;
    return 0;
}

int main(void) {
    FILE *const microphone = fopen(SOUND_FILE, "rb");
    if (!microphone || keywords_init(arena)) return 1;

    int16_t pcm[HOP];
    for (int hop = 1, last = 0, run = 0; fread(pcm, sizeof pcm, 1, microphone); hop++) {
        float *const samples = keywords_input_0(arena);
        for (int i = 0; i < HOP; i++) samples[i] = pcm[i] / 32768.0f;
        if (keywords_run(arena)) return 1;

        const int word = heard(keywords_output_0(arena));
        run = word == last ? run + 1 : 1;
        last = word;
        if (word && run == HOPS_TO_BE_SURE) printf("%5d ms: %s\n", hop * HOP / (RATE / 1000), words[word]);
    }
    return 0;
}
