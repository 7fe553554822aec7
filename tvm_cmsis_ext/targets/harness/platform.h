/* What samples.c needs from the machine that it runs on. */
#include <stdint.h>

#include "job.h"

/* Exit statuses; runner.py puts them into words. */
enum { SUCCESS, INIT_FAILED = 10, RUN_FAILED, ARENA_OVERRUN, CPU_FAULT };
typedef enum { OUTPUTS_FILE, LAYERS_FILE, FILES } File;

extern uint8_t guarded_arena[]; /* holds the BANKS */

void read_input(void *data, uint32_t bytes);
void write_file(File file, const void *data, uint32_t bytes);
/* Returns the model's status, and raises `stack_bytes` to the stack that it used, if that is known. */
int run_model(uint32_t *stack_bytes);

int run_samples(void);
