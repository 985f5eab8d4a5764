//! A swappable vGPU's memory, which can leave the card and come back at the same addresses.
//!
//! Ordinary allocations cannot do that, so here they are made of CUDA's virtual memory: addresses
//! that stay reserved, with *blocks* of the card's memory mapped at them. Each block has *swap
//! space* of its own size in this process.
//!
//! For example, `cuMemAlloc` of 300 MiB reserves 300 MiB of addresses, and maps blocks of 128, 128
//! and 44 MiB there. To swap out, each block in turn is copied to its swap space, unmapped and
//! released. The `gate` sees each release, so a neighbour that is waking gets that room while the
//! next block is still being copied. Swapping in makes new blocks and maps them where the old ones
//! were. Pointers, graphs and textures hold only addresses, and so stay right.
//!
//! Contexts, code, arrays, graphs' own memory and allocations of up to 1 MiB are the driver's.
//! They leave only with a `checkpoint`.

mod allocation;
mod block;
mod contexts;
mod pools;
mod space;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use remoting_cuda::Status;
use remoting_cuda::constants::capture_mode;

pub use self::allocation::Allocation;
pub use self::block::Block;
use self::block::Blocks;
use self::contexts::{Context, Contexts};
use self::pools::Pools;
use self::space::Spaces;
use crate::account::{ACCOUNT, Moving};
use crate::card::DEVICE;
use crate::driver::Driver;
use crate::link::BrokerLink;
use crate::residence::Hindrance;

pub struct Swap {
    driver: Driver,
    link: &'static BrokerLink,
    blocks: Blocks,
    spaces: Spaces,
    pub contexts: Contexts,
    pub pools: Pools,
    /// The blocks that the program has mapped itself, by address.
    pub mapped: Mutex<BTreeMap<u64, Arc<Block>>>,
}

impl Swap {
    pub fn new(driver: Driver, link: &'static BrokerLink) -> Self {
        let (blocks, spaces, contexts, pools, mapped) = Default::default();
        Self { driver, link, blocks, spaces, contexts, pools, mapped }
    }

    /// Does a little towards having the swap space ready, and says when to do more.
    pub fn prepare(&self, is_idle: bool) -> Option<Duration> {
        self.spaces.prepare(self, is_idle)
    }

    /// Every process that holds a shared block saves it, so that it outlives any of them.
    pub fn save_shared(&'static self) -> Result<(), Hindrance> {
        self.pools.trim(self, None, 0);
        self.spaces.check_host()?;
        let shared = self.blocks.matching(|it| it.is_shared() && it.is_on_card());
        if shared.is_empty() {
            return Ok(());
        }
        let saved = self.copying("copy memory out", |context| {
            shared.iter().try_for_each(|block| block.save(context, || {}))
        });
        saved.unwrap_or(Err(Hindrance::NoContext))
    }

    /// A process with no context cannot copy, and so keeps its own blocks until it is parked.
    pub fn swap_out(&'static self) -> Result<(), Hindrance> {
        // The broker counts these from now on, since another process may be the one to bring them back.
        self.blocks.matching(Block::is_shared).iter().for_each(|block| block.release());
        drive!(self.driver, cuDeviceGraphMemTrim(DEVICE)).ok();
        let own = self.blocks.matching(Block::is_on_card);
        ACCOUNT.set_moving(Moving::Out);
        let swapped = self.copying("copy memory out", |context| save_all(&own, context));
        if swapped.as_ref().is_some_and(Result::is_ok) {
            // The last is left, and more if the context has faulted.
            own.iter().for_each(|block| block.release());
        }
        ACCOUNT.set_moving(Moving::Not);
        swapped.unwrap_or(Ok(()))
    }

    pub fn swap_in(&'static self) -> Result<(), Hindrance> {
        let absent = self.blocks.matching(|it| !it.is_on_card());
        if absent.is_empty() {
            return Ok(());
        }
        let (shared, own): (Vec<_>, Vec<_>) = absent.into_iter().partition(|it| it.is_shared());
        let restored = self.copying("bring memory back", |context| {
            ACCOUNT.set_moving(Moving::In);
            let restored = restore_all(&own, context);
            if restored.err().is_none_or(Status::is_sticky) {
                ACCOUNT.has_arrived(0);
            }
            ACCOUNT.set_moving(Moving::Not);
            restored.and_then(|()| shared.iter().try_for_each(|it| it.restore_shared(context)))
        });
        restored.unwrap_or(Err(Hindrance::NoContext))
    }

    /// `None` if there is no context to copy in. After a fault nothing can read the memory again,
    /// so that counts as done.
    fn copying(
        &self,
        step: &'static str,
        copy: impl FnOnce(&mut Context) -> Result<(), Status>,
    ) -> Option<Result<(), Hindrance>> {
        Some(match self.contexts.with_any(copy)? {
            Err(status) if !status.is_sticky() => Err(Hindrance::Driver(step, status)),
            _ => Ok(()),
        })
    }

    /// Keeps calls that the program did not make from spoiling one of its captures.
    pub fn unnoticed<T>(&self, calls: impl FnOnce() -> T) -> T {
        let mut mode = capture_mode::RELAXED;
        drive!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)).ok();
        let outcome = calls();
        drive!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)).ok();
        outcome
    }
}

/// Each block is released while the next is being copied.
fn save_all(blocks: &[Arc<Block>], context: &mut Context) -> Result<(), Status> {
    blocks.iter().enumerate().try_for_each(|(index, block)| {
        block.save(context, || blocks[..index].last().map_or((), |saved| saved.release()))
    })
}

/// Each block is placed while the one before is being filled. None is left on the card unfilled.
fn restore_all(blocks: &[Arc<Block>], context: &mut Context) -> Result<(), Status> {
    let place = |index: usize| blocks.get(index).map_or(Ok(()), |block| block.place());
    let mut placed = place(0);
    for (index, block) in blocks.iter().enumerate() {
        placed?;
        let filled = block.fill(context, || placed = place(index + 1));
        filled.inspect_err(|_| blocks[index..].iter().for_each(|it| it.release()))?;
    }
    Ok(())
}
