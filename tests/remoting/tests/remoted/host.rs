//! A host with VMs. The tests play the hook, QEMU and each guest's agent.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use guest_agent::Window;
use remoting_client::Status;
use remoting_transport::agent::SOCKET_VARIABLE;
use rustix::fs::FallocateFlags;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::rig::{Rig, WINDOW, children, eventually, supervisor, text};
use crate::tenant::{self, Tenant};

const CARD: &str = "0000:3b:00.0";
/// The lab has them all, and tests a VM with them all.
const NOT_EVERYWHERE: &str = "memory-limit,landlock";

/// Its VMs `a`, `b`, `c` and `resident` are unregistered when this is dropped, and so its supervisor leaves.
pub struct Host(pub Rig);

impl Host {
    pub fn new() -> Self {
        let host = Self(Rig::new());
        // It looks for the other programs beside its real self.
        host.install("vgpu-supervisor", env!("CARGO_BIN_EXE_test-supervisor").as_ref());
        host
    }

    /// Replaces a file as a package manager does.
    pub fn install(&self, name: &str, from: &Path) {
        // By another process, so that no fork of this one holds it open for writing.
        assert!(Command::new("cp").arg(from).arg(self.path("new")).status().unwrap().success());
        fs::rename(self.path("new"), self.path(name)).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.0.path().join(name)
    }

    /// A file in the card's directory.
    pub fn record(&self, name: &str) -> PathBuf {
        self.path("run").join(CARD).join(name)
    }

    /// Like libvirt, this waits until nothing holds the command's pipes.
    pub fn command(&self, verb: &str, id: &str, options: &[&str]) -> (Option<i32>, String, String) {
        let mut command = Command::new(self.path("vgpu-supervisor"));
        command.args([verb, CARD, id]).args(options).current_dir(self.path(""));
        command.env("VGPUCTL_RUN_DIR", self.path("run"));
        text(command.env("LD_LIBRARY_PATH", self.0.0.path()).output().unwrap())
    }

    /// With a quota of 1 GiB, unless the terms name another.
    pub fn try_register(&self, id: &str, share: &[&str]) -> (Option<i32>, String, String) {
        let (window, channel) = (format!("{id}.window"), format!("{id}.channel"));
        let file = File::options().create(true).append(true).open(self.path(&window));
        file.and_then(|file| file.set_len(WINDOW as u64)).unwrap();
        let user = if rustix::process::geteuid().is_root() { "" } else { "user," };
        let without = format!("{user}{NOT_EVERYWHERE}");
        let files = ["--window", &window, "--channel", &channel, "--without", &without];
        let quota =
            if share.contains(&"--memory-mib") { &[][..] } else { &["--memory-mib", "1024"] };
        self.command("register", id, &[&files, quota, share].concat())
    }

    pub fn register_with(&self, id: &str, share: &[&str]) {
        let (status, _, stderr) = self.try_register(id, share);
        assert_eq!(status, Some(0), "{stderr}");
    }

    pub fn register(&self, id: &str) {
        self.register_with(id, &["--share", "25", "--no-burst"]);
    }

    pub fn unregister(&self, id: &str) {
        let (status, _, stderr) = self.command("unregister", id, &[]);
        assert_eq!(status, Some(0), "{stderr}");
    }

    pub fn status(&self, id: &str) -> String {
        self.command("status", id, &[]).1
    }

    pub fn figures(&self, id: &str) -> Status {
        serde_json::from_str(&self.status(id)).unwrap()
    }

    /// What the simulated NVML finds in a VM's workers.
    pub fn on_card(&self, id: &str) -> usize {
        let files =
            self.workers(id).into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
        let is_meter = |file: &PathBuf| {
            fs::read_link(file).is_ok_and(|it| it.to_string_lossy().contains("simulated-gpu"))
        };
        let meters =
            files.flatten().flatten().map(|it| it.path()).filter(is_meter).flat_map(fs::read);
        // One that is just being made is still empty.
        meters.filter_map(|bytes| Some(usize::from_ne_bytes(*bytes.first_chunk()?))).sum()
    }

    /// The keeper (`keep`) or the daemon (`serve`).
    pub fn process(&self, role: &str) -> Option<i32> {
        supervisor(role, self.path("run").to_str().unwrap())
    }

    pub fn broker(&self, id: &str) -> i32 {
        let record = fs::read(self.record(&format!("{id}.broker"))).unwrap();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
        record["pid"].as_i64().unwrap().try_into().unwrap()
    }

    pub fn workers(&self, id: &str) -> Vec<i32> {
        children(self.broker(id))
    }

    /// Waits for a line of the log, unless that goes to this machine's journal.
    pub fn expect_logged(&self, text: &str) {
        if Path::new("/run/systemd/journal/socket").exists() {
            return fixtures::skipped(&format!("the journal has the line {text:?}"));
        }
        eventually(|| self.log().contains(text));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.record("log")).unwrap()
    }

    /// Starts an agent with these libraries, trying until it is welcomed.
    pub fn boot_with(&self, id: &str, libraries: &Path) -> Vm {
        let vm = Vm(TempDir::new().unwrap());
        for (name, ours) in [
            ("libcuda.so.1", "cuda"),
            ("libnvidia-ml.so.1", "nvml"),
            ("libnvcuvid.so.1", "nvcuvid"),
        ] {
            symlink(libraries.join(format!("libvgpu_{ours}.so")), vm.0.path().join(name)).unwrap();
        }
        let listener = UnixListener::bind(vm.socket()).unwrap();
        let window =
            File::options().read(true).write(true).open(self.path(&format!("{id}.window")));
        let (window, bytes) = (window.unwrap(), WINDOW as u64);
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&window, hole, 0, bytes).unwrap();
        eventually(|| {
            UnixStream::connect(self.path(&format!("{id}.channel"))).is_ok_and(|channel| {
                let window = Window::new(window.try_clone().unwrap().into(), bytes);
                let listener = listener.try_clone().unwrap();
                guest_agent::start(channel.try_clone().unwrap(), channel, window, listener).is_ok()
            })
        });
        vm
    }

    pub fn boot(&self, id: &str) -> Vm {
        self.boot_with(id, self.0.0.path())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.record("log")).unwrap_or_default());
        }
        for id in ["a", "b", "c", "resident"] {
            self.command("unregister", id, &[]);
        }
    }
}

/// A guest whose agent runs on threads of this process.
pub struct Vm(TempDir);

impl Vm {
    pub fn socket(&self) -> PathBuf {
        self.0.path().join("agent")
    }

    /// A program that has yet to call CUDA.
    pub fn program(&self) -> Tenant {
        let [program, arguments @ ..] = tenant::command_line();
        let mut command = Command::new(program);
        command.args(arguments).env(SOCKET_VARIABLE, self.socket());
        Tenant::spawn(command.env("LD_LIBRARY_PATH", self.0.path()))
    }

    pub fn tenant(&self) -> Tenant {
        self.program().started()
    }
}

pub fn kill(pid: i32) {
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

/// A line of `/proc/PID/status`.
pub fn status_of(pid: i32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.into()))
}

pub fn is_alive(pid: i32) -> bool {
    status_of(pid, "State").is_some_and(|state| !state.starts_with('Z'))
}
