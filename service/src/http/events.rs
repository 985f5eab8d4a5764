//! `GET /v1/events`: the history as server-sent events.
//!
//! The ledger is the only queue, and an event's id is its row's sequence, so a client resumes
//! without a gap whatever became of the server. One task polls the ledger for all listeners, and
//! shares its latest [`Batch`]. A listener that has kept up takes its events from there. One that
//! is behind reads the ledger a page at a time, and one that is stalled costs only its last page.

use std::{
    ops::ControlFlow,
    sync::{Arc, OnceLock},
    time::Duration,
};

use api::{Events, Host};
use hyper::HeaderMap;
use manager::{HistoryQuery, HistoryRecord, Manager};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::outflow::{Body, Chunks};
use crate::{Code, Failure, Result};

const POLL: Duration = Duration::from_millis(200);
const PAGE: u8 = 100;
/// Fewer than the connections of one listener, so that a sale still finds one.
const MOST_LISTENERS: usize = 224;
const LONGEST_STREAM: Duration = Duration::from_secs(600);
/// A proxy ends a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

struct Event {
    record: HistoryRecord,
    /// As all listeners get it whose token is not limited to a tenant. The first of them writes it.
    uncensored: OnceLock<Option<String>>,
}

/// Every event from `after` up to `last`.
#[derive(Default)]
struct Batch {
    after: i64,
    last: i64,
    events: Vec<Event>,
    /// How often the history has become shorter, as it may when a backup is restored.
    rewinds: u64,
}

pub struct Feed {
    manager: Arc<Manager>,
    latest: watch::Sender<Arc<Batch>>,
    listeners: Arc<Semaphore>,
    readers: Semaphore,
}

impl Feed {
    pub fn new(host: &Host) -> Self {
        let (latest, listeners) =
            (watch::Sender::default(), Arc::new(Semaphore::new(MOST_LISTENERS)));
        Self { manager: host.manager.clone(), latest, listeners, readers: Semaphore::new(2) }
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Manager) -> manager::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_reader, manager) = (self.readers.acquire().await, self.manager.clone());
        let outcome = tokio::task::spawn_blocking(move || read(&manager)).await;
        Ok(outcome.map_err(|panic| Failure::io("read the history", panic))??)
    }

    async fn page(&self, after: i64) -> Result<Vec<Event>> {
        let query =
            HistoryQuery { after: Some(after), limit: Some(PAGE.into()), ..Default::default() };
        self.read(move |manager| {
            let mut events = Vec::new();
            let keep = |record| {
                events.push(Event { record, uncensored: OnceLock::new() });
                ControlFlow::Continue(())
            };
            manager.each_event(&query, keep).map(|()| events)
        })
        .await
    }

    /// Never ends. A ledger that cannot be read now is tried again, and nothing is lost by that.
    pub async fn follow(&self) {
        loop {
            sleep(POLL).await;
            if self.latest.receiver_count() > 0
                && let Ok(Some(batch)) = self.next_batch().await
            {
                self.latest.send_replace(Arc::new(batch));
            }
        }
    }

    async fn next_batch(&self) -> Result<Option<Batch>> {
        let newest = self.read(Manager::holdings_version).await?;
        let before = self.latest.borrow().clone();
        let rewinds = before.rewinds + u64::from(newest < before.last);
        if !(1..=PAGE.into()).contains(&(newest - before.last)) {
            let batch = Batch { after: newest, last: newest, events: Vec::new(), rewinds };
            return Ok((newest != before.last).then_some(batch));
        }
        let events = self.page(before.last).await?;
        let last = events.last().map_or(before.last, |event| event.record.sequence);
        Ok(Some(Batch { after: before.last, last, events, rewinds }))
    }

    pub async fn listen(
        self: Arc<Self>,
        host: Host,
        request: Events,
        headers: &HeaderMap,
        mut stopping: watch::Receiver<bool>,
    ) -> Result<Body> {
        let (tenant, asked) = (request.tenant(&host)?, last_event_id(headers)?);
        let asked = asked.or(request.after.map(Into::into));
        let place = self.listeners.clone().try_acquire_owned();
        let place = place
            .map_err(|_| Failure::new(Code::Busy, format!("{MOST_LISTENERS} are listening")))?;
        let newest = self.read(Manager::holdings_version).await?;
        if asked.is_some_and(|asked| asked > newest) {
            let message = format!(
                "the newest event is {newest}: if the ledger was restored, read `list` again"
            );
            return Err(Failure::new(Code::Conflict, message));
        }
        // A client that named no place must learn this one, in case it reconnects before any event.
        let greeting = asked.map_or(format!("id: {newest}\n\n"), |_| ":\n\n".to_owned());
        let life = request.seconds.map_or(LONGEST_STREAM, |it| it.0.min(LONGEST_STREAM));
        let (chunks, body) = Body::chunked();
        let listener =
            Listener { feed: self, host, tenant, chunks, cursor: asked.unwrap_or(newest) };
        tokio::spawn(async move {
            let (_place, chunks) = (place, listener.chunks.clone());
            tokio::select! {
                _ = listener.run(greeting) => {}
                _ = stopping.changed() => {}
                () = chunks.closed() => {}
                () = sleep(life) => {}
            }
            chunks.send(None).await.ok();
        });
        Ok(body)
    }
}

fn last_event_id(headers: &HeaderMap) -> Result<Option<i64>> {
    let Some(id) = headers.get("last-event-id") else { return Ok(None) };
    match id.to_str().ok().and_then(|id| id.trim().parse::<u32>().ok()) {
        Some(id) => Ok(Some(id.into())),
        None => Err(Failure::usage("Last-Event-ID must be the id of an event")),
    }
}

struct Listener {
    feed: Arc<Feed>,
    host: Host,
    tenant: Option<String>,
    chunks: Chunks,
    /// The last sequence that has been sent or passed over.
    cursor: i64,
}

impl Listener {
    /// Ends when the client has gone, or must connect again to learn what is wrong.
    async fn run(mut self, mut text: String) -> Option<()> {
        let mut latest = self.feed.latest.subscribe();
        let rewinds = latest.borrow().rewinds;
        loop {
            if !text.is_empty() {
                self.chunks.send(Some(text.into())).await.ok()?;
            }
            let batch =
                Some(latest.borrow_and_update().clone()).filter(|it| it.rewinds == rewinds)?;
            text = if self.cursor < batch.after {
                let page = self.feed.page(self.cursor).await.ok().filter(|it| !it.is_empty())?;
                self.pass(&page)?
            } else if self.cursor < batch.last {
                self.pass(&batch.events)?
            } else {
                let is_silent = timeout(KEEP_ALIVE, latest.changed()).await.is_err();
                if is_silent { ":\n\n" } else { "" }.to_owned()
            };
        }
    }

    /// Moves past these events, and gives the text of those that are for this listener.
    fn pass(&mut self, events: &[Event]) -> Option<String> {
        let (seen, mut text) = (self.cursor, String::new());
        for Event { record, uncensored } in events.iter().filter(|it| it.record.sequence > seen) {
            self.cursor = record.sequence;
            if self.tenant.is_some() && record.tenant != self.tenant {
                continue;
            }
            match self.host.tenant {
                Some(_) => text += &frame(&self.host.censor(record.clone()))?,
                None => text += uncensored.get_or_init(|| frame(record)).as_ref()?,
            }
        }
        Some(text)
    }
}

fn frame(record: &HistoryRecord) -> Option<String> {
    Some(format!("id: {}\ndata: {}\n\n", record.sequence, serde_json::to_string(record).ok()?))
}
