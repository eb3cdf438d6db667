// Asks Linux for permission to use AMX, whose registers make each thread's saved state 8 KiB larger.
//
// `may_run` returns whether this process may run this build of the library.
#include "amx.h"

#if WITH_AMX
#include <sys/syscall.h>
#include <unistd.h>

#define ARCH_REQ_XCOMP_PERM 0x1023
#define XFEATURE_XTILEDATA 18

int may_run(void) { return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0; }
#else
int may_run(void) { return 1; }
#endif
