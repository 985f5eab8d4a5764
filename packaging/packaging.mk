# The packages. docs/installing.md describes them. PROFILE=dev packs unoptimised programs.

PROFILE ?= release
PACKAGED := vgpuctl vgpuctl-service remoting-supervisor remoting-broker remoting-worker vgpu-guest guest-cuda guest-nvml guest-nvcuvid
BUILT = $(or $(CARGO_TARGET_DIR),target)/$(shell uname -m)-unknown-linux-gnu/$(PROFILE:dev=debug)
PACKAGES = $(or $(CARGO_TARGET_DIR),target)/$(PROFILE:dev=debug)/packages
PACK = PROFILE=$(PROFILE) PACKAGED="$(PACKAGED)" BUILT="$(BUILT)" PACKAGES="$(PACKAGES)"

.PHONY: packaged-programs deb deb-host deb-guest rpm
.PHONY: test-package test-debian-quick test-installed test-containers test-tenant test-cargo-install test-power-cut

packaged-programs:
	packaging/compile $(PROFILE) $(addprefix --package=,$(PACKAGED) package-manuals $(STAND_IN_CRATES))

deb: deb-host deb-guest

deb-host: packaged-programs
	$(PACK) packaging/host deb

deb-guest: packaged-programs
	$(PACK) packaging/guest deb tarball

rpm: packaged-programs
	$(PACK) packaging/host rpm
	$(PACK) packaging/guest rpm

# All that a test needs but the packages. They too must run on a Debian that may be older than this machine.
STAND_INS = $(patsubst %,--with "$(BUILT)/%",lab-packages libtest_cuda_driver.so libnvml_sim.so lab-tenant)
test-package test-debian-quick test-installed test-containers test-tenant: STAND_IN_CRATES = lab-tests test-cuda-driver nvml-sim
test-package test-debian-quick: PROFILE = dev

# $(call on_debian,RELEASE,COMMAND[,WRAPPER])
on_debian = tests/lab/build-tenant "$(BUILT)" && set -- && \
	for file in "$(PACKAGES)"/*_*; do set -- "$$@" --with "$$file"; done && \
	$(3) $(LAB) run --debian-$(1) "$$@" $(STAND_INS) $(2)

test-package: deb-host rpm
	packaging/need curl
	packaging/tests/unpacked "$(PACKAGES)"/vgpuctl_*.deb
	packaging/tests/rpm "$(PACKAGES)"

test-debian-quick: deb-host
	$(call on_debian,12,lab-packages --quick)

DEBIANS ?= 12 13

test-installed: deb
	$(foreach release,$(DEBIANS),$(call on_debian,$(release),lab-packages) &&) true

CONTAINERS_12 := docker.io podman runc crun
CONTAINERS_13 := $(CONTAINERS_12) docker-cli

test-containers: deb
	$(foreach release,$(DEBIANS),export LAB_INSTALL="$(CONTAINERS_$(release))" && \
		$(call on_debian,$(release),lab-packages --containers) &&) true

WINDOW_12 := nvdimm
WINDOW_13 := virtio-pmem

test-tenant: deb
	$(foreach release,$(DEBIANS),\
		$(call on_debian,$(release),lab-packages --tenant,packaging/tests/with-vgpu "$(BUILT)" $(WINDOW_$(release))) &&) true

test-cargo-install:
	packaging/tests/cargo-install

test-power-cut: lab-programs
	$(LAB) run --durable --with "$(LAB_PROGRAMS)/debug/vgpuctl" --with "$(LAB_PROGRAMS)/debug/lab-power-cut" lab-power-cut
