//! The worker: one process on the host for each CUDA process in a guest.
//!
//! Its standard input is a socket to its broker. It loads the driver, describes the card, and
//! waits to be given a window. From then on the main thread follows the control messages, and
//! each of the guest's threads has a thread here that serves its lane.

#[macro_use]
mod driver;

mod account;
mod card;
mod checkpoint;
mod door;
mod gate;
mod handlers;
mod handles;
mod holds;
mod identity;
mod lane;
mod link;
mod nvcuvid;
mod pace;
mod printed;
mod process;
mod regions;
mod residence;
mod rules;
mod scope;
mod shareable;
mod slices;
mod swap;
mod teardown;
mod waiting;
mod window;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::{OnceLock, mpsc};
use std::{io, thread};

use parking_lot::RwLock;
use remoting_cuda::Status;
use remoting_transport::agent;
use remoting_transport::control::{Description, Instruction, Notice};
use remoting_transport::socket::Receiver;
use remoting_transport::worker::{FromWorker, Step, ToWorker};

use crate::account::ACCOUNT;
use crate::door::Door;
use crate::driver::Driver;
use crate::handlers::{Callbacks, EarlyContext, EventPages, Faults, Handlers, Samplers};
use crate::handles::Handles;
use crate::lane::Lanes;
use crate::link::BrokerLink;
use crate::pace::Pace;
use crate::regions::Regions;
use crate::residence::Event;
use crate::swap::Swap;
use crate::window::Window;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot load NVIDIA's driver: {0}")]
    NoDriver(#[from] libloading::Error),
    #[error("NVIDIA's driver finds no GPU")]
    NoDevice,
    #[error("NVIDIA's driver cannot {step}: {status}")]
    Driver { step: &'static str, status: Status },
    #[error("cannot {step}: {source}")]
    System { step: &'static str, source: io::Error },
    #[error("the guest broke the protocol: {0}")]
    Guest(&'static str),
    #[error("this driver allocates out of sight, so a swappable vGPU cannot be kept to its room")]
    Blind,
}

fn system(step: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::System { step, source }
}

/// All that the lanes share. It lives as long as the process.
struct Worker {
    driver: Driver,
    link: &'static BrokerLink,
    window: Window,
    lanes: Lanes,
    handlers: Handlers,
    handles: RwLock<Handles>,
    regions: RwLock<Regions>,
    /// Held for reading while a request uses memory that is in no region, such as a module's
    /// variables, and for writing while any such memory may be freed.
    unlisted: RwLock<()>,
    samplers: Samplers,
    event_pages: EventPages,
    pace: &'static Pace,
    door: Door,
    /// Only in a swappable vGPU.
    swap: OnceLock<Swap>,
    callbacks: Callbacks,
    faults: Faults,
}

pub fn main() -> ExitCode {
    let Err(error) = run();
    stop(&error)
}

/// Ends the worker. The guest learns of it from the broker.
fn stop(error: &Error) -> ! {
    eprintln!("vgpu-worker: {error}");
    process::exit(1)
}

fn run() -> Result<std::convert::Infallible, Error> {
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(system("find the broker"))?;
    let socket = UnixStream::from(socket);
    let link = BrokerLink::new(socket.try_clone().map_err(system("find the broker"))?);
    let link: &'static BrokerLink = Box::leak(Box::new(link));
    let (driver, card) = start().unwrap_or_else(|error| {
        link.send(&FromWorker::Failed { reason: error.to_string() });
        process::exit(1)
    });
    link.send(&FromWorker::Ready(card));

    let receive = || agent::receive_window(&socket).unwrap_or_else(|_| process::exit(0));
    let (window, turns) = (receive(), receive());
    let (events, heard) = mpsc::channel();
    let worker: &'static Worker = Box::leak(Box::new(Worker {
        driver,
        link,
        window: Window::new(window, link),
        lanes: Lanes::default(),
        handlers: Handlers::new(),
        handles: RwLock::default(),
        regions: RwLock::default(),
        unlisted: RwLock::default(),
        samplers: Samplers::default(),
        event_pages: EventPages::default(),
        pace: Pace::start(driver, turns.into()).map_err(system("start a thread"))?,
        door: Door::new(link, events.clone()),
        swap: OnceLock::new(),
        callbacks: Callbacks::default(),
        faults: Faults::default(),
    }));
    let mut messages = Receiver::new(socket);
    ACCOUNT.connect(link).map_err(system("start a thread"))?;
    let mover = thread::Builder::new().name("residence".into());
    mover.spawn(move || residence::run(worker, heard)).map_err(system("start a thread"))?;
    let mut early_context = None;
    while let Ok((message, descriptors)) = messages.receive_any() {
        match message {
            Ok(ToWorker::Order(order)) => worker.follow(order)?,
            Ok(ToWorker::Card(card)) if card.swappable => {
                worker.swap.get_or_init(|| Swap::new(driver, link));
                events.send(Event::Entered).ok();
            }
            // At once, since the guest's first call may come with the next message.
            Ok(ToWorker::Step(Step::Close)) => worker.door.close(),
            Ok(ToWorker::Step(step)) => _ = events.send(Event::Step(step)),
            Ok(ToWorker::StartEarlyContext) => early_context = EarlyContext::start(worker),
            Ok(ToWorker::EndEarlyContext) => drop(early_context.take()),
            Ok(ToWorker::Card(_)) | Err(_) => {}
            Ok(answer) => link.answer(answer, descriptors),
        }
    }
    process::exit(0)
}

fn start() -> Result<(Driver, Description), Error> {
    process::abort_on_panic();
    // It was started by descriptor, and so is named after a number.
    rustix::thread::set_name(c"vgpu-worker").ok();
    process::adopt_low_layout().map_err(system("move the worker's libraries"))?;
    window::reserve().map_err(system("reserve the window's addresses"))?;
    printed::capture();
    let (driver, kernel) = Driver::load()?;
    gate::open(kernel);
    Ok((driver, card::describe(driver)?))
}

impl Worker {
    fn follow(&'static self, order: Instruction) -> Result<(), Error> {
        match order {
            Instruction::Map(extent) => {
                self.window.map(extent.clone())?;
                self.link.send(&FromWorker::Notice(Notice::Mapped(extent)));
            }
            Instruction::Unmap { extent } => self.window.unmap(extent),
            Instruction::Wake { extent } => self.lanes.wake(self, extent)?,
            Instruction::Returned { callback } => self.link.returned(callback),
        }
        Ok(())
    }
}
