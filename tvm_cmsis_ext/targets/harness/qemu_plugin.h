/* The few calls of QEMU's plugin API that are used here: distributions do not all ship its header. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct qemu_plugin_tb Block;
typedef struct qemu_plugin_insn Instruction;
enum { NO_REGISTERS = 0, READS_AND_WRITES = 3 };

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t id, Block *));
void qemu_plugin_register_vcpu_tb_exec_cb(Block *, void (*)(unsigned cpu, void *), int registers, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(Instruction *, void (*)(unsigned cpu, void *), int registers, void *);
void qemu_plugin_register_vcpu_mem_cb(
    Instruction *, void (*)(unsigned cpu, uint32_t access, uint64_t address, void *), int registers, int kinds, void *);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t id, void *), void *);
size_t qemu_plugin_tb_n_insns(const Block *);
Instruction *qemu_plugin_tb_get_insn(const Block *, size_t index);
uint64_t qemu_plugin_insn_vaddr(const Instruction *);
unsigned qemu_plugin_mem_size_shift(uint32_t access);
bool qemu_plugin_mem_is_store(uint32_t access);

int qemu_plugin_version = API_VERSION;
