//! A remoted CUDA vGPU, with the host's package on one side and the guest's tarballs on the other.

use std::cell::RefCell;

use lab_tests::tenant::*;
use lab_tests::{CudaHost, Guest, host, run};

use crate::system::{confinement, file_of, shell};

thread_local! {
    /// The guest's shell ends with its connection, so one serves all steps.
    static TENANT: RefCell<Option<(CudaHost, Guest)>> = const { RefCell::new(None) };
}

pub fn a_confined_guest_computes_over_an_nvdimm() {
    let [base, cuda] = ["vgpu-guest", "vgpu-guest-cuda"].map(|name| file_of(name, ".tar.gz"));
    shell(&format!(
        "mkdir -p /tmp/tenant && cd /tmp/tenant && tar -xf {base} && tar -xf {cuda}
        cp usr/bin/vgpu-guest /usr/bin/lab-tenant .
        cp usr/lib/vgpu-guest/libcuda.so.1 libvgpu_cuda.so
        cp usr/lib/vgpu-guest/libnvidia-ml.so.1 libvgpu_nvml.so
        cp usr/lib/vgpu-guest/libnvcuvid.so.1 libvgpu_nvcuvid.so"
    ));
    Guest::pack("/tmp/tenant");
    // The other is sliced for the VM of the step before.
    let host = CudaHost::install_on(host::VENDOR_CARD);
    let guest = host.guest("remoted", "nvdimm");
    assert_eq!(confinement("remoted"), format!("libvirt-{} (enforce)", guest.vm.uuid));

    guest.await_boot(1);
    await_agent(&guest);
    start_computing(&guest);
    TENANT.set(Some((host, guest)));
}

/// With the package removed, the program that began before goes on, and a new one gets a worker.
pub fn the_guest_still_computes() {
    TENANT.with_borrow(|tenant| {
        let (_, guest) = tenant.as_ref().unwrap();
        assert_still_computing(guest);
        guest.shell("kill $(pidof lab-tenant)").succeeds();
        assert_eq!(guest.shell("lab-tenant 2").succeeds(), "1\n2\n");
    });
    // systemd has reloaded several times, and has left the workers' limit alone.
    shell("grep -qvx max /sys/fs/cgroup/vgpuctl/*/memory.max");
}

pub fn stopping_the_guest_leaves_nothing() {
    let (_host, guest) = TENANT.take().unwrap();
    guest.vm.stop();
    assert_eq!(host::names("/dev/shm/vgpuctl"), [""; 0]);
    run(&["pgrep", "vgpu-worker|vgpu-broker|vgpu-supervisor"]).fails(1, &[]);
}
