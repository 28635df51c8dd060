"""Recognizes the frames between a program's own function and the system call that maps its memory."""

import re

from bpftrace_perf.model.frames import Function

_ALLOCATOR_DSOS = re.compile(
    r"(ld|lib(c|pthread|dl|stdc\+\+|c\+\+(abi)?|gcc_s|std|[jm][ei]malloc|tcmalloc\w*|tbbmalloc\w*|numa|[at]san))[-.]"
)
# For static linking, for the library code that is instantiated in the program, and for its usual wrappers.
_ALLOCATOR_FUNCTIONS = re.compile(
    r"""
    (?: _*(?:libc_|GI_+|int_|mid_|glibc_|default_|posix_|sys)*
          (?:malloc|calloc|realloc(?:array)?|memalign|p?valloc|aligned_alloc|mmap(?:64)?|mremap|mprotect|s?brk|morecore|syscall)
      | sysmalloc_\w+ | (?:alloc_)?new_heap | grow_heap | arena_get\w* | _int_new_arena | tcache_init | mremap_chunk
      | _*pthread_create\w* | allocate_stack | _*strn?dup
      | (?:x|z|ztry|g_|g_try_|CRYPTO_)(?:m|c|re|z)alloc(?:0|_n|_usable|_usable_internal)?
      | (?:_?Py(?:Mem|Object)_|sqlite3)\w*(?:[MmCc]|[Rr]e)alloc\w* | Perl_safesys\w+alloc
      | (?:_rjem_)?je_\w+ | _?mi_\w+ | __(?:rust|rdl|rg)_\w+
    )(?:[.@(].*)?$
    | operator\ new
    | (?:std|__gnu_cxx|tcmalloc)::
    | runtime\.
    """,
    re.VERBOSE,
)
_RUST_LIBRARY = re.compile(r"(<(\w+ as )?)?(std|alloc|core|hashbrown|__rustc(\[\w+\])?)::")
_RETURN_TYPE = re.compile(r"^(?:void|bool|auto|int|long|unsigned long|char)\** ")


def is_allocator_frame(function: Function) -> bool:
    name = _RETURN_TYPE.sub("", function.name)
    is_rust_library = not function.signature and _RUST_LIBRARY.match(name)
    return bool(is_rust_library or _ALLOCATOR_DSOS.match(function.dso) or _ALLOCATOR_FUNCTIONS.match(name))
