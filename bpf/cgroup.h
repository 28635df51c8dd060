/* The cgroup filter for a PMU that rejects cgroup events, as IBS does before Linux 6.2. */
#pragma once
#include "context.h"

#define MAX_CGROUP_DEPTH 256

/* Whether the current task is in the cgroup TARGET_CGROUP_ID or a descendant. An id of 0 selects every task. */
INLINE bool is_in_target_cgroup(void)
{
#if TARGET_CGROUP_ID
#pragma clang loop unroll(disable)
	for (int level = 0; level < MAX_CGROUP_DEPTH; level++) {
		u64 ancestor_id = bpf_get_current_ancestor_cgroup_id(level); /* 0 below the task's own level */

		if (ancestor_id == TARGET_CGROUP_ID)
			return true;
		if (!ancestor_id)
			break;
	}
	return false;
#else
	return true;
#endif
}
