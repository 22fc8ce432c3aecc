//! Runs a trace through the real pool, over the book-keeping driver.
#![forbid(unsafe_code)]

use serde::Serialize;

use super::parse::{Event, Trace};
use crate::driver::DeviceStream;
use crate::driver::model::Model;
use crate::pool::{Config, Pool, Refusal};
use crate::settings::settings;
use crate::types::{Address, Device, GIB, MIB, Stream};

/// How many launches the device runs behind the host, as in the benchmarks.
const LAG: u64 = 100;
/// Every size of device is a multiple of this.
const GRAIN: u64 = 2 * MIB;

/// What a trace needs under caulk. `None` means more than any device that was tried.
#[derive(Debug, Serialize)]
pub struct Needs {
    /// The most that the pool reserves on a device with room to spare.
    pub footprint: Option<u64>,
    pub smallest_device: Option<u64>,
    /// To get as far as the last refused request, and serve it.
    pub device_for_refusal: Option<u64>,
}

pub fn needs(trace: &Trace) -> Needs {
    let whole = |capacity| run(&trace.events, trace.slots, capacity).map(|mut pool| pool.driver().peak());
    let device_for_refusal = trace.last_refusal.and_then(|refusal| {
        smallest(refusal.live, |capacity| {
            let pool = run(&trace.events[..refusal.event], trace.slots, capacity);
            pool.is_some_and(|mut pool| place(&mut pool, refusal.bytes, Stream::DEFAULT).is_some())
        })
    });
    Needs {
        footprint: whole(roomy(trace.peak_live)),
        smallest_device: smallest(trace.peak_live, |capacity| whole(capacity).is_some()),
        device_for_refusal,
    }
}

fn roomy(live: u64) -> u64 {
    (8 * live).max(512 * GIB)
}

/// The least capacity, to a thousandth, that `fits`. It is usually just above `live`, so steps start small.
fn smallest(live: u64, fits: impl Fn(u64) -> bool) -> Option<u64> {
    let precision = (live / 1000).max(1).next_multiple_of(GRAIN);
    let mut too_small = live.next_multiple_of(precision) - precision;
    let mut step = 4 * precision;
    while !fits(too_small + step) {
        too_small += step;
        step *= 2;
        if too_small > roomy(live) {
            return None;
        }
    }
    while step > precision {
        step /= 2;
        if !fits(too_small + step) {
            too_small += step;
        }
    }
    Some(too_small + step)
}

/// The pool as the events leave it, unless it runs out of memory.
fn run(events: &[Event], slots: usize, capacity: u64) -> Option<Pool<Model, ()>> {
    let mut pool =
        Pool::new(Model::new(capacity, LAG), Config { limit: capacity, aliases: settings().alias });
    let mut blocks = vec![Address(0); slots];
    for &event in events {
        match event {
            Event::Allocate { slot, bytes, stream } => {
                blocks[slot as usize] = place(&mut pool, bytes, stream.into())?;
                pool.driver().launch(stream.into());
            }
            Event::Free { slot } => _ = pool.free(blocks[slot as usize]),
            Event::Share { slot, stream } => {
                let user = DeviceStream { device: Device::FIRST, stream: stream.into() };
                pool.record_stream(blocks[slot as usize], user);
                pool.driver().launch(user.stream);
            }
            Event::Step => pool.driver().finish_all(),
            Event::Refused { .. } => {}
        }
    }
    Some(pool)
}

/// Waits and trims before it gives up, as an allocation on a device does.
fn place(pool: &mut Pool<Model, ()>, bytes: u64, stream: Stream) -> Option<Address> {
    if let Ok(address) = pool.allocate(bytes, stream, |_| ()) {
        return Some(address);
    }
    let mut is_trimmed = false;
    loop {
        let wait = pool.settle(stream);
        match (pool.allocate(bytes, stream, |_| ()), wait) {
            (Ok(address), _) => return Some(address),
            (Err(_), Some(wait)) => {
                pool.driver().wait(wait.event);
                pool.waited(wait);
            }
            (Err(Refusal::OutOfAddresses), None) if !is_trimmed => {
                pool.trim().ok()?;
                is_trimmed = true;
            }
            (Err(_), None) => return None,
        }
    }
}
