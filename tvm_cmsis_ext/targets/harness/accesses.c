/* QEMU plugin: reports the model's first access outside the arena, its constants and the live stack,
 * or without the alignment that silicon demands and QEMU does not.
 *
 * Older QEMUs show no registers to a plugin, so it follows sp itself: a push or a pop shows where sp is
 * by the addresses that it touches, and settings.h, from accesses.py, lists what else moves it. */
#include <stdio.h>
#include <stdlib.h>

#include "qemu_plugin.h"

typedef enum { PUSH, POP, ADD, UNKNOWN } Effect;
typedef struct { uint32_t address; Effect effect; int32_t bytes; } Move;
typedef struct { uint32_t start, end; } Range;
typedef struct { uint32_t address, bytes; } Alignment; /* that the instruction at an address needs */

#include "settings.h"

static Move moves[] = STACK_MOVES;
static const Range readable[] = READABLE, banks[] = BANKS, stack = STACK;
static Alignment alignments[] = ALIGNMENTS;
static uint32_t sp;
static bool watching;
static struct { uint32_t instruction, address, bytes, writes, alignment; } stray;

static void report(uint32_t instruction, uint32_t access, uint32_t address, uint32_t alignment) {
    if (!watching || stray.instruction) return;
    stray.instruction = instruction;
    stray.address = address;
    stray.bytes = 1u << qemu_plugin_mem_size_shift(access);
    stray.writes = qemu_plugin_mem_is_store(access);
    stray.alignment = alignment;
}

static bool holds(Range range, uint32_t start, uint32_t bytes) {
    return range.start <= start && (uint64_t)start + bytes <= range.end;
}

static bool is_readable(uint32_t start, uint32_t bytes) {
    static size_t last;
    const size_t count = sizeof readable / sizeof *readable;
    for (size_t tried = 0; tried < count; tried++, last = (last + 1) % count)
        if (holds(readable[last], start, bytes)) return true;
    return false;
}

static void accessed(unsigned cpu, uint32_t access, uint64_t address, void *instruction) {
    uint32_t bytes = 1u << qemu_plugin_mem_size_shift(access);
    bool writes = qemu_plugin_mem_is_store(access);
    if (!watching) return;
    for (size_t i = 0; i < sizeof banks / sizeof *banks; i++)
        if (holds(banks[i], address, bytes)) return;
    if (holds(stack, address, bytes) ? address >= sp : !writes && is_readable(address, bytes)) return;
    report((uintptr_t)instruction, access, address, 0);
}

static void check_alignment(unsigned cpu, uint32_t access, uint64_t address, void *data) {
    const Alignment *needed = data;
    if (address % needed->bytes) report(needed->address, access, address, needed->bytes);
}

static void pushed(unsigned cpu, uint32_t access, uint64_t address, void *data) {
    if (address < sp || !sp) sp = address;
}

static void popped(unsigned cpu, uint32_t access, uint64_t address, void *data) {
    sp = address + (1u << qemu_plugin_mem_size_shift(access));
}

static void moved(unsigned cpu, void *data) {
    const Move *move = data;
    sp = move->effect == ADD ? sp + move->bytes : stack.start; /* lenient, until the next pop */
}

static void set_watching(unsigned cpu, void *on) { watching = on; }

/* Each table is in order of address, with which its rows begin. */
static int by_address(const void *a, const void *b) {
    return (*(const uint32_t *)a > *(const uint32_t *)b) - (*(const uint32_t *)a < *(const uint32_t *)b);
}
#define ROW_AT(address, table) bsearch(&(uint32_t){address}, table, sizeof table / sizeof *table, sizeof *table, by_address)

static void translated(Block *block) {
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(block); i++) {
        Instruction *instruction = qemu_plugin_tb_get_insn(block, i);
        uintptr_t address = qemu_plugin_insn_vaddr(instruction);
        Move *move = ROW_AT(address, moves);
        Alignment *alignment = ROW_AT(address, alignments);
        if (alignment)
            qemu_plugin_register_vcpu_mem_cb(instruction, check_alignment, NO_REGISTERS, READS_AND_WRITES, alignment);
        if (address == WATCH_START || address == WATCH_STOP)
            qemu_plugin_register_vcpu_insn_exec_cb(
                instruction, set_watching, NO_REGISTERS, (void *)(uintptr_t)(address == WATCH_START));
        else if (move && move->effect >= ADD)
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, moved, NO_REGISTERS, move);
        else
            qemu_plugin_register_vcpu_mem_cb(instruction, !move ? accessed : move->effect == PUSH ? pushed : popped,
                                             NO_REGISTERS, READS_AND_WRITES, (void *)address);
    }
}

static void finished(void) {
    if (!stray.instruction) return;
    FILE *file = fopen("stray.txt", "w");
    fprintf(file, "%u %u %u %u %u\n", stray.instruction, stray.address, stray.bytes, stray.writes, stray.alignment);
    fclose(file);
}
