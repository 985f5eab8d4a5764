# The lab's targets. docs/lab.md describes them.

LAB := tests/lab/lab
LAB_PROGRAMS := $(or $(CARGO_TARGET_DIR),target)
LAB_FILES := vgpuctl vgpuctl-service lab-tests vgpu-supervisor vgpu-broker vgpu-worker libtest_cuda_driver.so libnvml_sim.so \
	vgpu-guest libvgpu_cuda.so libvgpu_nvml.so libvgpu_nvcuvid.so lab-tenant lab-pixel example-panel
LAB_TESTS := $(LAB) run $(foreach file,$(LAB_FILES),--with "$(LAB_PROGRAMS)/debug/$(file)") lab-tests
LAB_MESA := qemu-system-modules-opengl libgl1-mesa-dri libegl1 libegl-mesa0 libgles2 libgl1 libopengl0

.PHONY: demo test-guests test-lab test-lab-long test-lab-opengl bench-lab lab-image lab-programs

# First, so that a machine that cannot run the lab hears so before anything is compiled.
lab-image:
	@$(LAB) build

lab-programs: lab-image
	tests/lab/build-programs "$(LAB_PROGRAMS)/debug"

demo: lab-image
	cargo build --package vgpuctl
	@$(LAB) run --with "$(LAB_PROGRAMS)/debug/vgpuctl" /checkout/tests/lab/demo

# ONLY=word runs the tests whose names contain it, and ONLY=one,two those that contain either.
test-lab: lab-programs
	$(LAB_TESTS) --skip long:: --skip opengl:: $(ONLY)

# Linux guests directly under QEMU, with no lab around them.
test-guests: lab-programs
	packaging/need procps
	"$(LAB_PROGRAMS)/debug/lab-guests"

test-lab-long: lab-programs
	$(LAB_TESTS) long::

test-lab-opengl: lab-programs
	LAB_PACKAGES="$(LAB_MESA)" $(LAB_TESTS) opengl::

bench-lab: lab-image
	cargo build --release --package vgpuctl --package lab-tests
	$(LAB) run --with "$(LAB_PROGRAMS)/release/vgpuctl" --with "$(LAB_PROGRAMS)/release/lab-bench" lab-bench
