# make [OUT=dir] [ROCM=prefix] [all|check|clean]
# ROCM is a second runtime, such as a conda prefix, used beside the system's.
OUT ?= ../../target/softgpu
ROCM ?=
# The newest clang that has its bundler and linker beside it.
CLANG ?= $(lastword $(foreach n,$(shell seq 15 99),\
	$(if $(word 3,$(wildcard $(addsuffix -$n,/usr/bin/clang /usr/bin/clang-offload-bundler /usr/bin/ld.lld))),clang-$n)))
CFLAGS ?= -O2 -g

ALL_CFLAGS = -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -idirafter src/compat $(CFLAGS)
# Version 4 is what ROCm 5.2 toolchains emit; later runtimes load it too.
CODE_OBJECT_VERSION ?= 4
HIPFLAGS = -x hip -std=c++17 -O2 --offload-arch=gfx90a -nogpulib -nogpuinc \
	-mcode-object-version=$(CODE_OBJECT_VERSION) --no-offload-new-driver

DEVICE = $(patsubst src/%.c,$(OUT)/%.o,$(filter-out src/shim.c,$(wildcard src/*.c)))
HIP_LOAD = $(OUT)/hip_load.o $(OUT)/common.o $(OUT)/fatbin.o
PROGRAMS = softgpu-run libsoftgpu-shim.so kernels.hsaco hsa-load hip-load $(if $(ROCM),hip-load-rocm)

all: $(addprefix $(OUT)/,$(PROGRAMS))

check: all
	python3 check.py $(OUT) $(ROCM)

clean:
	rm -f $(addprefix $(OUT)/,$(PROGRAMS) hip-load-rocm *.o)

.PHONY: all check clean

$(OUT):
	mkdir -p $@

$(OUT)/%.o: src/%.c $(wildcard src/*.h) | $(OUT)
	$(CC) $(ALL_CFLAGS) -c -o $@ $<

$(OUT)/%.o: workloads/%.c workloads/common.h src/stamp.h | $(OUT)
	$(CC) $(ALL_CFLAGS) -c -o $@ $<

$(OUT)/softgpu-run: $(DEVICE)
	$(CC) $(CFLAGS) -o $@ $^

$(OUT)/libsoftgpu-shim.so: src/shim.c src/shim.h | $(OUT)
	$(CC) $(ALL_CFLAGS) -shared -fPIC -o $@ $<

$(OUT)/kernels.hsaco: workloads/kernels.hip src/stamp.h | $(OUT)
	$(CLANG) $(HIPFLAGS) --offload-device-only --no-gpu-bundle-output -c -o $@ $<

$(OUT)/fatbin.o: workloads/kernels.hip src/stamp.h | $(OUT)
	$(CLANG) $(HIPFLAGS) -fPIC -c -o $@ $<

$(OUT)/hsa-load: $(OUT)/hsa_load.o $(OUT)/common.o
	$(CC) $(CFLAGS) -o $@ $^ -pthread -lhsa-runtime64

$(OUT)/hip-load: $(HIP_LOAD)
	$(CC) $(CFLAGS) -o $@ $^ -pthread -lamdhip64

# HIP's soname changes with its major version, so ROCM needs its own link.
$(OUT)/hip-load-rocm: $(HIP_LOAD)
	$(CC) $(CFLAGS) -o $@ $^ -pthread $(ROCM)/lib/libamdhip64.so -Wl,--allow-shlib-undefined
