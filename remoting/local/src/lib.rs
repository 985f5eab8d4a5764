//! A remoted vGPU with no VM. This process is the guest's agent, and is joined to its
//! broker as it would be across a VM boundary: by a window and one byte stream.

mod program;

use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io, thread};

use guest_agent::Window;
use remoting_client::{Admitted, Probe, Programs, Supervisor, run_directory};
pub use remoting_client::{Protection, Run};
use remoting_transport::agent::SOCKET_VARIABLE;
use rustix::fs::{MemfdFlags, SealFlags};

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const SMI: &str = "nvidia-smi";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is missing; it is built and installed with vgpuctl", .0.display())]
    Missing(PathBuf),
    #[error("no GPU can run CUDA here: {0}")]
    NoGpu(String),
    #[error("{0}")]
    SoldOut(String),
    #[error("{card} has {} MiB of memory, less than the {} MiB asked for", .has >> 20, .asked >> 20)]
    TooMuchMemory { card: String, has: u64, asked: u64 },
    #[error("cannot run {}: {source}", .program.display())]
    Program { program: OsString, source: io::Error },
    #[error("cannot {step}: {source}")]
    System { step: &'static str, source: io::Error },
    #[error(transparent)]
    Supervisor(remoting_client::Error),
    #[error(transparent)]
    Agent(#[from] guest_agent::Error),
}

impl From<remoting_client::Error> for Error {
    fn from(error: remoting_client::Error) -> Self {
        match error {
            remoting_client::Error::NoGpu(reason) => Self::NoGpu(reason),
            remoting_client::Error::SoldOut(reason) => Self::SoldOut(reason),
            error => Self::Supervisor(error),
        }
    }
}

fn system<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::System { step, source: source.into() }
}

/// The files that a run needs.
pub struct Parts {
    pub programs: Programs,
    pub cuda: PathBuf,
    pub nvml: PathBuf,
    /// Only nvJPEG's hardware decoder needs it, so a run does without.
    pub nvcuvid: PathBuf,
    /// Stands in for `nvidia-smi`. A run does without, unless that is its program.
    pub smi: PathBuf,
}

impl Parts {
    pub fn in_directory(directory: &Path) -> Self {
        Self {
            programs: Programs::in_directory(directory),
            cuda: directory.join("libvgpu_cuda.so"),
            nvml: directory.join("libvgpu_nvml.so"),
            nvcuvid: directory.join("libvgpu_nvcuvid.so"),
            smi: directory.join("vgpu-guest"),
        }
    }
}

/// The size of the vGPU. By default it has what others leave of the card, and can pin all the
/// host's memory.
#[derive(Default)]
pub struct Limits {
    pub vgpu: Run,
    pub pinned_bytes: Option<u64>,
}

/// Runs the command on the first visible card, and returns its status as a shell reports it.
pub fn run(parts: &Parts, limits: &Limits, mut command: Command) -> Result<u8, Error> {
    if command.get_program() == SMI && !parts.smi.exists() {
        return Err(Error::Missing(parts.smi.clone()));
    }
    let window_bytes = limits.pinned_bytes.unwrap_or_else(host_memory);
    let window = make_window(window_bytes).map_err(system("make the window"))?;
    let (host_end, guest_end) = UnixStream::pair().map_err(system("open the channel"))?;
    let admitted = admit(parts, &limits.vgpu, window.as_fd(), host_end)?;
    for protection in admitted.missing.iter().filter(|it| !limits.vgpu.without.contains(it)) {
        eprintln!("vgpuctl: the vGPU's workers run without {protection}");
    }

    let (directory, listener) =
        prepare_guest(parts, &mut command).map_err(system("set up the guest"))?;
    let share = || guest_end.try_clone().map_err(system("open the channel"));
    let (from_host, to_host) = (share()?, share()?);
    let status = thread::scope(|threads| {
        // This ends only when the workers have, so the card is free by the time the run returns.
        threads.spawn(|| admitted.remarks().for_each(|line| eprintln!("{line}")));
        let window = Window::new(window, window_bytes);
        let status = guest_agent::start(from_host, to_host, window, listener)
            .map_err(Error::from)
            .and_then(|()| program::run(&mut command));
        guest_end.shutdown(Shutdown::Both).ok();
        status
    });
    drop(directory);
    status
}

fn admit(
    parts: &Parts,
    vgpu: &Run,
    window: BorrowedFd,
    channel: UnixStream,
) -> Result<Admitted, Error> {
    let Parts { programs, cuda, nvml, .. } = parts;
    let files = [&programs.worker, &programs.supervisor, &programs.broker(), cuda, nvml];
    if let Some(missing) = files.into_iter().find(|it| !it.exists()) {
        return Err(Error::Missing(missing.clone()));
    }
    let visible = env::var_os(VISIBLE_DEVICES).unwrap_or_else(|| "0".into());
    let first = visible.as_bytes().split(|&byte| byte == b',').next().unwrap_or_default();
    let probe = Probe::new(&programs.worker, OsStr::from_bytes(first))?;
    let card = &probe.driver().card;
    if let Some(asked) = vgpu.memory_bytes.filter(|&asked| asked > card.memory_bytes) {
        let (card, has) = (card.name.clone(), card.memory_bytes);
        return Err(Error::TooMuchMemory { card, has, asked });
    }
    let supervisor = Supervisor::of(&run_directory(), &card.pci_address, programs.clone());
    Ok(supervisor.admit(vgpu.clone(), &probe, window, channel)?)
}

fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// Only the pages that are used take memory.
fn make_window(bytes: u64) -> rustix::io::Result<OwnedFd> {
    let file =
        rustix::fs::memfd_create("vgpu-window", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Puts the guest's libraries and `nvidia-smi`, under NVIDIA's names, first on the command's paths.
fn prepare_guest(
    parts: &Parts,
    command: &mut Command,
) -> io::Result<(tempfile::TempDir, UnixListener)> {
    let private = Permissions::from_mode(0o700);
    let directory = tempfile::Builder::new().prefix("vgpu-").permissions(private).tempdir()?;
    let nvcuvid = parts.nvcuvid.exists().then_some(("libnvcuvid", &parts.nvcuvid));
    let needed = [("libcuda", &parts.cuda), ("libnvidia-ml", &parts.nvml)];
    for (name, library) in needed.into_iter().chain(nvcuvid) {
        for suffix in ["so", "so.1"] {
            symlink(library.canonicalize()?, directory.path().join(format!("{name}.{suffix}")))?;
        }
    }
    if let Ok(smi) = parts.smi.canonicalize() {
        symlink(smi, directory.path().join(SMI))?;
    }
    let socket = directory.path().join("agent");
    let listener = UnixListener::bind(&socket)?;

    let ours_then = |inherited: Option<OsString>| {
        let inherited = inherited.iter().filter(|it| !it.is_empty()).flat_map(env::split_paths);
        env::join_paths([directory.path().into()].into_iter().chain(inherited))
            .map_err(io::Error::other)
    };
    command
        .env("LD_LIBRARY_PATH", ours_then(env::var_os("LD_LIBRARY_PATH"))?)
        .env("PATH", ours_then(env::var_os("PATH").or(Some(DEFAULT_PATH.into())))?)
        .env(SOCKET_VARIABLE, socket)
        .env_remove(VISIBLE_DEVICES);
    Ok((directory, listener))
}
