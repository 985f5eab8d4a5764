//! Destroying an object together with all that it owns, while other lanes may be using any of it.

use parking_lot::RwLockWriteGuard;
use remoting_cuda::param::Kind;

use crate::Worker;
use crate::handles::Id;
use crate::regions::Region;

/// What has been hidden from new requests, and is no longer used by any.
#[must_use]
pub struct Teardown {
    worker: &'static Worker,
    owner: Id,
    closed: Vec<Id>,
    regions: Vec<(u64, Region)>,
    _unlisted: Option<RwLockWriteGuard<'static, ()>>,
}

impl Worker {
    /// Comes before the driver is told to destroy `owner`, or to empty it.
    pub fn begin_teardown(&'static self, kind: Kind, owner: Id) -> Teardown {
        let (closed, watches): (_, Vec<_>) = self.handles.write().close(owner).into_iter().unzip();
        let mut regions = Vec::new();
        if matches!(kind, Kind::Context | Kind::Graph) {
            regions.extend(self.regions.write().by_start.extract_if(.., |_, it| it.owner == owner));
        }
        watches.into_iter().for_each(|watch| watch.wait());
        for (_, region) in &mut regions {
            region.users.watch().wait();
            // A token goes before its memory, so that the memory is never left uncounted.
            region.exported = None;
        }
        let has_unlisted_memory = matches!(kind, Kind::Context | Kind::Module | Kind::Library)
            || matches!(kind, Kind::Decoder | Kind::Bitstream | Kind::DecoderSurface);
        let _unlisted = has_unlisted_memory.then(|| self.unlisted.write());
        Teardown { worker: self, owner, closed, regions, _unlisted }
    }
}

impl Teardown {
    /// Forgets all that the owner owned, or brings it back if the driver refused.
    pub fn finish(self, is_destroyed: bool) {
        let mut handles = self.worker.handles.write();
        handles.reopen(&self.closed);
        if is_destroyed {
            let entries = handles.empty(self.owner);
            // Their attachments may take locks of their own.
            drop((handles, entries));
        } else {
            drop(handles);
            self.worker.regions.write().by_start.extend(self.regions);
        }
    }
}
