/* Appended to each program's source: bcc emits only the functions of the main file, so this cannot be a header. */

#if READS_PYTHON
/* A separate program, and its bpf_loop callback. */
int on_python_sample(void *ctx)
{
	run_python_reader(ctx);
#ifdef KEEP_RECORD
	return KEEP_RECORD;
#else
	return 0;
#endif
}

int on_python_step(void *unused)
{
	return read_python_step();
}
#endif

#if UNWINDS
/* The bpf_loop callback: the verifier checks one step instead of thousands. */
int on_step(void *unused)
{
	return unwind_step();
}
#endif
