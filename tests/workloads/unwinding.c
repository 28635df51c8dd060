/* Faults once in each of many kinds of stack. Each argument names a function below, which gets a page of its own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define NOIPA __attribute__((noipa))
#define NO_TAIL_CALL() asm volatile("" ::: "memory")

typedef void function(void);

NOIPA void relay(function *next)
{
	volatile char buffer[200];

	buffer[0] = 0;
	next();
	NO_TAIL_CALL();
}

#ifndef LIBRARY
static char *page = (char *)0x200000000000;

NOIPA void touch(void) { *(volatile char *)page = 1; }

NOIPA int compare(const void *a, const void *b) { touch(); return 0; }
NOIPA void sorting(void) { int two[2] = { 0 }; qsort(two, 2, sizeof(int), compare); NO_TAIL_CALL(); }

NOIPA void handler(int number) { touch(); NO_TAIL_CALL(); }

/* The signal interrupts its first instruction, so the unwinder must not treat that pc as a return address. */
__attribute__((naked)) NOIPA void trapped(void) { asm("ud2"); }
NOIPA void last_words(int number) { touch(); pthread_exit(0); }
NOIPA void *trapping(void *unused)
{
	sigaltstack(&(stack_t){ .ss_sp = malloc(1 << 16), .ss_size = 1 << 16 }, 0);
	sigaction(SIGILL, &(struct sigaction){ .sa_handler = last_words, .sa_flags = SA_ONSTACK }, 0);
	trapped();
	NO_TAIL_CALL();
	return 0;
}
NOIPA void other_stack(void) { pthread_t thread; pthread_create(&thread, 0, trapping, 0); pthread_join(thread, 0); }
NOIPA void signalled(void) { signal(SIGUSR1, handler); kill(getpid(), SIGUSR1); NO_TAIL_CALL(); }

/* It saves rbp and uses it for something else, as optimised code does. */
NOIPA void clobber(void) { asm volatile("mov $1, %%rbp; mov $1, %%rbx" ::: "rbp", "rbx"); touch(); NO_TAIL_CALL(); }
NOIPA void variable(int size) { volatile char buffer[size]; buffer[0] = 0; clobber(); NO_TAIL_CALL(); }
NOIPA void sized_late(void) { variable(10000); NO_TAIL_CALL(); }
NOIPA void aligned(int size)
{
	volatile char wide[64] __attribute__((aligned(64))), buffer[size];

	wide[0] = buffer[0] = 0;
	clobber();
	NO_TAIL_CALL();
}
__attribute__((force_align_arg_pointer)) NOIPA void realigned(void) { aligned(100); NO_TAIL_CALL(); }

NOIPA void in_vdso(void) { clock_gettime(CLOCK_MONOTONIC_COARSE, (struct timespec *)page); NO_TAIL_CALL(); }

NOIPA void generated(const char *code, int size)
{
	void (*call)(function *) = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(call, code, size);
	call(clobber);
	NO_TAIL_CALL();
}
/* push %rbp; mov %rsp,%rbp; sub $32,%rsp; call *%rdi; leave; ret */
NOIPA void jit(void) { generated("\x55\x48\x89\xe5\x48\x83\xec\x20\xff\xd7\xc9\xc3", 12); NO_TAIL_CALL(); }
/* sub $8,%rsp; call *%rdi; add $8,%rsp; ret */
NOIPA void trampoline(void) { generated("\x48\x83\xec\x08\xff\xd7\x48\x83\xc4\x08\xc3", 11); NO_TAIL_CALL(); }

NOIPA void resumed(void) { touch(); NO_TAIL_CALL(); }
NOIPA void coroutine(void)
{
	static char stack[1 << 16];
	static ucontext_t outer, inner;

	getcontext(&inner);
	inner.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
	inner.uc_link = &outer;
	makecontext(&inner, resumed, 0);
	swapcontext(&outer, &inner);
}

NOIPA void descend(int depth) { depth ? descend(depth - 1) : touch(); NO_TAIL_CALL(); }
NOIPA void deep(void) { descend(299); NO_TAIL_CALL(); }
NOIPA void too_deep(void) { descend(600); NO_TAIL_CALL(); }

/* No unwind information, frame pointer or constant stack height, under a caller whose frame pointer would skip that caller. */
void bare(void);
asm(".text; .globl bare; .type bare, @function; bare: push %r12; mov %rsp, %r12; and $-16, %rsp; call touch;"
    "mov %r12, %rsp; pop %r12; ret; .size bare, . - bare");
NOIPA void framed(int size) { volatile char buffer[size]; buffer[0] = 0; bare(); NO_TAIL_CALL(); }
NOIPA void undescribed(void) { framed(16); NO_TAIL_CALL(); }

NOIPA void loaded(void)
{
	static void (*in_library)(function *);

	in_library = in_library ?: dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "relay");
	in_library(touch);
	NO_TAIL_CALL();
}

/* Unmaps the PLT's page, which differs from this function's, so that the fault is in a PLT stub. */
__attribute__((aligned(4096))) NOIPA void stubs(void)
{
	long stub;

	asm("lea getppid@PLT(%%rip), %0" : "=r"(stub));
	madvise((void *)(stub & -4096), 4096, MADV_DONTNEED);
	getppid();
	NO_TAIL_CALL();
}

NOIPA void wait_for_input(void) { puts("waiting"); fflush(stdout); getchar(); }

int main(int count, char **names)
{
	mmap(page, 1 << 20, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	for (int index = 1; index < count; index++, page += 4096)
		((function *)dlsym(RTLD_DEFAULT, names[index]))();
	return 0;
}
#endif
