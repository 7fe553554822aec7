/* QEMU plugin: reports the model's first access outside the arena, its constants and the live stack.
 *
 * Older QEMUs show no registers to a plugin, so it follows sp itself: a push or a pop shows where sp is
 * by the addresses that it touches, and settings.h, from accesses.py, lists what else moves it. */
#include <stdio.h>

#include "qemu_plugin.h"

typedef enum { PUSH, POP, ADD, UNKNOWN } Effect;
typedef struct { uint32_t address; Effect effect; int32_t bytes; } Move;
typedef struct { uint32_t start, end; } Range;

#include "settings.h"

static Move moves[] = STACK_MOVES;
static const Range readable[] = READABLE, arena = ARENA, stack = STACK;
static uint32_t sp;
static bool watching, reported;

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
    if (!watching || reported || holds(arena, address, bytes)) return;
    if (holds(stack, address, bytes) ? address >= sp : !writes && is_readable(address, bytes)) return;
    FILE *file = fopen("stray.txt", "w");
    fprintf(file, "%u %u %u %d\n", (uint32_t)(uintptr_t)instruction, (uint32_t)address, bytes, writes);
    fclose(file);
    reported = true;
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

static Move *move_at(uint32_t address) {
    for (size_t i = 0; i < sizeof moves / sizeof *moves; i++)
        if (moves[i].address == address) return &moves[i];
    return NULL;
}

static void translated(uint64_t id, Block *block) {
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(block); i++) {
        Instruction *instruction = qemu_plugin_tb_get_insn(block, i);
        uintptr_t address = qemu_plugin_insn_vaddr(instruction);
        Move *move = move_at(address);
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

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    return 0;
}
