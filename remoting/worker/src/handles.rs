//! The driver's objects that the guest may name.
//!
//! The guest never sees the driver's own handles. It gets ids that are never used twice, so a stale
//! one is an error, and nothing that it remembers about an id can come to describe another object.

use std::any::Any;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use remoting_cuda::Status;
use remoting_cuda::param::Kind;
use remoting_transport::address::{HANDLES, PRIMARY_CONTEXT};

use crate::driver::{Raw, Word};
use crate::holds::{Holds, Users, Watch};

pub type Id = u64;

/// The parent of graphs that a stream is still capturing into. It is no handle.
pub const CAPTURES: Id = HANDLES.start;
const ID_STEP: u64 = 16;

pub struct Entry {
    pub kind: Kind,
    pub raw: Raw,
    pub owners: Owners,
    /// What must live as long as the object, or is worth remembering about it.
    pub attachment: Option<Arc<dyn Any + Send + Sync>>,
    pub users: Users,
    references: u32,
    /// Whether it, or something that owns it, is being destroyed.
    is_closed: bool,
}

/// The objects that take this one with them when they go. Zero is none.
#[derive(Clone, Copy, Default)]
pub struct Owners {
    pub parent: Id,
    pub context: Id,
}

#[derive(Default)]
pub struct Handles {
    entries: HashMap<Id, Entry>,
    ids: HashMap<(Kind, u64), Id>,
    owned: HashMap<Id, HashSet<Id>>,
    issued: u64,
}

/// The handle, if the value means the same to the guest and the driver.
#[inline]
pub fn constant(kind: Kind, value: u64) -> Option<Raw> {
    let constants: &[Raw] = match kind {
        Kind::Stream => &[Raw::NULL, Raw::LEGACY_STREAM, Raw::PER_THREAD_STREAM],
        Kind::Context | Kind::Fence => &[Raw::NULL],
        _ => &[],
    };
    constants.iter().copied().find(|&raw| raw.passed() == value)
}

/// What the driver says of a bad handle of this kind.
pub fn invalid(kind: Kind) -> Status {
    match kind {
        Kind::Context => Status::INVALID_CONTEXT,
        Kind::Graph | Kind::Node | Kind::Executable | Kind::UserObject => Status::INVALID_VALUE,
        Kind::Pool | Kind::Allocation => Status::INVALID_VALUE,
        _ => Status::INVALID_HANDLE,
    }
}

impl Handles {
    pub fn get(&self, kind: Kind, id: Id) -> Result<&Entry, Status> {
        // The runtime passes a kernel wherever a function is declared.
        let launchable = |kind| matches!(kind, Kind::Function | Kind::Kernel);
        self.entries
            .get(&id)
            .filter(|entry| entry.kind == kind || launchable(entry.kind) && launchable(kind))
            .filter(|entry| entry.references > 0 && !entry.is_closed)
            .ok_or(invalid(kind))
    }

    /// The driver's handle, which stays alive for as long as `holds` does.
    pub fn hold(&self, kind: Kind, id: Id, holds: &mut Holds) -> Result<Raw, Status> {
        if let Some(raw) = constant(kind, id) {
            return Ok(raw);
        }
        self.get(kind, id).inspect(|entry| holds.add(&entry.users)).map(|entry| entry.raw)
    }

    pub fn knows(&self, id: Id) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn id(&self, kind: Kind, raw: u64) -> Option<Id> {
        if raw == 0 || constant(kind, raw).is_some() {
            Some(raw)
        } else {
            self.ids.get(&(kind, raw)).copied()
        }
    }

    /// Enters an object that the driver has just made, or shown for the first time.
    pub fn add(&mut self, kind: Kind, raw: Raw, owners: Owners) -> Id {
        self.issued += 1;
        self.enter(HANDLES.start + self.issued * ID_STEP, kind, raw, owners)
    }

    pub fn add_primary_context(&mut self, raw: Raw) -> Id {
        if let Some(entry) = self.entries.get(&PRIMARY_CONTEXT).filter(|entry| entry.raw != raw) {
            self.ids.remove(&(Kind::Context, entry.raw.passed()));
        } else if self.entries.contains_key(&PRIMARY_CONTEXT) {
            return PRIMARY_CONTEXT;
        }
        self.enter(PRIMARY_CONTEXT, Kind::Context, raw, Owners::default())
    }

    fn enter(&mut self, id: Id, kind: Kind, raw: Raw, owners: Owners) -> Id {
        let (attachment, users, references, is_closed) = (None, Users::default(), 1, false);
        self.entries
            .insert(id, Entry { kind, raw, owners, attachment, users, references, is_closed });
        self.ids.insert((kind, raw.passed()), id);
        for owner in [owners.parent, owners.context].into_iter().filter(|&owner| owner != 0) {
            self.owned.entry(owner).or_default().insert(id);
        }
        id
    }

    pub fn attach(&mut self, id: Id, attachment: Arc<dyn Any + Send + Sync>) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.attachment = Some(attachment);
        }
    }

    /// Takes the attachment from an object whose last reference has been released.
    pub fn detach_unused(&mut self, id: Id) -> Option<Arc<dyn Any + Send + Sync>> {
        self.entries.get_mut(&id).filter(|entry| entry.references == 0)?.attachment.take()
    }

    pub fn attachment<T: Any + Send + Sync>(&self, id: Id) -> Option<Arc<T>> {
        self.entries.get(&id)?.attachment.clone()?.downcast().ok()
    }

    pub fn retain(&mut self, id: Id) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.references = entry.references.saturating_add(1);
        }
    }

    /// Takes a reference away before the driver is told to, so that two threads cannot both spend
    /// the last one. [`Self::retain`] undoes it, and [`Self::collect`] completes it.
    /// Also says whether that was the last.
    pub fn release(&mut self, kind: Kind, id: Id) -> Result<(Raw, bool), Status> {
        self.get(kind, id)?;
        let entry = self.entries.get_mut(&id).filter(|it| it.kind == kind);
        // These are their parent's to destroy, if they have one.
        let is_part =
            |it: &Entry| matches!(kind, Kind::Graph | Kind::Array) && it.owners.parent != 0;
        let entry = entry.filter(|it| !is_part(it) && id != PRIMARY_CONTEXT);
        let entry = entry.ok_or(invalid(kind))?;
        entry.references -= 1;
        Ok((entry.raw, entry.references == 0))
    }

    /// Hides an object and all that it owns from new requests, until [`Self::reopen`].
    pub fn close(&mut self, owner: Id) -> Vec<(Id, Watch)> {
        let (mut closed, mut pending) = (Vec::new(), vec![owner]);
        while let Some(id) = pending.pop() {
            pending.extend(self.owned.get(&id).into_iter().flatten());
            // The primary context is only ever emptied.
            if let Some(entry) = self.entries.get_mut(&id).filter(|_| id != PRIMARY_CONTEXT) {
                entry.is_closed = true;
                closed.push((id, entry.users.watch()));
            }
        }
        closed
    }

    pub fn reopen(&mut self, closed: &[Id]) {
        for id in closed {
            self.entries.entry(*id).and_modify(|entry| entry.is_closed = false);
        }
    }

    pub fn collect(&mut self, id: Id) -> Vec<Entry> {
        let unused = self.entries.get(&id).is_some_and(|entry| entry.references == 0);
        if unused { self.remove(vec![id]) } else { Vec::new() }
    }

    /// Forgets all that `owner` owns.
    pub fn empty(&mut self, owner: Id) -> Vec<Entry> {
        let owned = self.owned.remove(&owner).unwrap_or_default();
        self.remove(owned.into_iter().collect())
    }

    /// Makes the guest the owner of an object that had a parent.
    pub fn orphan(&mut self, id: Id) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if let Some(siblings) = self.owned.get_mut(&std::mem::take(&mut entry.owners.parent)) {
            siblings.remove(&id);
        }
    }

    /// Returns the entries, so that their attachments can be dropped outside the table's lock.
    pub fn remove(&mut self, mut doomed: Vec<Id>) -> Vec<Entry> {
        let mut removed = Vec::new();
        while let Some(id) = doomed.pop() {
            let Some(entry) = self.entries.remove(&id) else { continue };
            // The driver may already have given the same address to a newer object.
            if self.ids.get(&(entry.kind, entry.raw.passed())) == Some(&id) {
                self.ids.remove(&(entry.kind, entry.raw.passed()));
            }
            for owner in [entry.owners.parent, entry.owners.context] {
                if let Some(siblings) = self.owned.get_mut(&owner) {
                    siblings.remove(&id);
                }
            }
            doomed.extend(self.owned.remove(&id).unwrap_or_default());
            removed.push(entry);
        }
        removed
    }
}
