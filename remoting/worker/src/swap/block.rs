//! A block: memory of the card's that can be released and made again, with all its mappings.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use remoting_cuda::Status;
use remoting_cuda::constants::{access_flag, handle_type, location};
use remoting_cuda::structs::AllocationProperties;
use remoting_transport::worker::{FromWorker, Token};
use zerocopy::{FromBytes, IntoBytes};

use super::Swap;
use super::contexts::Context;
use super::space::Space;
use crate::account::ACCOUNT;
use crate::card::DEVICE;
use crate::driver::Raw;
use crate::link::Shared;
use crate::shareable::{self, Sort};

/// The card can take this long to have back the memory of a neighbour that has died.
const CARD_TIMEOUT: Duration = Duration::from_secs(5);

type Done = Result<(), Status>;

/// All that live, oldest first.
#[derive(Default)]
pub struct Blocks {
    by_serial: Mutex<BTreeMap<u64, Weak<Block>>>,
    serials: AtomicU64,
}

pub struct Block {
    swap: &'static Swap,
    serial: u64,
    pub bytes: u64,
    /// As they were asked for.
    pub properties: AllocationProperties,
    state: Mutex<State>,
}

struct State {
    /// The driver's handle, while the block is on the card.
    memory: Option<Raw>,
    mappings: BTreeMap<u64, Mapping>,
    space: Arc<Space>,
    shared: Option<Shared>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapping {
    bytes: u64,
    access: u32,
}

impl Blocks {
    pub fn matching(&self, is_wanted: impl Fn(&Block) -> bool) -> Vec<Arc<Block>> {
        let mut all: Vec<_> = self.by_serial.lock().values().filter_map(Weak::upgrade).collect();
        all.retain(|block| is_wanted(block));
        all
    }
}

impl Block {
    pub fn new(
        swap: &'static Swap,
        bytes: u64,
        properties: AllocationProperties,
    ) -> Result<Arc<Self>, Status> {
        let memory = create(swap, bytes, properties)?;
        Self::enter(swap, memory, bytes, properties, None)
    }

    /// Another process's, which [`Self::share`] has named.
    pub fn open(swap: &'static Swap, token: [u8; 16]) -> Result<Arc<Self>, Status> {
        let borrowed = Sort::Block.borrow(swap.link, token)?;
        let (Ok(properties), Ok([memory, space])) =
            (FromBytes::read_from_bytes(&borrowed.data), <[_; 2]>::try_from(borrowed.descriptors))
        else {
            return Err(Status::INVALID_VALUE);
        };
        let memory = shareable::import_allocation(swap.driver, memory.as_fd())?;
        Self::enter(swap, memory, borrowed.memory_bytes, properties, Some((borrowed.hold, space)))
    }

    fn enter(
        swap: &'static Swap,
        memory: Raw,
        bytes: u64,
        properties: AllocationProperties,
        shared: Option<(Shared, OwnedFd)>,
    ) -> Result<Arc<Self>, Status> {
        let (shared, file) = shared.unzip();
        let space = Space::new(swap, bytes, file.as_ref().map(AsFd::as_fd))
            .inspect_err(|_| _ = drive!(swap.driver, cuMemRelease(memory)))?;
        let state =
            Mutex::new(State { memory: Some(memory), mappings: BTreeMap::new(), space, shared });
        let serial = swap.blocks.serials.fetch_add(1, Ordering::Relaxed);
        let block = Arc::new(Self { swap, serial, bytes, properties, state });
        swap.blocks.by_serial.lock().insert(serial, Arc::downgrade(&block));
        Ok(block)
    }

    /// From now on its swap space is one that every holder has.
    pub fn share(&self) -> Result<Token, Status> {
        let state = &mut *self.state.lock();
        if let Some(shared) = &state.shared {
            return Ok(shared.token);
        }
        let memory = shareable::export_allocation(self.swap.driver, state.memory()?)?;
        let object = Sort::Block.object(self.properties.as_bytes(), self.bytes);
        let (shared, file) = self.swap.link.share_block(object, memory.as_fd())?;
        state.space = Space::new(self.swap, self.bytes, Some(file.as_fd()))?;
        Ok(state.shared.insert(shared).token)
    }

    pub fn map(&self, address: u64, bytes: u64, flags: u64) -> Done {
        let state = &mut *self.state.lock();
        drive!(self.swap.driver, cuMemMap(address, bytes, 0_u64, state.memory()?, flags))?;
        state.mappings.insert(address, Mapping { bytes, access: access_flag::NONE });
        Ok(())
    }

    /// The driver has given its mapping at this address that access.
    pub fn note_access(&self, address: u64, access: u32) {
        self.state.lock().mappings.entry(address).and_modify(|it| it.access = access);
    }

    /// The driver has removed its mapping at this address.
    pub fn note_unmapped(&self, address: u64) {
        self.state.lock().mappings.remove(&address);
    }

    pub fn is_mapped_over(&self, start: u64, address: u64) -> bool {
        self.state.lock().mappings.get(&start).is_some_and(|it| address - start < it.bytes)
    }

    pub(super) fn is_on_card(&self) -> bool {
        self.state.lock().memory.is_some()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.state.lock().shared.is_some()
    }

    /// `meanwhile` may use any other block.
    pub(super) fn save(&self, context: &mut Context, meanwhile: impl FnOnce()) -> Done {
        let state = self.state.lock();
        let space = state.space.ready(context);
        // SAFETY: both are as long as the block, and the lock keeps them.
        self.with_address(&state, |at| unsafe { context.copy(space, at, self.bytes, meanwhile) })
    }

    /// The reverse, for a block that has been placed.
    pub(super) fn fill(&self, context: &mut Context, meanwhile: impl FnOnce()) -> Done {
        let state = self.state.lock();
        let space = state.space.ready(context);
        // SAFETY: both are as long as the block, and the lock keeps them.
        self.with_address(&state, |at| unsafe { context.copy(at, space, self.bytes, meanwhile) })
    }

    /// Takes it off the card. Its addresses stay reserved.
    pub(super) fn release(&self) {
        self.state.lock().release(self.swap);
    }

    /// Puts it on the card with all its mappings, or not at all. It must then be filled or released.
    pub(super) fn place(&self) -> Done {
        self.state.lock().adopt(self.swap, self.create_again()?)
    }

    /// Either a shared block is back with all its contents and mappings, or nothing has changed.
    pub(super) fn restore_shared(&self, context: &mut Context) -> Done {
        let Swap { driver, link, .. } = *self.swap;
        let token = self.state.lock().shared.as_ref().ok_or(Status::INVALID_VALUE)?.token;
        if let Some(theirs) = link.fetch(token) {
            let memory = shareable::import_allocation(driver, theirs.as_fd())?;
            return self.state.lock().adopt(self.swap, memory);
        }
        self.place()?;
        let provided = self.fill(context, || {}).and_then(|()| {
            let descriptor = shareable::export_allocation(driver, self.state.lock().memory()?)?;
            link.send_with(&FromWorker::Provide(token), &[descriptor.as_fd()]);
            Ok(())
        });
        provided.inspect_err(|_| self.release())
    }

    fn create_again(&self) -> Result<Raw, Status> {
        let start = Instant::now();
        ACCOUNT.take_shortfall();
        loop {
            match create(self.swap, self.bytes, self.properties) {
                Err(Status::OUT_OF_MEMORY)
                    if ACCOUNT.take_shortfall().is_none() && start.elapsed() < CARD_TIMEOUT =>
                {
                    thread::sleep(Duration::from_millis(10));
                }
                outcome => return outcome,
            }
        }
    }

    /// A block that the program has not mapped, or not for writing, is mapped for the while.
    fn with_address(&self, state: &State, act: impl FnOnce(u64) -> Done) -> Done {
        let (driver, whole) =
            (self.swap.driver, Mapping { bytes: self.bytes, access: access_flag::READWRITE });
        if let Some((&address, _)) = state.mappings.iter().find(|(_, it)| **it == whole) {
            return act(address);
        }
        let (memory, mut address) = (state.memory()?, 0_u64);
        drive!(driver, cuMemAddressReserve(&mut address, self.bytes, 0_u64, 0_u64, 0_u64))?;
        let outcome = map(self.swap, address, memory, whole).and_then(|()| act(address));
        drive!(driver, cuMemUnmap(address, self.bytes)).ok();
        drive!(driver, cuMemAddressFree(address, self.bytes)).ok();
        outcome
    }
}

impl State {
    /// It is absent between swaps only after a fault.
    fn memory(&self) -> Result<Raw, Status> {
        self.memory.ok_or(Status::ILLEGAL_ADDRESS)
    }

    fn adopt(&mut self, swap: &Swap, memory: Raw) -> Done {
        self.memory = Some(memory);
        let mapped = self.mappings.iter().try_for_each(|(&at, &it)| map(swap, at, memory, it));
        mapped.inspect_err(|_| self.release(swap))
    }

    fn release(&mut self, swap: &Swap) {
        let Some(memory) = self.memory.take() else { return };
        for (&address, mapping) in &self.mappings {
            drive!(swap.driver, cuMemUnmap(address, mapping.bytes)).ok();
        }
        drive!(swap.driver, cuMemRelease(memory)).ok();
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.swap.blocks.by_serial.lock().remove(&self.serial);
        let state = self.state.get_mut();
        // A token goes before its memory, so that the memory is never left uncounted.
        state.shared = None;
        state.release(self.swap);
    }
}

/// Any block may come to be shared, and only one that was made so can be.
fn create(swap: &Swap, bytes: u64, properties: AllocationProperties) -> Result<Raw, Status> {
    let properties = AllocationProperties {
        handle_types: handle_type::POSIX_FILE_DESCRIPTOR,
        windows_only: 0,
        ..properties
    };
    let mut memory = Raw::NULL;
    // SAFETY: the properties' one pointer is null.
    unsafe { drive_unchecked!(swap.driver, cuMemCreate(&mut memory, bytes, &properties, 0_u64)) }?;
    Ok(memory)
}

fn map(swap: &Swap, address: u64, memory: Raw, Mapping { bytes, access }: Mapping) -> Done {
    drive!(swap.driver, cuMemMap(address, bytes, 0_u64, memory, 0_u64))?;
    if access == access_flag::NONE { Ok(()) } else { set_access(swap, address, bytes, access) }
}

pub(super) fn set_access(swap: &Swap, address: u64, bytes: u64, access: u32) -> Done {
    let description = [location::DEVICE, DEVICE, access];
    // SAFETY: that is one `CUmemAccessDesc`.
    unsafe { drive_unchecked!(swap.driver, cuMemSetAccess(address, bytes, &description, 1_u64)) }
}
