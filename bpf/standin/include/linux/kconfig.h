/* This tree stands in for the kernel's headers: bcc's own prelude needs only these few definitions. */
#define CONFIG_BPF_SYSCALL 1
