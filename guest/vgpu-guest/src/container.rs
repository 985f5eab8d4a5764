//! Gives containers the remoted vGPU.
//!
//! A container needs the two libraries, `nvidia-smi` and the agent's socket, and no privilege.
//! There are two ways to get them there, and both work from the list in this file:
//!
//! - Podman, Kubernetes and recent releases of Docker read a [`cdi`] spec, and do the mounting.
//! - For `--gpus`, earlier releases of Docker run a program with the name of NVIDIA's [`hook`].

mod cache;
pub mod cdi;
pub mod hook;
mod mount;
mod root;

use std::path::{Path, PathBuf};

use remoting_transport::agent::{self, DEFAULT_SOCKET};

use crate::status::Unreachable;

const INSTALLED: &str = "/usr/lib/vgpu-guest";
const LIBRARIES: [&str; 6] = [
    "libcuda.so",
    "libcuda.so.1",
    "libnvidia-ml.so",
    "libnvidia-ml.so.1",
    "libnvcuvid.so",
    "libnvcuvid.so.1",
];
/// Where the loader of one family of distributions or another looks without being told.
const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];
/// JAX looks for this node before it tries CUDA.
const NODE: &str = "/dev/nvidiactl";
const NULL: &str = "/dev/null";

/// A file or a folder of the guest's, which a container may read.
struct Share {
    source: PathBuf,
    target: PathBuf,
}

fn shares(program: &Path) -> Vec<Share> {
    // The folder and not the socket, which a restarted agent replaces.
    let agent = PathBuf::from_iter(Path::new(DEFAULT_SOCKET).parent());
    let mut shares = vec![
        Share { source: agent.clone(), target: agent },
        Share { source: program.into(), target: "/usr/bin/nvidia-smi".into() },
    ];
    for name in LIBRARIES {
        let source = Path::new(INSTALLED).join(format!("{}.1", name.trim_end_matches(".1")));
        let share = |folder| Share { source: source.clone(), target: Path::new(folder).join(name) };
        shares.extend(LIBRARY_FOLDERS.map(share));
    }
    shares
}

fn uuid() -> Result<String, Unreachable> {
    Ok(agent::describe()?.uuid_text())
}

/// What a container may call the vGPU.
fn names(uuid: &str) -> [&str; 3] {
    ["all", "0", uuid]
}
