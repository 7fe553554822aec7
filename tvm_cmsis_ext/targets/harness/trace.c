/* QEMU plugin: counts, for each layer, how often each block of instructions follows each other, and the
 * cycles lost to memory. settings.h, from profile.py, describes the part and says where each layer begins. */
#include <stdio.h>
#include <stdlib.h>

#include "memory.h"
#include "qemu_plugin.h"
#include "settings.h"
#include "shares.h"

typedef struct Edge Edge;
typedef struct {
    uint32_t address, length, last_byte;
    int layer; /* that begins in this block, or -1 */
    int share; /* that begins in it, or BETWEEN_SHARES if one ends, or -1 */
    Edge *arrivals;
} Node;
struct Edge {
    const Node *from;
    int layer;
    uint64_t count;
    Edge *next;
};
typedef struct Listed {
    Node node;
    struct Listed *next;
} Listed;

static const struct { uint32_t address; int number; } marks[] = MARKS, share_marks[] = SHARE_MARKS;
enum { BETWEEN_SHARES = 2, HANDOVER = 24 }; /* the instructions in which the second core takes and returns a share */
static Listed *nodes;
static int layer = BETWEEN_LAYERS;
static bool watching;
static uint64_t blocks_run;

static const Shape code = CODE_CACHE, constants = CONSTANT_CACHE;
static Cache caches[2], *const code_cache = caches, *const constant_cache = caches + !SHARES_CACHE;
static struct { double code, constants, unaligned, ram; } stalls[BETWEEN_LAYERS + 1];
static struct { uint64_t on_second_core, waiting; } instructions[BETWEEN_LAYERS + 1];

static inline void pay_for(Read read) {
    if (read.is_code) stalls[layer].code += read_flash(code_cache, code, read.first, read.first + read.more);
    else stalls[layer].constants += read_flash(constant_cache, constants, read.first, read.first + read.more);
}

static void change_share(int share) {
    if (share == 0) call.time[0] = call.count = call.next = 0, call.time[1] = HANDOVER;
    if (call.share == 1) {
        catch_up(UINT32_MAX);
        instructions[layer].on_second_core += call.time[1] - HANDOVER;
        if (call.time[1] > call.time[0]) instructions[layer].waiting += call.time[1] - call.time[0];
    }
    call.share = share == BETWEEN_SHARES ? -1 : share;
}

/* Moves the edge to the front, so that a routine which many layers share is still quick to count. */
static Edge *edge(const Node *from, Node *to) {
    Edge **link = &to->arrivals;
    while (*link && ((*link)->from != from || (*link)->layer != layer)) link = &(*link)->next;
    Edge *found = *link;
    if (found) {
        *link = found->next;
    } else {
        found = malloc(sizeof *found);
        *found = (Edge){from, layer, 0, NULL};
    }
    found->next = to->arrivals;
    return to->arrivals = found;
}

static void executed(unsigned cpu, void *data) {
    static const Node *previous;
    Node *node = data;
    if (node->address == WATCH_STOP) watching = false;
    if (node->layer >= 0) layer = node->layer;
    if (watching) {
        edge(previous, node)->count++;
        if (node->share >= 0) change_share(node->share);
        reach_flash(node->address, node->last_byte, 1);
        if (call.share >= 0) call.time[call.share] += node->length;
    }
    if (node->address == WATCH_START) watching = true;
    previous = node;
    blocks_run++;
}

/* Cached RAM shares the cache of constants. A store that misses fills its line too, and writing back is free. */
static const struct { uint32_t start, bytes; double fill_cycles, wait_cycles; } slow_banks[] = SLOW_BANKS;

static inline void reach_ram(uint32_t address, uint32_t size, bool starts_word) {
    for (size_t i = 1; i < sizeof slow_banks / sizeof *slow_banks; i++) {
        if (address - slow_banks[i].start >= slow_banks[i].bytes) continue;
        Shape cached = constants;
        cached.fill_cycles = slow_banks[i].fill_cycles * cached.fill_bytes / cached.line_bytes;
        stalls[layer].ram += read_flash(constant_cache, cached, address, address + size - 1);
        stalls[layer].ram += starts_word * slow_banks[i].wait_cycles * ((size + 3) / 4);
    }
}

/* An unaligned access is split into aligned ones: a word at an odd address into three, and others into two.
 * QEMU makes a vector access one element at a time, so a run of narrow ones is judged by its first address. */
static void accessed(unsigned cpu, uint32_t access, uint64_t address, void *instruction) {
    static struct { uint64_t block; void *instruction; uint32_t start, end; } run;
    if (!watching) return;
    uint32_t size = 1u << qemu_plugin_mem_size_shift(access);
    if (size < 4) {
        if (run.block != blocks_run || run.instruction != instruction || run.end != address)
            run.block = blocks_run, run.instruction = instruction, run.start = address;
        run.end = address + size;
        if (run.end - run.start == 8 && run.start % 4) stalls[layer].unaligned++;
    }
    if (size <= 4 && address & (size - 1)) stalls[layer].unaligned += size == 4 && address % 2 ? 2 : 1;
    if (address - FLASH_ORIGIN < FLASH_BYTES) reach_flash(address, address + size - 1, 0);
    else reach_ram(address, size, size >= 4 || address == run.start || address % 4 == 0);
}

static void translated(Block *block) {
    uint32_t length = qemu_plugin_tb_n_insns(block);
    uint32_t first = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(block, 0));
    const Instruction *final = qemu_plugin_tb_get_insn(block, length - 1);
    uint32_t last = qemu_plugin_insn_vaddr(final);
    Listed *listed = malloc(sizeof *listed);
    *listed = (Listed){{first, length, last + qemu_plugin_insn_size(final) - 1, -1, -1, NULL}, nodes};
    nodes = listed;
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++)
        if (first <= marks[i].address && marks[i].address <= last) listed->node.layer = marks[i].number;
    for (size_t i = 0; i < sizeof share_marks / sizeof *share_marks; i++)
        if (first <= share_marks[i].address && share_marks[i].address <= last) listed->node.share = share_marks[i].number;
    qemu_plugin_register_vcpu_tb_exec_cb(block, executed, NO_REGISTERS, &listed->node);
    for (size_t i = 0; i < length; i++) {
        Instruction *instruction = qemu_plugin_tb_get_insn(block, i);
        qemu_plugin_register_vcpu_mem_cb(instruction, accessed, NO_REGISTERS, READS_AND_WRITES, (void *)i);
    }
}

static void finished(void) {
    FILE *file = fopen("edges.txt", "w");
    for (const Listed *to = nodes; to; to = to->next)
        for (const Edge *edge = to->node.arrivals; edge; edge = edge->next)
            fprintf(file, "%d %u %u %u %u %llu\n", edge->layer, edge->from->address, edge->from->length,
                    to->node.address, to->node.length, (unsigned long long)edge->count);
    fclose(file);
    file = fopen("stalls.txt", "w");
    for (int i = 0; i <= BETWEEN_LAYERS; i++)
        fprintf(file, "%.0f %.0f %.0f %.0f\n", stalls[i].code, stalls[i].constants, stalls[i].unaligned, stalls[i].ram);
    fclose(file);
    file = fopen("shares.txt", "w");
    for (int i = 0; i <= BETWEEN_LAYERS; i++)
        fprintf(file, "%.0f %.0f\n", (double)instructions[i].on_second_core, (double)instructions[i].waiting);
    fclose(file);
}
