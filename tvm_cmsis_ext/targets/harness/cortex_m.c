/* The harness on bare metal: start-up code, and files through semihosting. */
#include <string.h>

#include "job.h"
#include "platform.h"

#define CCR (*(volatile uint32_t *)0xE000ED14)
#define CFSR (*(volatile uint32_t *)0xE000ED28)
#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define STACK_PAINT 0xDEADBEEF

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x20 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, APPLICATION_EXIT = 0x20026 };

extern uint32_t data_load[], data_start[], data_end[], bss_start[], bss_end[], stack_bottom[], stack_top[];
static int inputs, files[FILES];

static int semihost(int operation, uint32_t first, const void *second, uint32_t third) {
    uint32_t arguments[] = {first, (uint32_t)second, third};
    register int r0 __asm("r0") = operation;
    register uint32_t *r1 __asm("r1") = arguments;
    __asm volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static int open_file(const char *name, uint32_t length, int mode) {
    return semihost(SYS_OPEN, (uint32_t)name, (void *)mode, length);
}
#define OPEN(name, mode) open_file(name, sizeof name - 1, mode)

static void quit(int status) {
    for (;;) semihost(SYS_EXIT, APPLICATION_EXIT, (void *)status, 0);
}

void read_input(void *data, uint32_t bytes) { semihost(SYS_READ, inputs, data, bytes); }
void write_file(File file, const void *data, uint32_t bytes) { semihost(SYS_WRITE, files[file], data, bytes); }

/* The QEMU plugins watch what runs between these two. Their bodies differ, so they are not merged. */
__attribute__((noinline)) void watch_start(void) { __asm volatile("nop"); }
__attribute__((noinline)) void watch_stop(void) { __asm volatile("nop; nop"); }

int run_model(uint32_t *stack_bytes) {
    volatile uint32_t *sp, *word;
    __asm volatile("mov %0, sp" : "=r"(sp));
    for (word = stack_bottom; word < sp; word++) *word = STACK_PAINT;
    watch_start();
    int status = MODEL(run)(BANKS);
    watch_stop();
    for (word = stack_bottom; word < sp && *word == STACK_PAINT;) word++;
    uint32_t used = (sp - word) * sizeof *word;
    if (used > *stack_bytes) *stack_bytes = used;
    return status;
}

/* `frame` is what the CPU stacked on the fault; its seventh word is the faulting address. */
void report_fault(const uint32_t *frame) {
    uint32_t report[] = {frame[6], CFSR};
    semihost(SYS_WRITE, OPEN("fault.bin", WRITE_BINARY), report, sizeof report);
    quit(CPU_FAULT);
}

__attribute__((naked)) void fault(void) { __asm volatile("mov r0, sp; bl report_fault"); }

static void prepare_core(void) {
#if HAS_FPU || defined(__ARM_FEATURE_MVE)
    CPACR |= 0xF << 20; /* switches the FPU and Helium on */
    __asm volatile("dsb; isb");
#endif
#if defined(__ARM_ARCH_6M__) || defined(__ARM_ARCH_8M_BASE__)
    CCR |= 1 << 3; /* the board has a larger core: trap unaligned accesses, as an M0 or M23 does */
#endif
}

#if CORES > 1
/* The AN521 holds its second core in reset until the first gives it a vector table. */
#define INITSVTOR1 (*(volatile uint32_t *)0x50021114)
#define CPUWAIT (*(volatile uint32_t *)0x50021118)

static uint64_t second_stack[(STACK_BYTES + 1024) / 8];

static void second_core(void) {
    prepare_core();
    for (;;) MODEL(second_core)(BANKS);
}

static void start_second_core(void) {
    static const void *const table[] __attribute__((aligned(128))) = {
        second_stack + sizeof second_stack / 8, second_core, fault, fault, fault, fault, fault, fault};
    uint8_t cores;
    semihost(SYS_READ, OPEN("cores.bin", READ_BINARY), &cores, 1);
    if (cores > 1) INITSVTOR1 = (uint32_t)table, CPUWAIT = 0;
}
#endif

void reset(void) {
    prepare_core();
    memcpy(data_start, data_load, (data_end - data_start) * sizeof *data_start);
    memset(bss_start, 0, (bss_end - bss_start) * sizeof *bss_start);
    inputs = OPEN("in.bin", READ_BINARY);
    files[OUTPUTS_FILE] = OPEN("out.bin", WRITE_BINARY);
    files[LAYERS_FILE] = OPEN("layers.bin", WRITE_BINARY);
#if CORES > 1
    start_second_core();
#endif
    quit(run_samples());
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault, fault};
