// Asks Linux for the use of AMX, whose tiles make each thread's saved state 8 KiB larger.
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
