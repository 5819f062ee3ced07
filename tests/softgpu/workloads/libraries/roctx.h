/* The functions of libroctx64, and those that librocprofiler-sdk-roctx adds. */
#ifndef SOFTGPU_ROCTX_H
#define SOFTGPU_ROCTX_H

#include <stdint.h>

void roctxMarkA(const char *message);
int roctxRangePushA(const char *message);
int roctxRangePop(void);
uint64_t roctxRangeStartA(const char *message);
void roctxRangeStop(uint64_t id);

int roctxProfilerPause(uint64_t tid);
int roctxProfilerResume(uint64_t tid);
int roctxNameOsThread(const char *name);
int roctxNameHsaAgent(const char *name, const void *agent);
int roctxNameHipDevice(const char *name, int device);
int roctxNameHipStream(const char *name, const void *stream);
int roctxGetThreadId(uint64_t *tid);

#endif
