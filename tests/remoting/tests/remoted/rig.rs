//! Running a program on the simulated GPU.

use std::os::unix::fs::symlink;
use std::process::{Command, Output};
use std::time::{Duration, Instant};
use std::{env, fs};

use remoting_transport::agent::SOCKET_VARIABLE;
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;
pub const QUOTA: usize = 1024 * MIB;
pub const WINDOW: usize = 128 * MIB;
const FINISHED: &str = "the program reached its end";

/// A test whose body runs remoted. The closure after `then` judges its standard output and error.
macro_rules! remoted {
    ($($(#[$attribute:meta])* fn $name:ident() $body:block $(then $judge:expr;)?)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            let module = module_path!().split_once("::").unwrap().1;
            let _printed = $crate::rig::remoted(&format!("{module}::{}", stringify!($name)), || $body);
            $(if let Some((stdout, stderr)) = &_printed {
                let judge: fn(&str, &str) = $judge;
                judge(stdout, stderr);
            })?
        }
    )*};
}

/// A directory with all the parts of a run, and the simulated driver.
pub struct Rig(pub TempDir);

impl Rig {
    pub fn new() -> Self {
        let (directory, program) = (TempDir::new().unwrap(), env::current_exe().unwrap());
        let built = |name| program.with_file_name(name);
        for (name, target) in [
            ("vgpu-worker", env!("CARGO_BIN_EXE_test-worker").into()),
            ("libvgpu_cuda.so", built("libvgpu_cuda.so")),
            ("libvgpu_nvml.so", built("libvgpu_nvml.so")),
            ("libvgpu_nvcuvid.so", built("libvgpu_nvcuvid.so")),
            ("libnvcuvid.so.1", "libcuda.so.1".into()),
            ("vgpu-supervisor", env!("CARGO_BIN_EXE_test-supervisor").into()),
            ("vgpu-broker", env!("CARGO_BIN_EXE_test-broker").into()),
            ("libnvidia-ml.so.1", "libcuda.so.1".into()),
        ] {
            symlink(target, directory.path().join(name)).unwrap();
        }
        // A copy, since a worker's user may not be able to reach the build directory.
        fs::copy(built("libtest_cuda_driver.so"), directory.path().join("libcuda.so.1")).unwrap();
        Self(directory)
    }

    pub fn run(&self, memory: usize, program: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_test-run"));
        command.arg(self.0.path()).args([memory.to_string(), WINDOW.to_string()]).args(program);
        command.env("LD_LIBRARY_PATH", self.0.path()).env_remove("CUDA_VISIBLE_DEVICES");
        command.env("VGPUCTL_RUN_DIR", self.0.path().join("run"));
        command
    }
}

pub fn remoted(test: &str, body: impl FnOnce()) -> Option<(String, String)> {
    if env::var_os(SOCKET_VARIABLE).is_some() {
        // SAFETY: this only sets a timer, which ends a program that hangs.
        unsafe { libc::alarm(240) };
        body();
        println!("{FINISHED}");
        return None;
    }
    let program = env::current_exe().unwrap();
    let command = [program.to_str().unwrap(), "--exact", test, "--nocapture", "--include-ignored"];
    let (status, stdout, stderr) = text(Rig::new().run(QUOTA, &command).output().unwrap());
    assert!(status == Some(0) && stdout.contains(FINISHED), "{status:?}\n{stdout}\n{stderr}");
    Some((stdout, stderr))
}

pub fn text(output: Output) -> (Option<i32>, String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), stdout, stderr)
}

pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The workers of the rig that this program is in: its supervisor's grandchildren.
pub fn workers() -> Vec<i32> {
    let run_directory = env::var("VGPUCTL_RUN_DIR").unwrap();
    let brokers = supervisor("serve", &run_directory).map_or(Vec::new(), children);
    brokers.into_iter().flat_map(children).collect()
}

/// The keeper (`keep`) or the daemon (`serve`) that uses this directory.
pub fn supervisor(role: &str, run_directory: &str) -> Option<i32> {
    let start = format!("\0{role}\0{run_directory}/");
    processes("cmdline", &start).first().copied()
}

pub fn children(parent: i32) -> Vec<i32> {
    processes("status", &format!("\nPPid:\t{parent}\n"))
}

/// The processes whose `file` in /proc holds `text`.
fn processes(file: &str, text: &str) -> Vec<i32> {
    let holds = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|it| it.contains(text))
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(holds).collect()
}
