"""Fixed work in the standard library's pure-Python modules. Its argument is the number of iterations.

It prints its own CPU time and elapsed time in seconds.
"""

import ast
import difflib
import inspect
import sys
import time

SOURCE = inspect.getsource(difflib)
TREE = ast.parse(SOURCE)

start_cpu, start_wall = time.process_time(), time.perf_counter()
for _ in range(int(sys.argv[1])):
    lines = ast.unparse(TREE).splitlines()
    list(difflib.unified_diff(SOURCE.splitlines(), lines))
print(f"workload times: {time.process_time() - start_cpu} {time.perf_counter() - start_wall}")
