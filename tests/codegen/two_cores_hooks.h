/* Hooks that upset the two cores of an MPS2 AN521: each dawdles at random at every step of the handshake and
 * around every share, and a timer on each interrupts it at random, to dawdle some more. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CORE REGISTER(0x5001F000)
#define VTOR REGISTER(0xE000ED08)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)

/* For each core. */
static struct { uint32_t second_shares[2], interrupts[2]; } counts;
static uint32_t seeds[2] = {1, 2};

static uint32_t draw(void) {
    uint32_t *const seed = &seeds[CORE];
    return (*seed = *seed * 1664525 + 1013904223) >> 8;
}

/* Mostly not at all or briefly, and now and then for longer than a share takes. */
static void dawdle(void) {
    const uint32_t longest = draw() % 16 ? 0x7F : 0x3FFF;
    for (volatile uint32_t turns = draw() % 2 * (draw() & longest); turns; turns--) {}
}

static void tick(void) {
    counts.interrupts[CORE]++;
    SYSTICK_RELOAD = 1000 + draw() % 4000;
    dawdle();
}

static void begin_share(int share) {
    static void (*vectors[2][32])(void) __attribute__((aligned(128)));
    if (!(SYSTICK_CONTROL & 1)) {
        for (int i = 2; i < 8; i++) vectors[CORE][i] = ((void (**)(void))VTOR)[i];
        vectors[CORE][15] = tick;
        VTOR = (uint32_t)vectors[CORE], SYSTICK_RELOAD = 1000, SYSTICK_CONTROL = 7;
    }
    counts.second_shares[CORE] += share;
    dawdle();
}

void record_layer(uint32_t layer, const void *data, uint32_t offset, uint32_t bytes);

#define TVM_CMSIS_FENCE() do { dawdle(); __asm__ volatile("dmb sy" ::: "memory"); dawdle(); } while (0)
#define MODEL_SHARE_BEGIN(share) begin_share(share)
#define MODEL_SHARE_END(share) dawdle()
#define MODEL_LAYER_END(layer) if (layer == MODEL_LAYER_COUNT - 1) record_layer(0, &counts, 0, sizeof counts)
