/* Faults in the arena under main, outer, middle and leaf, in a function that qsort calls, in indexed and in red_zone. */
#include <stdlib.h>
#include <sys/mman.h>

#define ARENA ((volatile char *)0x200000000000)
#define NOIPA __attribute__((noipa))
#define NO_TAIL_CALL() asm volatile("")

/* As OpenSSL's bn_mul_mont: CFA = *(rsp + 8 + r9 * 8) + 8. */
void indexed(volatile char *address);
asm(".text; .type indexed, @function; indexed: .cfi_startproc; mov %rsp, %rax; .cfi_def_cfa_register rax;"
    "mov $4, %r9; sub $128, %rsp; mov %rax, 8(%rsp,%r9,8);"
    ".cfi_escape 0x0f, 10, 0x77, 8, 0x79, 0, 0x38, 0x1e, 0x22, 0x06, 0x23, 8;"
    "movb $1, (%rdi); add $128, %rsp; .cfi_def_cfa rsp, 8; ret; .cfi_endproc; .size indexed, . - indexed");

/* As OpenSSL's SHA-512: CFA = *(rsp - 8) + 8, and the frame has that word too. */
void red_zone(volatile char *address);
asm(".text; .type red_zone, @function; red_zone: .cfi_startproc; mov %rsp, %rax; .cfi_def_cfa_register rax;"
    "sub $64, %rsp; and $-64, %rsp; push %rax; push %rsp; push $0; mov %rax, -8(%rsp);"
    ".cfi_escape 0x0f, 5, 0x77, 0x78, 0x06, 0x23, 8;"
    "movb $1, (%rdi); mov %rax, %rsp; .cfi_def_cfa rsp, 8; ret; .cfi_endproc; .size red_zone, . - red_zone");

NOIPA void leaf(void) { ARENA[0] = 1; }
#ifdef NEEDS_CFI /* the instructions alone do not show that the stack height is constant */
NOIPA void middle(void) { asm volatile("and $-8, %rsp"); leaf(); NO_TAIL_CALL(); }
#else
NOIPA void middle(void) { leaf(); NO_TAIL_CALL(); }
#endif
NOIPA void outer(void) { middle(); NO_TAIL_CALL(); }
NOIPA int compare(const void *left, const void *right) { return ARENA[4096] = 1; }

int main(void)
{
	int values[] = { 2, 1, 3 };

	mmap((void *)ARENA, 4 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	outer();
	qsort(values, 3, sizeof(int), compare);
	indexed(ARENA + 2 * 4096);
	red_zone(ARENA + 3 * 4096);
	return 0;
}
