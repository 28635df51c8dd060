/* The C functions that main.go calls. They have no frame pointers, and spin_in_c overwrites rbp. */
#include "_cgo_export.h"

__attribute__((noinline)) void spin_in_c(void)
{
	for (volatile long index = 0; index < 1000000; index++)
		__asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");
}

void call_c(void)
{
	spin_in_c();
	__asm__ volatile(""); /* prevents a tail call */
}

void call_back(void)
{
	spinInCallback();
	__asm__ volatile("");
}
