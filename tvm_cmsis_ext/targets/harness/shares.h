/* Two cores, for trace.c. One core runs both shares of each call, and they are laid side by side here.
 *
 * Both cores run from flash through one cache, so a miss stops them both and they keep in step. Their reads
 * therefore reach the cache in the order of the instructions that each has run since the shares began. */
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    uint32_t time, first; /* in instructions; the first byte */
    uint16_t more, is_code; /* the bytes that follow it */
} Read;

static struct {
    int share; /* that is running, or -1 */
    uint32_t time[2];
    Read *reads; /* of the first share, put off until the second has come as far */
    size_t count, room, next;
} call = {-1};

static inline void pay_for(Read read);

static void catch_up(uint32_t time) {
    while (call.next < call.count && call.reads[call.next].time <= time) pay_for(call.reads[call.next++]);
}

static inline void reach_flash(uint32_t first, uint32_t last, int is_code) {
    Read read = {call.time[0], first, last - first, is_code};
    if (call.share == 0) {
        if (call.count == call.room) call.reads = realloc(call.reads, (call.room += call.room + 1024) * sizeof read);
        call.reads[call.count++] = read;
        return;
    }
    if (call.share == 1) catch_up(call.time[1]);
    pay_for(read);
}
