//! What the pool spends: memory, driver calls and waits.

use caulk::driver::DeviceStream;
use caulk::driver::model::{Calls, Model};
use caulk::pool::{Config, Pool, Refusal};
use caulk::types::{Address, Device, GIB, MIB, Stream};

const MAIN: Stream = Stream::DEFAULT;
const SIDE: Stream = Stream(16);
const PAGE: u64 = 32 * MIB;

struct Job(Pool<Model, ()>);

impl Job {
    fn new(capacity: u64, lag: u64) -> Self {
        Self(Pool::new(Model::new(capacity, lag), Config { limit: capacity, aliases: true }))
    }

    /// Never waits.
    fn allocate(&mut self, bytes: u64, stream: Stream) -> Address {
        let address = self.0.allocate(bytes, stream, |_| ()).unwrap();
        self.0.driver().launch(stream);
        address
    }

    fn free(&mut self, address: Address) {
        self.0.free(address).unwrap();
    }

    fn share(&mut self, address: Address, stream: Stream) {
        self.0.record_stream(address, DeviceStream { device: Device::FIRST, stream });
        self.0.driver().launch(stream);
    }

    fn settle(&mut self) {
        while let Some(wait) = self.0.settle(MAIN) {
            self.0.driver().wait(wait.event);
            self.0.waited(wait);
        }
    }

    fn calls(&mut self) -> Calls {
        self.0.driver().calls
    }

    /// Allocates blocks of random sizes and lifetimes, and frees them all. Gives the most bytes that were busy.
    fn churn(&mut self, seed: u64, blocks: usize, streams: &[Stream]) -> u64 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut live, mut busiest) = (Vec::new(), 0);
        for _ in 0..blocks {
            let bytes = 2f64.powf(10.0 + 19.0 * rng.f64()) as u64;
            live.push(self.allocate(bytes, streams[rng.usize(..streams.len())]));
            busiest = busiest.max(self.0.busy_bytes());
            if live.len() > 40 {
                self.free(live.swap_remove(rng.usize(..live.len())));
            }
        }
        live.into_iter().for_each(|block| self.free(block));
        busiest
    }
}

#[test]
fn a_hole_costs_addresses_and_no_memory() {
    let mut job = Job::new(80 * GIB, 100);
    let blocks: Vec<_> = (0..16).map(|_| job.allocate(4 * PAGE, MAIN)).collect();
    blocks.into_iter().step_by(2).for_each(|block| job.free(block));
    job.allocate(32 * PAGE, MAIN);
    assert_eq!(job.0.driver().peak(), 64 * PAGE);
}

#[test]
fn two_addresses_share_a_page_with_no_further_driver_call() {
    let mut job = Job::new(80 * GIB, 0);
    let turn = |job: &mut Job| {
        for stream in [MAIN, SIDE] {
            let block = job.allocate(8 * PAGE, stream);
            job.free(block);
        }
    };
    turn(&mut job);
    (0..10).for_each(|_| turn(&mut job));
    let Calls { creates, maps, unmaps, .. } = job.calls();
    assert_eq!((creates, maps, unmaps), (8, 16, 0));
}

#[test]
fn the_pool_grows_rather_than_wait_for_another_stream() {
    let mut job = Job::new(80 * GIB, 100);
    let block = job.allocate(PAGE, MAIN);
    job.free(block);
    job.allocate(PAGE, SIDE);
    assert_eq!(job.0.reserved_bytes(), 2 * PAGE);
}

#[test]
fn a_full_device_asks_for_one_wait_and_then_moves_the_pages() {
    let mut job = Job::new(16 * GIB, 100);
    let block = job.allocate(10 * GIB, MAIN);
    job.free(block);
    assert_eq!(job.0.allocate(10 * GIB, SIDE, |_| ()), Err(Refusal::Full));
    job.settle();
    job.allocate(10 * GIB, SIDE);
    assert_eq!(job.calls().waits, 1);
}

#[test]
fn a_shared_block_comes_back_only_when_the_other_stream_is_done() {
    let mut job = Job::new(80 * GIB, 100);
    let block = job.allocate(1024, MAIN);
    job.share(Address(block.0 + 700), SIDE);
    job.free(block);
    assert_ne!(job.allocate(1024, MAIN), block);
    job.0.driver().finish_all();
    assert_eq!(job.allocate(1024, MAIN), block);
}

#[test]
fn recording_a_blocks_own_stream_delays_nothing() {
    let mut job = Job::new(80 * GIB, 100);
    let block = job.allocate(1024, SIDE);
    job.share(block, SIDE);
    job.free(block);
    assert_eq!((job.allocate(1024, SIDE), job.calls().records), (block, 0));
}

#[test]
fn a_loop_on_one_stream_settles_to_no_driver_call_at_all() {
    for (seed, lag) in (0..12).zip([0, 100, 1000].into_iter().cycle()) {
        let mut job = Job::new(80 * GIB, lag);
        (0..150).for_each(|_| _ = job.churn(seed, 200, &[MAIN]));
        let warm = job.calls();
        (0..10).for_each(|_| _ = job.churn(seed, 200, &[MAIN]));
        assert_eq!(job.calls(), warm, "seed {seed}");
    }
}

#[test]
fn a_loop_gets_the_same_addresses_in_every_turn() {
    let mut job = Job::new(80 * GIB, 100);
    let mut turn = || {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut live: Vec<_> = (0..60).map(|_| job.allocate(rng.u64(1..MIB), MAIN)).collect();
        for _ in 0..300 {
            job.free(live.swap_remove(rng.usize(..live.len())));
            live.push(job.allocate(rng.u64(1..MIB), MAIN));
        }
        live.iter().for_each(|&block| job.free(block));
        live
    };
    assert_eq!(turn(), turn());
}

#[test]
fn a_loop_on_several_streams_settles_to_no_mapping() {
    for (seed, lag) in (0..6).zip([0, 100, 1000].into_iter().cycle()) {
        let mut job = Job::new(80 * GIB, lag);
        (0..300).for_each(|_| _ = job.churn(seed, 200, &[MAIN, SIDE]));
        let warm = job.calls();
        (0..10).for_each(|_| _ = job.churn(seed, 200, &[MAIN, SIDE]));
        assert_eq!((job.calls().maps, job.calls().unmaps), (warm.maps, warm.unmaps), "seed {seed}");
    }
}

#[test]
fn survivors_between_large_blocks_do_not_each_pin_a_page() {
    let mut job = Job::new(80 * GIB, 100);
    let large: Vec<_> = (0..256)
        .map(|_| {
            job.allocate(2 * MIB, MAIN);
            job.allocate(2 * PAGE, MAIN)
        })
        .collect();
    large.into_iter().for_each(|block| job.free(block));
    assert!(job.0.busy_bytes() <= 32 * PAGE, "{} pages", job.0.busy_bytes() / PAGE);
}

#[test]
fn idle_small_pages_make_room_for_large_ones() {
    let mut job = Job::new(4 * GIB, 100);
    let small: Vec<_> = (0..3000).map(|_| job.allocate(MIB, MAIN)).collect();
    small.into_iter().for_each(|block| job.free(block));
    job.settle();
    job.allocate(4 * GIB, MAIN);
    assert_eq!(job.0.busy_bytes(), 4 * GIB);
}

#[test]
fn buying_leaves_the_last_gibibyte_to_others() {
    let spent = |capacity| {
        let mut job = Job::new(capacity, 0);
        let mut busiest = 0;
        job.allocate(16 * GIB, MAIN);
        for seed in 0..300 {
            busiest = busiest.max(job.churn(seed, 200, &[MAIN, SIDE]));
        }
        (busiest, job.0.driver().peak())
    };
    let (busiest, unhindered) = spent(80 * GIB);
    assert!(unhindered > busiest + GIB / 2, "the job must tempt the pool to buy");
    assert!(spent(busiest + GIB + GIB / 4).1 <= busiest + GIB / 4);
}

#[test]
fn a_block_that_a_graph_may_use_stays_put_until_the_cache_is_emptied() {
    let mut job = Job::new(80 * GIB, 0);
    let workspace = job.allocate(PAGE, SIDE);
    job.0.withhold_for_graph();
    job.free(workspace);
    job.settle();
    let others = [job.allocate(PAGE, MAIN), job.allocate(2 * PAGE, SIDE)];
    assert_eq!(job.0.busy_bytes(), 4 * PAGE);
    assert_eq!(
        job.allocate(PAGE, SIDE),
        workspace,
        "as in PyTorch, it serves its own size on its own stream"
    );
    job.free(workspace);
    job.settle();
    assert_eq!(job.0.busy_bytes(), 4 * PAGE);

    others.into_iter().for_each(|block| job.free(block));
    assert!(job.0.stop_withholding());
    job.settle();
    job.0.trim().unwrap();
    assert_eq!(job.0.reserved_bytes(), 0);
}

#[test]
fn a_request_that_cannot_fit_takes_nothing_from_the_devices_other_users() {
    let mut job = Job::new(50 * GIB, 0);
    job.0.set_limit(80 * GIB);
    assert_eq!(job.0.allocate(60 * GIB, MAIN, |_| ()), Err(Refusal::Full));
    assert_eq!(job.0.driver().peak(), 0);
}

#[test]
fn what_others_hold_counts_against_the_limit() {
    let mut job = Job::new(80 * GIB, 0);
    job.0.set_limit(GIB);
    job.0.set_held_by_others(GIB / 2);
    job.allocate(GIB / 2, MAIN);
    assert_eq!(job.0.allocate(1, MAIN, |_| ()), Err(Refusal::Full));
}

#[test]
fn an_absurd_size_is_refused_with_no_driver_call() {
    let mut job = Job::new(80 * GIB, 0);
    assert_eq!(job.0.allocate(u64::MAX, MAIN, |_| ()), Err(Refusal::Full));
    assert_eq!(job.calls(), Calls::default());
}
