/* Loads a BPF program called late_filter. Then runs it argv[1] times, or without an argument waits for a signal. */
#include <linux/bpf.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LENGTH 2000

int main(int argc, char **argv)
{
	static struct bpf_insn code[LENGTH];
	char packet[64] = {};
	union bpf_attr load = {}, run = {};

	code[0] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1 };
	for (int n = 1; n < LENGTH - 1; n++)
		code[n] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 77 };
	code[LENGTH - 1].code = BPF_JMP | BPF_EXIT;
	load.prog_type = BPF_PROG_TYPE_SOCKET_FILTER;
	load.insns = (long)code;
	load.insn_cnt = LENGTH;
	load.license = (long)"GPL";
	sprintf(load.prog_name, "late_filter");
	int program = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));

	if (program < 0)
		return perror("bpf"), 1;
	if (argc < 2) {
		puts("loaded");
		fflush(stdout);
		pause();
	}
	run.test.prog_fd = program;
	run.test.data_in = (long)packet;
	run.test.data_size_in = sizeof(packet);
	run.test.repeat = atoi(argv[1]);
	return syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)) != 0;
}
