//! A tenant's program, which does what a test tells it on its standard input.

use std::io::{self, BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::Duration;
use std::{env, thread};

use remoting_cuda::structs::ArrayShape;
use remoting_transport::agent;

use crate::cuda::{Word, download, kernel, launch, pattern, pinned_cell, start};
use crate::holdings::Holdings;
use crate::jpeg::Decoder;
use crate::rig::{MIB, eventually};

pub const OUT_OF_MEMORY: usize = 2;
pub const UNAVAILABLE: usize = 46;
const IS_TENANT: &str = "TEST_TENANT";
const ANSWER: &str = "answer: ";

/// It ends when this is dropped.
pub struct Tenant {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

pub fn command_line() -> [String; 5] {
    let program = env::current_exe().unwrap();
    [program.to_str().unwrap(), "--exact", "tenant::obey", "--ignored", "--nocapture"]
        .map(Into::into)
}

impl Tenant {
    /// `command` runs [`command_line`], remoted.
    pub fn spawn(command: &mut Command) -> Self {
        command.env(IS_TENANT, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub fn started(mut self) -> Self {
        assert_eq!(self.ask("start"), 0);
        self
    }

    /// Starts a loop of launches, copies and allocations, which checks each result.
    pub fn computing(mut self) -> Self {
        self.ask("compute");
        self.goes_on();
        self
    }

    pub fn ask(&mut self, order: &str) -> usize {
        self.tell(order);
        self.answer().unwrap_or_else(|| panic!("the tenant ended at {order:?}"))
    }

    pub fn tell(&mut self, order: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{order}").unwrap();
    }

    /// `None` if it has ended.
    pub fn answer(&mut self) -> Option<usize> {
        self.lines.find_map(|line| line.unwrap().split_once(ANSWER)?.1.parse().ok())
    }

    /// Waits for a whole round of its loop that begins after now.
    pub fn goes_on(&mut self) {
        let before = self.ask("rounds");
        eventually(|| self.ask("rounds") >= before + 2);
    }

    /// Ends its loop, and shows that exactly this much of the quota is free.
    pub fn has_room(&mut self, mebibytes: usize) {
        self.ask("stop");
        assert_eq!(self.ask("free"), mebibytes);
        assert_eq!(self.ask(&format!("take {}", mebibytes + 2)), OUT_OF_MEMORY);
        assert_eq!(self.ask(&format!("try {mebibytes}")), 0);
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}

pub fn work_once(fold: usize, cell: &AtomicI32, device: usize) {
    let bytes = pattern(4096);
    cell.store(0, SeqCst);
    (1..=9).for_each(|digit| launch(fold, cell, digit));
    ok!(cuMemcpyHtoD_v2(device, bytes.as_slice(), bytes.len()));
    assert_eq!((download(device, bytes.len()), cell.load(SeqCst)), (bytes, 123_456_789));
}

static ROUNDS: AtomicUsize = AtomicUsize::new(0);
static IS_COMPUTING: AtomicBool = AtomicBool::new(false);

fn compute() {
    start();
    let (fold, gate, cell) = (kernel(c"fold"), kernel(c"gate"), pinned_cell());
    while IS_COMPUTING.load(SeqCst) {
        // Always something in flight, so that it contends without using up a core.
        cell.store(0, SeqCst);
        launch(gate, cell, 0);
        thread::sleep(Duration::from_millis(10));
        cell.store(1, SeqCst);
        ok!(cuCtxSynchronize());
        let device = get!(cuMemAlloc_v2(2 * MIB));
        work_once(fold, cell, device);
        ok!(cuMemFree_v2(device));
        ROUNDS.fetch_add(1, SeqCst);
    }
}

/// Its stream was being captured a moment ago, and another is now, but the kernel really runs.
fn hog_between_captures() {
    let (hog, cell) = (kernel(c"hog"), pinned_cell().word());
    let streams = [(); 2].map(|()| get!(cuStreamCreate(1)));
    for captured in streams {
        ok!(cuStreamBeginCapture_v2(captured, 0));
        let arguments = [(&cell).word(), (&0_i32).word()];
        ok!(cuLaunchKernel(hog, 1, 1, 1, 1, 1, 1, 0, streams[0], &arguments, 0));
        ok!(cuStreamEndCapture(captured, &mut 0_usize));
    }
}

#[test]
#[ignore = "the other tests run it, remoted"]
fn obey() {
    if env::var_os(IS_TENANT).is_none() {
        return;
    }
    // SAFETY: this only sets a timer, which ends a program that hangs.
    unsafe { libc::alarm(600) };
    let mut computing: Option<thread::JoinHandle<()>> = None;
    let (mut holdings, mut taken, mut decoder) = (Holdings::default(), Vec::new(), None);
    for order in io::stdin().lines().map(Result::unwrap) {
        assert!(computing.as_ref().is_none_or(|it| !it.is_finished()), "the loop has failed");
        let (verb, mebibytes) = order.split_once(' ').unwrap_or((&order, "0"));
        let (bytes, mut out) = (mebibytes.parse::<usize>().unwrap() * MIB, 0_usize);
        let status = match verb {
            "start" => {
                let status = call!(cuInit(0));
                (status == 0).then(start);
                status
            }
            "init" => call!(cuInit(0)),
            "active" => {
                let mut is_active = 2_u32;
                ok!(cuDevicePrimaryCtxGetState(0, &mut 0_u32, &mut is_active));
                is_active
            }
            "release" => call!(cuDevicePrimaryCtxRelease_v2(0)),
            "compute" => {
                IS_COMPUTING.store(true, SeqCst);
                computing = Some(thread::spawn(compute));
                0
            }
            "stop" => {
                IS_COMPUTING.store(false, SeqCst);
                computing.take().into_iter().for_each(|it| it.join().unwrap());
                0
            }
            "rounds" => ROUNDS.load(SeqCst).try_into().unwrap(),
            "free" => {
                ok!(cuMemGetInfo_v2(&mut out, &mut 0_usize));
                (out / MIB).try_into().unwrap()
            }
            "take" => {
                let status = call!(cuMemAlloc_v2(&mut out, bytes));
                taken.extend((status == 0).then_some(out));
                status
            }
            "give" => call!(cuMemFree_v2(taken.pop().unwrap())),
            "array" => {
                let shape = ArrayShape { extent: [bytes as u64 / 4, 0, 0], ..Default::default() };
                call!(cuArray3DCreate_v2(&mut out, &shape))
            }
            // Makes one, or destroys the one that it has.
            "decoder" => match decoder.take() {
                Some(decoder) => Decoder::destroy(&decoder),
                None => {
                    decoder = Some(Decoder::new(get!(cuCtxGetCurrent())));
                    0
                }
            },
            "total" => {
                let mut memory = [0_usize; 3];
                ok!(nvmlInit_v2());
                ok!(nvmlDeviceGetHandleByIndex_v2(0, &mut out));
                ok!(nvmlDeviceGetMemoryInfo(out, &mut memory));
                (memory[0] / MIB).try_into().unwrap()
            }
            "fill" | "check" | "export" | "import" => {
                match verb {
                    "fill" => holdings.fill(bytes),
                    "check" => holdings.check(),
                    "export" => holdings.export(bytes),
                    _ => holdings.import(),
                }
                0
            }
            "count" => holdings.count(),
            "residence" => agent::describe().unwrap().residence as u32,
            // Says whether the last one came about.
            "sabotage" => {
                let cell = pinned_cell();
                launch(kernel(c"sabotage"), cell, mebibytes.parse().unwrap());
                ok!(cuCtxSynchronize());
                (cell.load(SeqCst) < 0).into()
            }
            "endless" => {
                let cell = pinned_cell();
                cell.store(0, SeqCst);
                launch(kernel(c"gate"), cell, 0);
                0
            }
            "try" => call!(cuMemFree_v2(get!(cuMemAlloc_v2(bytes)))),
            "wait" => call!(cuCtxSynchronize()),
            "hog" => {
                hog_between_captures();
                0
            }
            "hoard" => {
                launch(kernel(c"hoard"), pinned_cell(), mebibytes.parse().unwrap());
                0
            }
            "steal" => {
                launch(kernel(c"steal"), pinned_cell(), 0);
                0
            }
            "slice" => {
                thread_local!(static CELL: &'static AtomicI32 = pinned_cell());
                let cell = CELL.with(|cell| *cell);
                launch(kernel(c"slice"), cell, 0);
                ok!(cuCtxSynchronize());
                cell.load(SeqCst).cast_unsigned()
            }
            "load" => {
                let (vgpu, processes) = agent::load(&agent::describe().unwrap()).unwrap().unwrap();
                vgpu.percent.min(processes[&std::process::id()].percent).into()
            }
            _ => panic!("there is no order {order:?}"),
        };
        println!("{ANSWER}{status}");
    }
}
