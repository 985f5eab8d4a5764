//! What watching a host costs: a scrape as the host grows, and sales while many listen to events.
//! The two sides of each figure take turns.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "it is a benchmark")]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

use std::{
    fs,
    io::Read,
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use support::host::{Host, PLANS, Server};

const PER_CARD: u32 = 25;
const LISTENERS: usize = 200;
const STALLED: usize = 50;
/// For the server to fill the stalled ones' sockets. Work is slower after a pause, so both sides have it.
const PAUSE: Duration = Duration::from_secs(3);

fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e3
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Every card has 25 running VMs, each of another tenant. The first card's are sold, and the others
/// are copies of them, since 2,000 sales would take minutes.
fn full_host(cards: usize) -> (Host, Server) {
    let host = Host::l40s(cards, "plans: { tiny: { mode: mediated, type: L40S-1Q } }");
    let server = host.serve("");
    for number in 0..PER_CARD {
        let xml = fixtures::domain(&format!("vm{number}"), number);
        let order = json!({ "xml": xml, "plan": "tiny", "tenant": number, "card": "01:00.0" });
        server.client().post("attach", order).ok();
    }
    let copies = format!(
        "WITH RECURSIVE buses(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM buses WHERE n < {cards})
         INSERT INTO vgpus (id, tenant, plan, mode, placement, state, domain, vm, made, restart_required, revision)
         SELECT id || n, tenant || '-' || n, plan, mode, replace(placement, '0000:01:', printf('0000:%02x:', n)),
                state, printf('%08x', n) || substr(domain, 9), vm || '-' || n, made, 0, 1
         FROM vgpus, buses"
    );
    let ledger = rusqlite::Connection::open(host.path("var/lib/vgpuctl/ledger.db")).unwrap();
    ledger.execute_batch(&copies).unwrap();
    host.run_vms("TRUE");
    let load =
        json!({ "card": { "utilization_percent": 50, "memory_used_mib": 900, "power_w": 200 } });
    let loads = (1..=cards).map(|bus| (format!("0000:{bus:02x}:00.0"), load.clone()));
    host.write("load.json", &serde_json::Value::from_iter(loads).to_string());
    let metrics = server.client().get("/metrics").body;
    assert_eq!(
        metrics.matches("\nvgpuctl_vgpu_memory_sold_bytes{").count(),
        cards * PER_CARD as usize
    );
    (host, server)
}

fn scrapes() -> [f64; 2] {
    let hosts = [8, 80].map(full_host);
    let scrape = |(_, server): &(Host, Server)| {
        milliseconds(|| assert_eq!(server.client().get("/metrics").status(), 200))
    };
    let rounds: Vec<_> = (0..21).map(|_| hosts.each_ref().map(scrape)).collect();
    [0, 1].map(|side| median(rounds.iter().map(|pair| pair[side]).collect()))
}

/// The stalled ones ask for a long history and read none of it. The rest keep up.
fn while_listening<T>(server: &Server, work: impl FnOnce() -> T) -> T {
    let listen = |number| {
        let mut client = server.client();
        let query = if number < STALLED { "?after=0" } else { "" };
        assert_eq!(client.begin(&format!("/v1/events{query}"), "").status(), 200);
        client.0.get_ref().set_nonblocking(true).unwrap();
        client
    };
    let (mut listeners, is_over) =
        (Vec::from_iter((0..LISTENERS).map(listen)), AtomicBool::new(false));
    thread::sleep(PAUSE);
    thread::scope(|threads| {
        threads.spawn(|| {
            let mut heard = vec![Vec::new(); LISTENERS - STALLED];
            while !is_over.load(Relaxed) || heard.iter().any(|text| text.len() < 1000) {
                for (listener, text) in listeners[STALLED..].iter_mut().zip(&mut heard) {
                    assert!(listener.0.read_to_end(text).is_err(), "a stream has ended");
                }
                thread::sleep(Duration::from_millis(100));
            }
        });
        let outcome = work();
        is_over.store(true, Relaxed);
        outcome
    })
}

/// A sale's time with no listener and with all, and the most memory that the server has had.
fn sales() -> ([f64; 2], f64) {
    let host = Host::l40s(8, PLANS);
    host.add_history(100_000);
    let server = host.serve("");
    let sell = |round: usize| {
        let mut api = server.client();
        let mut sale = |number| {
            let mut order = json!({ "tenant": "acme", "key": format!("{round}-{number}") });
            let hold = order.clone();
            order["plan"] = "small".into();
            let took = milliseconds(|| drop(api.post("reserve", order).ok()));
            api.post("cancel", hold).ok();
            took
        };
        Vec::from_iter((0..30).map(&mut sale))
    };
    let (mut alone, mut watched) = (Vec::new(), Vec::new());
    for round in 0..30 {
        thread::sleep(PAUSE);
        alone.extend(sell(2 * round));
        watched.extend(while_listening(&server, || sell(2 * round + 1)));
    }
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.0.id())).unwrap();
    let peak_kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    // Listeners are served in bursts, which a median would not see.
    let mean = |times: Vec<f64>| times.iter().sum::<f64>() / times.len() as f64;
    ([alone, watched].map(mean), peak_kib.parse::<f64>().unwrap() / 1024.0)
}

fn main() -> ExitCode {
    let ([small, large], ([alone, watched], peak)) = (scrapes(), sales());
    let rows = [
        (
            format!(
                "A scrape: {small:.1} ms for 8 cards and 200 VMs, {large:.1} ms for 80 and 2,000"
            ),
            large / small,
            12.0,
        ),
        (
            format!(
                "A sale: {alone:.1} ms alone, {watched:.1} ms with {LISTENERS} listeners, {STALLED} stalled"
            ),
            watched / alone,
            1.1,
        ),
        ("The server's peak memory then, in MiB".to_owned(), peak, 100.0),
    ];
    println!("| What | Figure | At most |\n|---|---|---|");
    for (what, figure, most) in &rows {
        println!(
            "| {what} | {figure:.2}{} | {most} |",
            if figure > most { " (missed)" } else { "" }
        );
    }
    u8::from(rows.iter().any(|(_, figure, most)| figure > most)).into()
}
