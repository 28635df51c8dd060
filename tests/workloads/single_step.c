/* usage: single_step OUTPUT COUNT COMMAND... Single-steps COMMAND from exec, or with WAITS_FOR_SIGSTOP from that signal,
 * writes struct user_regs_struct before each of COUNT instructions to OUTPUT, and prints the command's mappings. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	FILE *output = fopen(argv[1], "wb");
	struct user_regs_struct registers;
	char path[64], line[4096];
	int status;
	pid_t child = fork();

	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		dup2(2, 1);
		execvp(argv[3], argv + 3);
		_exit(127);
	}
	waitpid(child, &status, 0);
	ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACEEXIT | PTRACE_O_EXITKILL);
	if (getenv("WAITS_FOR_SIGSTOP")) {
		ptrace(PTRACE_CONT, child, 0, 0);
		waitpid(child, &status, 0);
	}
	for (long step = atol(argv[2]); step && WIFSTOPPED(status) && !(status >> 16); step--) {
		ptrace(PTRACE_GETREGS, child, 0, &registers);
		fwrite(&registers, sizeof(registers), 1, output);
		ptrace(PTRACE_SINGLESTEP, child, 0, 0);
		waitpid(child, &status, 0);
	}
	snprintf(path, sizeof(path), "/proc/%d/maps", child);
	for (FILE *maps = fopen(path, "r"); maps && fgets(line, sizeof(line), maps);)
		fputs(line, stdout);
	return fclose(output);
}
