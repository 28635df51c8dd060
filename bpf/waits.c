/* The programs of `offcpu` and `profile --wall`. With ON_TIMER, only the one for the timer's perf event. */
#include "first_waits.h"
#include "waits.h"

int on_sample(void *ctx)
{
#if ON_TIMER
	handle_timer(ctx);
#else
	handle_switch(ctx);
#endif
	return 0;
}

#if !ON_TIMER
int on_wakeup(void *ctx)
{
	handle_wakeup(ctx);
	return 0;
}

int on_new_task(void *ctx)
{
	handle_new_task(ctx);
	return 0;
}

int on_existing_task(void *ctx)
{
	handle_existing_task(ctx);
	return 0;
}
#endif
