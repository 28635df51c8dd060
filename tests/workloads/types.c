/* Accesses whose types follow from the source. main() chases pointers through heap nodes. Usage: types [STEPS] */
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))
#ifndef FRAME_CLOBBER /* defined as empty when rbp is the frame pointer */
#define FRAME_CLOBBER "rbp",
#endif
enum { COUNT = 1 << 18 };

struct node { long key; char unused[112]; struct node *next; };
struct payload { long tag; long weight; };
typedef struct { long id; struct payload *payload; } entry_t;
struct table { long size; entry_t **entries; long *counts; };
struct cell { long first, second, third; };
struct packet { int length; short words[]; };
struct link { struct link *next; };
struct item { long value; struct link link; };

struct cell cells[COUNT];
struct table *current;
volatile long sink;
__thread long thread_count;
__thread struct cell thread_cells[64];

NOINLINE long chase(struct node *node, long steps) {
    while (steps--) node = node->next;
    return (long)node;
}

NOINLINE long read_key(struct node *node) { return node->key; }

/* No variable holds the pointers that are loaded here. */
NOINLINE long follow_members(struct table *table, long index) { return table->entries[index]->payload->weight; }
NOINLINE long follow_global(long index) { return current->counts[index]; }
NOINLINE long index_global(long index) { return cells[index].second; }
NOINLINE long index_thread_local(long index) { return thread_cells[index].third; }
NOINLINE long index_pointer(struct cell *array, long index) { return array[index].third; }
NOINLINE long index_flexible(struct packet *packet, long index) { return packet->words[index]; }

NOINLINE void fill_cell(struct cell *cell) { cell->first = cell->second = cell->third = sink; }
NOINLINE long read_stack(void) {
    struct cell local;
    fill_cell(&local);
    return local.second;
}

/* The asm statement leaves no register in which the loaded pointer could stay. */
NOINLINE long reload_spill(entry_t *entry) {
    long address = (long)entry->payload;
    entry->payload = 0;
    __asm__ volatile("" ::: "rax", "rbx", "rcx", "rdx", "rsi", "rdi", FRAME_CLOBBER "r8", "r9", "r10", "r11", "r12",
                     "r13", "r14", "r15", "memory");
    return ((struct payload *)address)->tag;
}

NOINLINE long use_switch(entry_t *entry, int selector) {
    long address = (long)entry->payload;
    switch (selector) {
    case 0: sink = 3; break;
    case 1: sink += 5; break;
    case 2: sink ^= 7; break;
    case 3: sink *= 11; break;
    case 4: return ((struct payload *)address)->weight;
    case 5: sink -= 13; break;
    }
    return 0;
}

/* In the following functions, any member of the declared types would be wrong. */
NOINLINE long cast_void(void *pointer) { return ((struct cell *)pointer)->second; }
NOINLINE long cast_array(struct payload *array, long index) { return (long)((struct node *)array)[index].next; }
NOINLINE long cast_container(struct link *link) { return ((long *)link)[-1]; }
NOINLINE long merge_types(struct table *table, struct node *node, int selector) {
    long address = (long)table->entries[0], other = (long)node->next;
    __asm__("test %2, %2; cmovne %1, %0" : "+r"(address) : "r"(other), "r"(selector) : "cc");
    return ((long *)address)[1];
}

int main(int argc, char **argv) {
    struct node *nodes = malloc(COUNT * sizeof *nodes);
    for (long index = 0; index < COUNT; index++) nodes[index].next = &nodes[(index * 100005 + 1) % COUNT];
    sink = chase(nodes, argc > 1 ? atol(argv[1]) : 3000000);
}
